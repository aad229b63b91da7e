"""GPU time of the embedding backward, sort included, into an fp32 gradient and as a new dense one."""

import argparse
import functools
import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tuned_kernels
from timing import Results, check, copy_us, gpu_us, sets_for
from tuned_kernels import ops

SHAPES = ((151936, 1024, 4096), (128256, 4096, 8192), (128256, 4096, 32768), (50304, 768, 65536), (2, 768, 16384))
SCALING = ((151936, 1024, 4096), (128256, 4096, 8192), (50304, 768, 65536), (1_000_000, 64, 65536))


def draw_ids(distribution: str, vocabulary: int, tokens: int) -> Tensor:
    if distribution == "uniform":
        return torch.randint(vocabulary, (tokens,), device="cuda")
    if distribution == "one id":
        return torch.ones(tokens, dtype=torch.int64, device="cuda")
    ranks = torch.multinomial(1 / torch.arange(1.0, vocabulary + 1, device="cuda"), tokens, replacement=True)
    ids = torch.randperm(vocabulary, device="cuda")[ranks]
    # The padding is an id like any other, as it is to Megatron.
    return torch.where(torch.rand(tokens, device="cuda") < 0.5, 0, ids) if distribution == "half padding" else ids


def draw_batches(distribution: str, vocabulary: int, width: int, tokens: int) -> list[tuple[Tensor, Tensor]]:
    count = min(sets_for(2 * tokens * width), 12)
    return [
        (draw_ids(distribution, vocabulary, tokens), torch.randn(tokens, width, dtype=torch.bfloat16, device="cuda"))
        for _ in range(count)
    ]


def accumulators(main_grad: Tensor, ids: Tensor, grad: Tensor) -> dict[str, Callable[[Tensor, Tensor], Any]]:
    dense = functools.partial(
        torch.ops.aten.embedding_dense_backward, num_weights=len(main_grad), padding_idx=-1, scale_grad_by_freq=False
    )
    found = {
        "ours": functools.partial(ops.embedding_backward_, main_grad),
        "stock Megatron": lambda ids, grad: main_grad.add_(dense(grad, ids)),
        "index_add_": lambda ids, grad: main_grad.index_add_(0, ids, grad.float()),
    }
    if find_spec("megatron") and find_spec("megatron.core.fusions.fused_embedding_wgrad"):
        from megatron.core.fusions import fused_embedding_wgrad as fused

        if fused.can_accumulate_embedding_wgrad(ids, grad, main_grad):
            found["Megatron fused"] = lambda ids, grad: fused.accumulate_embedding_wgrad(ids, grad, main_grad)
    return found


def measure(distribution: str, vocabulary: int, width: int, tokens: int) -> dict[str, Any]:
    batches = draw_batches(distribution, vocabulary, width, tokens)
    ids, grad = batches[0]
    main_grad = torch.zeros(vocabulary, width, device="cuda")
    weight = torch.zeros(vocabulary, width, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    exact = torch.zeros_like(main_grad, dtype=torch.float64).index_add_(0, ids, grad.double())
    ops.embedding_backward_(main_grad, ids, grad)
    ops.embedding(ids, weight)
    tuned_kernels.freeze()

    into = {"floor": copy_us(width * (2 * tokens + 8 * len(ids.unique())))}
    for name, add in accumulators(main_grad, ids, grad).items():
        main_grad.zero_()
        add(ids, grad)
        check(name, main_grad, exact, 1e-5 if name == "ours" else 1e-2)
        into[name] = gpu_us([functools.partial(add, *batch) for batch in batches])

    dense = {}
    for name, look_up in (("ours", ops.embedding), ("PyTorch", torch.nn.functional.embedding)):
        calls = [
            functools.partial(torch.autograd.grad, look_up(ids, weight), weight, grad, retain_graph=True)
            for ids, grad in batches
        ]
        check(name, calls[0]()[0], exact, 1e-2)
        dense[name] = gpu_us(calls)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.embedding_backward_(main_grad, ids, grad)
    return {"main_grad_us": into, "dense_us": dense, "scratch_bytes": torch.cuda.max_memory_allocated() - before}


def scaling(vocabulary: int, width: int, tokens: int) -> list[float]:
    """Microseconds for these tokens, and for ten times as many."""
    add = functools.partial(ops.embedding_backward_, torch.zeros(vocabulary, width, device="cuda"))
    add(*draw_batches("uniform", vocabulary, width, tokens)[0])
    tuned_kernels.freeze()
    return [
        gpu_us([functools.partial(add, *batch) for batch in draw_batches("uniform", vocabulary, width, count)])
        for count in (tokens, 10 * tokens)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    results = Results(parser.parse_args().output)
    logging.getLogger("tuned_kernels").setLevel(logging.WARNING)
    torch.manual_seed(0)
    tuned_kernels.enable(route="always", table="none", include=(), strict=True)
    for shape in SHAPES:
        for distribution in ("uniform", "Zipf", "half padding", "one id"):
            results.add(suite="peers", shape=shape, ids=distribution, **measure(distribution, *shape))
    for shape in SCALING:
        results.add(suite="scaling", shape=shape, us=scaling(*shape))


if __name__ == "__main__":
    main()
