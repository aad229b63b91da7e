"""Whole training steps, the variants taking turns in one process, since the host's speed drifts.

Each job in `jobs.py` is a suite: step time and peak memory beside stock, all of Liger, torch.compile and a floor, and a
profile of our largest step. The other suites:

families    Qwen3's step at 512 tokens, with each family left out in turn
trainer     Qwen3's step in the real `Trainer`, with only the switch
generation  the time for a token, at a batch of one
host        the host's time for one layer
lengths     a thousand steps, each with a new token count
"""

import argparse
import functools
import gc
import logging
import random
import resource
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import triton

import models
import tuned_kernels
import turns
import variants
from jobs import JOBS, Batch, Job, adamw, text
from timing import Results
from variants import Variant

Rows = Iterator[dict[str, Any]]

_KINDS = {
    "attention": ("flash", "sdpa", "fmha", "cudnn"),
    "matrix products": ("nvjet", "gemm", "cutlass", "cublas"),
    "optimizer": ("multi_tensor", "adam_"),
}


def restart(**settings: str) -> None:
    """Begin a new warm-up."""
    tuned_kernels.disable()
    tuned_kernels.enable(**{"table": "none", "strict": True, "route": "auto", "fuse_head": "auto"} | settings)


def first_steps(step: Callable[[Batch], torch.Tensor], batch: Batch) -> float:
    """The seconds of four steps, which with the plugin on include the freeze."""
    began = time.perf_counter()
    for _ in range(4):
        step(batch).item()
    return time.perf_counter() - began


def take_turns(job: Job, chosen: dict[str, Variant], optimizer: Any, tokens: int, seconds: float) -> dict[str, Any]:
    """Each variant but the floor must give the first one's loss."""
    batch = job.draw(tokens)
    runs = {
        name: (swaps, functools.partial(job.stepper(model, optimizer), batch))
        for name, (swaps, model) in chosen.items()
    }
    row = turns.take(runs, seconds)
    losses = [loss for name, loss in row["results"].items() if name != "floor"]
    if not all(abs(loss / losses[0] - 1) < 0.03 for loss in losses):  # some models have dropout
        raise ArithmeticError(f"the variants' losses differ: {row['results']}")
    return {"model": job.title, "tokens": tokens, **row}


def gradient_errors(job: Job, chosen: dict[str, Variant], batch: Batch) -> dict[str, float]:
    """How far each variant's gradient of an early layer is from stock's. It has passed through nearly every kernel."""
    gradients = {}
    for name in chosen.keys() - {"floor", "norms and embedding only"}:
        turns.use(chosen[name].swaps)
        with torch.autocast("cuda", torch.bfloat16, job.autocast):
            loss = chosen[name].model(**batch).loss
        loss.backward()
        trained = [each for each in chosen[name].model.parameters() if each.requires_grad]
        gradients[name] = torch.cat([each.grad.flatten() for each in trained[1:3]]).double()
        chosen[name].model.zero_grad()
    stock = gradients.pop("stock")
    errors = {name: ((each - stock).norm() / stock.norm()).item() for name, each in gradients.items()}
    if not all(error < 0.2 for error in errors.values()):  # rounding may send a token to another expert
        raise ArithmeticError(f"the gradients are far from stock's: {errors}")
    return errors


def beside_peers(job: Job) -> Rows:
    tuned_kernels.disable()
    model, batch = job.build(), job.draw(job.tokens[-1])  # torch.compile plans for the first size that it meets
    optimizer = adamw(model)
    step = job.stepper(model, optimizer)
    step(batch)  # which starts CUDA's libraries
    seconds = {"stock": first_steps(step, batch)}
    restart(fuse_head="always")
    seconds["ours"], report = first_steps(step, batch), tuned_kernels.report()
    chosen = variants.of_ours(model) | {"torch.compile": variants.compiled(model)}
    if job.is_gated_decoder:
        chosen = variants.and_liger(chosen | {"floor": variants.floor(model)}, model)
    else:
        del chosen["ours, fused head"]
    for name in sorted(chosen.keys() & {"torch.compile", "Liger"}):
        turns.use(chosen[name].swaps)
        seconds[name] = first_steps(job.stepper(chosen[name].model, optimizer), batch)
    yield {"first_steps_s": seconds, "freeze_s": report.freeze_s, "keys": report.tunings}
    if job.is_gated_decoder:  # the others have dropout
        yield {"gradient_error": gradient_errors(job, chosen, batch)}
    for tokens in job.tokens:  # a step that the host bounds is noisy, and needs longer
        yield take_turns(job, chosen, optimizer, tokens, 6 if tokens <= 2048 else 3)
    yield {"profile": job.tokens[-1], "gpu_ms": profile(functools.partial(step, batch))}
    report = tuned_kernels.report()
    yield {
        "misses": report.misses,
        "kernels": [op for op, calls in report.calls.items() if calls["triton"]],
        "fallbacks": report.fallbacks,
    }


