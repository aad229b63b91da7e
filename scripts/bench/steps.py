"""Whole training steps, the variants taking turns in one process, since the host's speed drifts.

qwen3     step time and peak memory beside stock, F.rms_norm, Liger's norm, and no norms at all
fused     BERT and GPT-2, whose stock norms are already fused
compiled  four layers of Qwen3 under torch.compile, and with our kernels as opaque operators in the graph
host      the host's time for one layer
lengths   a thousand steps, each with a new token count
"""

import argparse
import functools
import gc
import logging
import random
import resource
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch._inductor.compile_fx import compile_fx
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import models
import tuned_kernels
import turns
from timing import Results
from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormForwardKey
from tuned_kernels.state import current
from turns import Forwards

Rows = Iterator[dict[str, Any]]

_LAYERS = (Qwen3RMSNorm, torch.nn.RMSNorm, torch.nn.LayerNorm, torch.nn.Embedding)
STOCK: Forwards = {layer: layer.forward for layer in _LAYERS}


def restart(**settings: Any) -> Forwards:
    """A new warm-up. Returns the patched forwards, which `use` switches to without disturbing the freeze."""
    use(STOCK)
    tuned_kernels.disable()
    tuned_kernels.enable(table="none", strict=True, **{"route": "auto"} | settings)
    return {layer: layer.forward for layer in _LAYERS}


def use(forwards: Forwards) -> None:
    turns.use(STOCK | forwards)


def trainer(model: Any) -> Callable[[torch.Tensor], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step(ids: torch.Tensor) -> None:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def draw(tokens: int, longest: int) -> torch.Tensor:
    length = min(tokens, longest)
    return torch.randint(30000, (tokens // length, length), device="cuda")


def take_turns(runs: dict[str, tuple[Forwards, Callable[[], Any]]], seconds: float) -> dict[str, Any]:
    return turns.take({name: (STOCK | forwards, run) for name, (forwards, run) in runs.items()}, seconds)


def warm_up(step: Callable[[torch.Tensor], None], ids: torch.Tensor) -> int:
    """Step through the freeze, and return the peak memory of the step that holds it."""
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        step(ids)
    assert tuned_kernels.report().frozen
    return torch.cuda.max_memory_allocated()


def qwen3() -> Rows:
    variants: dict[str, Forwards] = {
        "ours": restart(),
        "stock": {},
        "F.rms_norm": {Qwen3RMSNorm: lambda self, x: F.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)},
        "no norms": {Qwen3RMSNorm: lambda self, x: x},
    }
    if find_spec("liger_kernel"):
        from liger_kernel.ops import LigerRMSNormFunction as Liger

        variants["Liger"] = {
            Qwen3RMSNorm: lambda self, x: Liger.apply(x, self.weight, self.variance_epsilon, 0.0, "llama", True, None)
        }
    step = trainer(models.qwen3())
    freeze_peak = warm_up(step, draw(512, 2048))
    # A step that the host bounds is noisy, and needs longer.
    for tokens, seconds in ((512, 45), (2048, 45), (4096, 45), (8192, 20), (16384, 6)):
        ids = draw(tokens, 2048)
        runs = {name: (forwards, lambda ids=ids: step(ids)) for name, forwards in variants.items()}
        row = take_turns(runs, seconds)
        yield {
            "model": "Qwen3-0.6B",
            "tokens": tokens,
            **row,
            **({"freeze_peak_bytes": freeze_peak} if tokens == 512 else {}),
        }


def fused() -> Rows:
    for name, make in (("BERT-base", models.bert), ("GPT-2", models.gpt2)):
        variants = {"ours": restart(), "stock": {}}
        step = trainer(make())
        warm_up(step, draw(512, 512))
        for tokens in (512, 32768):
            ids = draw(tokens, 512)
            runs = {name: (forwards, lambda ids=ids, step=step: step(ids)) for name, forwards in variants.items()}
            yield {"model": name, "tokens": tokens, **take_turns(runs, 20 if tokens == 512 else 2)}


def _launcher(x: torch.Tensor, backward: bool) -> Any:
    norm = Norm("rms", x.shape[-1], "bfloat16", "bfloat16", "bfloat16")
    key = NormBackwardKey(norm, True, False) if backward else NormForwardKey(norm)
    return next(slot for slot in current().tuner.slots.values() if slot.key == key).run


@torch.library.custom_op("bench::norm", mutates_args=())
def _opaque_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return _launcher(x, False)(x, weight, None, None, 1e-6)[0]


@torch.library.custom_op("bench::norm_backward", mutates_args=())
def _opaque_backward(x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _launcher(x, True)(x, weight, None, grad, None, 1e-6)[:2]


_opaque_norm.register_fake(lambda x, weight: x.new_empty(x.shape))
_opaque_backward.register_fake(lambda x, weight, grad: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
_opaque_norm.register_autograd(
    lambda ctx, grad: _opaque_backward(*ctx.saved_tensors, grad),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def compiled() -> Rows:
    variants = {"ours": restart(), "stock": {}, "opaque": {Qwen3RMSNorm: lambda self, x: _opaque_norm(x, self.weight)}}
    ids = draw(8192, 2048)
    warm_up(trainer(models.qwen3(layers=1)), ids)
    runs, graphs = {}, dict.fromkeys(variants, 0)
    for name, forwards in variants.items():

        def backend(graph: Any, inputs: Any, name: str = name) -> Any:
            """One for each variant, or they would share a graph."""
            graphs[name] += 1
            return compile_fx(graph, inputs)

        model = models.qwen3(layers=4)
        model.model.compile(backend=backend, dynamic=False, fullgraph=True)
        runs[name] = (forwards, functools.partial(trainer(model), ids))
    yield {"model": "Qwen3-0.6B, 4 layers", "tokens": 8192, **take_turns(runs, 3), "graphs": graphs}


def host() -> Rows:
    layer, depth = torch.nn.RMSNorm(1024, dtype=torch.bfloat16, device="cuda"), 64
    x = torch.randn(64, 1024, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def chain() -> None:
        y = x
        for _ in range(depth):
            y = layer(y)
        y.backward(x.detach())

    for route in ("always", "auto"):
        ours = restart(route=route)
        chain()
        tuned_kernels.freeze()
        row = take_turns({"ours": (ours, chain), "stock": ({}, chain)}, 3)
        us = {name: each * 1000 / depth for name, each in row["ms"].items()}
        yield {"route": route, "us": us, "error": row["error"]}


def lengths() -> Rows:
    """The stock run comes first, and fills the caches that PyTorch and cuBLAS keep for each shape."""
    ours = restart()
    step = trainer(models.qwen3(layers=1))
    warm_up(step, draw(16, 16))
    compiles, previous, growth = [], triton.knobs.compilation.listener, {}
    triton.knobs.compilation.listener = lambda **details: compiles.append(details)
    for name, forwards in (("stock", {}), ("ours", ours)):
        use(forwards)
        step(draw(6500, 6500))
        before = _resident_bytes()
        for tokens in random.Random(0).sample(range(1, 6500), 1000):
            step(draw(tokens, tokens))
        growth[name] = _resident_bytes() - before
    triton.knobs.compilation.listener = previous
    report = tuned_kernels.report()
    counts = {"compiles": len(compiles), "tunings": report.tunings_after_freeze, "misses": report.misses}
    yield {**counts, "calls": report.calls["rms_norm"], "host_growth_bytes": growth}


def _resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


SUITES = {suite.__name__: suite for suite in (host, qwen3, fused, lengths, compiled)}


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
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
