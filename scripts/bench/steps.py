"""Whole training steps, the variants taking turns in one process, since the host's speed drifts.

qwen3     step time and peak memory beside stock, all of Liger, and torch.compile; and what each family adds
fused     BERT and GPT-2, whose stock norms are already fused
host      the host's time for one layer
lengths   a thousand steps, each with a new token count
"""

import argparse
import copy
import functools
import gc
import logging
import random
import resource
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import triton
from transformers.models.qwen3 import modeling_qwen3

import models
import tuned_kernels
import turns
from timing import Results, check

Rows = Iterator[dict[str, Any]]
Step = Callable[[torch.Tensor], torch.Tensor]

_FUSED_HEAD = "transformers.loss.model"  # the patch that `fuse_head: always` adds
_FAMILIES = {"norms": "*Norm", "loss": "*loss*", "rotary": "*rotary*", "activations": "*activation*"}


def restart(route: str = "auto", fuse_head: str = "auto") -> None:
    """Begin a new warm-up."""
    tuned_kernels.disable()
    tuned_kernels.enable(table="none", strict=True, route=route, fuse_head=fuse_head)


def trainer(model: Any, optimizer: torch.optim.Optimizer | None = None) -> Step:
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step(ids: torch.Tensor) -> torch.Tensor:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def draw(tokens: int, longest: int) -> torch.Tensor:
    length = min(tokens, longest)
    return torch.randint(30000, (tokens // length, length), device="cuda")


def first_steps(step: Step, ids: torch.Tensor) -> float:
    """The seconds of four steps, which with the plugin on include the freeze."""
    began = time.perf_counter()
    for _ in range(4):
        step(ids).item()
    return time.perf_counter() - began


def take_turns(variants: dict[str, tuple[turns.Swaps, Step]], ids: torch.Tensor, seconds: float) -> dict[str, Any]:
    """Each variant must give the first one's loss. The plugin is left as the first one has it."""
    losses = {}
    for name, (swaps, step) in variants.items():
        turns.use(swaps)
        check(f"the loss of {name}", loss := step(ids), losses.setdefault("first", loss.double()), 0.01)
    row = turns.take({name: (swaps, functools.partial(step, ids)) for name, (swaps, step) in variants.items()}, seconds)
    turns.use(next(iter(variants.values()))[0])
    return row


def _twin(model: Any) -> Any:
    """Other layers around the same weights."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def _peers(model: Any, optimizer: torch.optim.Optimizer, stock: turns.Swaps) -> dict[str, tuple[turns.Swaps, Step]]:
    turns.use(stock)
    compiled = _twin(model)
    for layer in compiled.model.layers:
        layer.compile(dynamic=True)
    compiled.loss_function = torch.compile(compiled.loss_function, dynamic=True)
    peers = {"stock": (stock, trainer(model, optimizer)), "torch.compile": (stock, trainer(compiled, optimizer))}
    if find_spec("liger_kernel"):
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        names = dict(vars(modeling_qwen3))
        apply_liger_kernel_to_qwen3(model=(liger := _twin(model)))
        rotary = (modeling_qwen3, "apply_rotary_pos_emb", modeling_qwen3.apply_rotary_pos_emb)
        vars(modeling_qwen3).update(names)
        peers["Liger"] = ([*stock, rotary], trainer(liger, optimizer))
    return peers


def qwen3() -> Rows:
    tuned_kernels.disable()
    model, ids = models.qwen3(), draw(2048, 2048)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    step = trainer(model, optimizer)
    step(ids)  # which starts CUDA's libraries
    seconds = {"stock": first_steps(step, ids)}
    restart(fuse_head="always")
    seconds["ours"], report = first_steps(step, ids), tuned_kernels.report()
    ours = {"ours, fused head": (turns.patched(), step), "ours": (turns.patched(_FUSED_HEAD), step)}
    without = {f"without {name}": (turns.patched(glob), step) for name, glob in _FAMILIES.items()}
    peers = _peers(model, optimizer, turns.patched("*"))
    for name in peers.keys() - seconds.keys():
        turns.use(peers[name][0])
        seconds[name] = first_steps(peers[name][1], ids)
    yield {"first_steps_s": seconds, "freeze_s": report.freeze_s, "keys": report.tunings}
    # A step that the host bounds is noisy, and needs longer.
    for tokens, duration in ((512, 10), (2048, 10), (8192, 3), (16384, 3)):
        yield {"model": "Qwen3-0.6B", "tokens": tokens, **take_turns(ours | peers, draw(tokens, 2048), duration)}
    yield {"families": 512, **take_turns({"all": ours["ours, fused head"]} | without, draw(512, 2048), 15)}
    report = tuned_kernels.report()
    yield {"misses": report.misses, "fallbacks": report.fallbacks}


def fused() -> Rows:
    for name, make in (("BERT-base", models.bert), ("GPT-2", models.gpt2)):
        restart()
        step = trainer(make())
        first_steps(step, draw(512, 512))
        variants = {"ours": (turns.patched(), step), "stock": (turns.patched("*"), step)}
        for tokens in (512, 32768):
            yield {
                "model": name,
                "tokens": tokens,
                **take_turns(variants, draw(tokens, 512), 8 if tokens == 512 else 1),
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
        restart(route)
        chain()
        tuned_kernels.freeze()
        ours = turns.patched()
        row = turns.take({"ours": (ours, chain), "stock": (turns.patched("*"), chain)}, 3)
        turns.use(ours)
        us = {name: each * 1000 / depth for name, each in row["ms"].items()}
        yield {"route": route, "us": us, "error": row["error"]}


def lengths() -> Rows:
    """The stock run comes first, and fills the caches that PyTorch and cuBLAS keep for each shape."""
    restart()
    step = trainer(models.qwen3(layers=1))
    first_steps(step, draw(16, 16))
    compiles, previous, growth = [], triton.knobs.compilation.listener, {}
    triton.knobs.compilation.listener = lambda **details: compiles.append(details)
    for name, swaps in (("stock", turns.patched("*")), ("ours", turns.patched())):
        turns.use(swaps)
        step(draw(6500, 6500))
        before = _resident_bytes()
        for tokens in random.Random(0).sample(range(1, 6500), 1000):
            step(draw(tokens, tokens))
        growth[name] = _resident_bytes() - before
    triton.knobs.compilation.listener = previous
    report = tuned_kernels.report()
    counts = {"compiles": len(compiles), "tunings": report.tunings_after_freeze, "misses": report.misses}
    yield {
        **counts,
        "calls": {op: each for op, each in report.calls.items() if each["triton"]},
        "host_growth_bytes": growth,
    }


def _resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


SUITES = {suite.__name__: suite for suite in (qwen3, host, fused, lengths)}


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