def profile(run: Callable[[], Any]) -> dict[str, float]:
    """The GPU's milliseconds in all, and for the kinds of kernel that take the most.

    A dependent launch starts while the kernel before it runs, and counts only from that one's end.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run().item()
    kernels = [each for each in profiler.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    ms: Counter[str] = Counter()
    busy_until = 0.0
    for kernel in sorted(kernels, key=lambda each: each.time_range.start):
        name = kernel.name.replace("at::native::", "").replace("(anonymous namespace)::", "").removeprefix("void ")
        other = "our kernels" if name.isidentifier() else name[:80]
        kind = next((kind for kind, words in _KINDS.items() if any(word in name for word in words)), other)
        start, busy_until = max(kernel.time_range.start, busy_until), max(kernel.time_range.end, busy_until)
        ms[kind] += (busy_until - start) / 1000
    return {"all": ms.total(), **dict(ms.most_common(12))}


def families() -> Rows:
    job = JOBS["qwen3"]
    restart()
    optimizer = adamw(model := job.build())
    first_steps(job.stepper(model, optimizer), job.draw(512))
    chosen = {"all": Variant(turns.patched(), model)} | variants.without_each_family(model)
    yield take_turns(job, chosen, optimizer, 512, 15)


class _Turns(transformers.TrainerCallback):
    """After the freeze, stock and our steps alternate."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.peak_bytes: dict[str, int] = {}

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._name = "stock" if state.global_step > 3 and state.global_step % 2 == 0 else "ours"
        turns.use(turns.patched("*") if self._name == "stock" else turns.patched())
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self._began = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch.cuda.synchronize()
        self.seconds[self._name].append(time.perf_counter() - self._began)
        self.peak_bytes[self._name] = torch.cuda.max_memory_allocated()


def trainer() -> Rows:
    restart()
    steps, tokens, callback = 16, 16384, _Turns()
    rows = [{"input_ids": ids, "labels": ids} for ids in text(tokens * steps)["input_ids"].cpu()]
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": len(rows) // steps, "max_steps": steps, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(folder, **options, disable_tqdm=True)
        transformers.Trainer(models.qwen3(), arguments, train_dataset=rows, callbacks=[callback]).train()
    yield {
        "tokens": tokens,
        "ms": {name: statistics.median(each[-5:]) * 1000 for name, each in callback.seconds.items()},
        "peak_bytes": callback.peak_bytes,
        "fused_heads": tuned_kernels.report().calls["linear_cross_entropy"],
    }


def generation() -> Rows:
    """No step is taken, so the plugin stays in its warm-up, as it does in a job that only infers."""
    new_tokens, prompt = 8, torch.randint(30000, (1, 32), device="cuda")

    def generate(model: Any) -> None:
        model.generate(prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens, use_cache=True, pad_token_id=0)

    for job in (JOBS["qwen3"], JOBS["gpt2"]):
        restart()
        chosen = variants.of_ours(job.build().eval())
        del chosen["ours, fused head"]
        row = turns.take(
            {name: (swaps, functools.partial(generate, model)) for name, (swaps, model) in chosen.items()}, 8
        )
        yield {
            "model": job.title,
            "ms": {name: ms / new_tokens for name, ms in row["ms"].items()},
            "error": row["error"],
        }


def host() -> Rows:
    layer, depth = torch.nn.RMSNorm(1024, dtype=torch.bfloat16, device="cuda"), 64
    x = torch.randn(64, 1024, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def chain() -> None:
        y = x
        for _ in range(depth):
            y = layer(y)
        y.backward(x.detach())

    for route in ("always", "auto"):
        restart(route=route)
        chain()
        tuned_kernels.freeze()
        row = turns.take({"ours": (turns.patched(), chain), "stock": (turns.patched("*"), chain)}, 3)
        us = {name: each * 1000 / depth for name, each in row["ms"].items()}
        yield {"route": route, "us": us, "error": row["error"]}


def lengths() -> Rows:
    """The stock run comes first, and fills the caches that PyTorch and cuBLAS keep for each shape."""

    def train(tokens: int) -> torch.Tensor:
        ids = torch.randint(30000, (1, tokens), device="cuda")
        return step({"input_ids": ids, "labels": ids})

    restart(route="always")
    step = JOBS["qwen3"].stepper(model := models.qwen3(layers=1), adamw(model))
    first_steps(step, text(16))
    compiles, previous, growth = [], triton.knobs.compilation.listener, {}
    triton.knobs.compilation.listener = lambda **details: compiles.append(details)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds and keeps a plan for each new length
    for name, swaps in (("stock", turns.patched("*")), ("ours", turns.patched())):
        turns.use(swaps)
        train(2000)
        before = _resident_bytes(), torch.cuda.memory_allocated()
        for tokens in random.Random(0).sample(range(1, 2000), 1000):
            train(tokens)
        growth[name] = {"host": _resident_bytes() - before[0], "device": torch.cuda.memory_allocated() - before[1]}
    torch.backends.cuda.enable_cudnn_sdp(True)
    triton.knobs.compilation.listener = previous
    report = tuned_kernels.report()
    yield {
        "compiles": len(compiles),
        "tunings": report.tunings_after_freeze,
        "misses": report.misses,
        "calls": {op: each for op, each in report.calls.items() if each["triton"]},
        "growth_bytes": growth,
    }


def _resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


SUITES: dict[str, Callable[[], Rows]] = {name: functools.partial(beside_peers, job) for name, job in JOBS.items()}
SUITES |= {suite.__name__: suite for suite in (families, trainer, generation, host, lengths)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    options = parser.parse_args()
    results = Results(options.output)
    logging.getLogger("tuned_kernels").setLevel(logging.WARNING)
    for name in options.suites:
        for row in SUITES[name]():
            results.add(suite=name, **row)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
