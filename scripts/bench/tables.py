"""Many tables of bags with a fused optimizer, beside a loop of sparse EmbeddingBags; and one bag's dense backward."""

import argparse
import functools
import logging
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tuned_kernels
from timing import Call, Results, check, copy_us, gpu_us
from tuned_kernels import ops

WIDTHS = (16, 32, 64, 128, 256)
SHAPES = [(round(10 * 500_000 ** (index / 25)), WIDTHS[index % len(WIDTHS)]) for index in range(26)]
SINGLE_SHAPES = ((1000, 128), (100_000, 128), (1_000_000, 128))
BAGS, LONGEST_BAG = 8192, 40
ROUTING_BAGS = (512, 16384, 32768, 65536)
LR, EPS = 0.01, 1e-8


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor
    upstream: Tensor


def draw_batch(rows: int, width: int, bags: int) -> Batch:
    lengths = torch.randint(1, LONGEST_BAG + 1, (bags,), device="cuda")
    ranks = torch.multinomial(1 / torch.arange(1.0, rows + 1, device="cuda"), int(lengths.sum()), replacement=True)
    ids = torch.randperm(rows, device="cuda")[ranks]
    return Batch(ids, lengths.cumsum(0) - lengths, torch.randn(bags, width, device="cuda"))


def exact_gradient(batch: Batch) -> tuple[Tensor, Tensor]:
    """The touched rows, and their gradient in float64."""
    rows, places = batch.ids.unique(return_inverse=True)
    owners = torch.searchsorted(batch.offsets, torch.arange(len(places), device="cuda"), right=True) - 1
    terms = batch.upstream.double()[owners]
    return rows, terms.new_zeros(len(rows), terms.shape[1]).index_add_(0, places, terms)


def wall_us(calls: Sequence[Call], rounds: int = 5, turns: int = 6) -> float:
    """The median microseconds of one call in a loop, whether the host or the GPU is the slower."""
    samples = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for turn in range(turns):
            calls[turn % len(calls)]()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - began) * 1e6 / turns)
    return statistics.median(samples[1:])


def forward(layer: Callable[..., list[Tensor]], batches: list[Batch]) -> list[Tensor]:
    return layer([batch.ids for batch in batches], [batch.offsets for batch in batches])


def backward(outputs: list[Tensor], batches: list[Batch], retain_graph: bool = False) -> None:
    torch.autograd.backward(outputs, [batch.upstream for batch in batches], retain_graph=retain_graph)


def check_step(layer: tuned_kernels.nn.EmbeddingTables, batches: list[Batch]) -> None:
    """The layer's first."""
    gradients = [exact_gradient(batch) for batch in batches]
    before = [table.detach()[rows].double() for table, (rows, _) in zip(layer.weights, gradients, strict=True)]
    backward(forward(layer, batches), batches)
    for table, old, (rows, grad) in zip(layer.weights, before, gradients, strict=True):
        if layer.optimizer == "rowwise_adagrad":
            grad = grad / (grad.square().mean(1, keepdim=True).sqrt() + EPS)
        check(str(layer.optimizer), old - table.detach()[rows], LR * grad, 1e-4)


def measure_fused(optimizer: str, sets: list[list[Batch]]) -> dict[str, Any]:
    with torch.device("cuda"):
        layer = tuned_kernels.nn.EmbeddingTables(SHAPES, optimizer=optimizer, lr=LR, eps=EPS)
    forward(layer, sets[0])
    tuned_kernels.freeze()
    check_step(layer, sets[0])
    # Each id and each bag's gradient is read once, and each touched row and its state is read and written once.
    row_extra = optimizer == "rowwise_adagrad"
    moved = sum(
        batch.ids.nbytes + batch.upstream.nbytes + 8 * len(batch.ids.unique()) * (batch.upstream.shape[1] + row_extra)
        for batch in sets[0]
    )
    return {
        "step_us": wall_us([lambda each=each: backward(forward(layer, each), each) for each in sets]),
        "forward_gpu_us": gpu_us([functools.partial(forward, layer, each) for each in sets]),
        "backward_gpu_us": gpu_us([functools.partial(backward, forward(layer, each), each, True) for each in sets]),
        "backward_floor_us": copy_us(moved),
    }


def measure_loop(sets: list[list[Batch]]) -> dict[str, Any]:
    bags = [torch.nn.EmbeddingBag(*shape, mode="sum", sparse=True, device="cuda") for shape in SHAPES]
    optimizer = torch.optim.SGD([bag.weight for bag in bags], lr=LR)

    def step(batches: list[Batch]) -> None:
        backward([bag(batch.ids, batch.offsets) for bag, batch in zip(bags, batches, strict=True)], batches)
        optimizer.step()
        optimizer.zero_grad()

    return {"step_us": wall_us([functools.partial(step, each) for each in sets])}


def measure_single(rows: int, width: int, bags: int) -> dict[str, Any]:
    batches = [draw_batch(rows, width, bags) for _ in range(4)]
    weight = torch.randn(rows, width, device="cuda", requires_grad=True)
    touched, exact = exact_gradient(batches[0])

    def backward_of(pool: Callable[..., Tensor], batch: Batch) -> Call:
        pooled = pool(batch.ids, weight, batch.offsets, mode="sum")
        return functools.partial(torch.autograd.grad, pooled, weight, batch.upstream, retain_graph=True)

    backward_of(ops.embedding_bag, batches[0])
    tuned_kernels.freeze()
    backward_gpu_us, both_us = {}, {}
    for name, pool in (("ours", ops.embedding_bag), ("PyTorch", F.embedding_bag)):
        calls = [backward_of(pool, batch) for batch in batches]
        check(name, calls[0]()[0][touched], exact, 1e-5)
        backward_gpu_us[name] = gpu_us(calls)
        both_us[name] = wall_us([lambda pool=pool, batch=batch: backward_of(pool, batch)() for batch in batches])
    return {"ids": len(batches[0].ids), "backward_gpu_us": backward_gpu_us, "forward_and_backward_us": both_us}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tune-budget-s", type=float, default=15, help="for each freeze; 0 keeps the default configs")
    arguments = parser.parse_args()
    results = Results(arguments.output)
    logging.getLogger("tuned_kernels").setLevel(logging.WARNING)
    torch.manual_seed(0)
    tuned_kernels.enable(table="none", include=(), warmup_steps=10**9, tune_budget_s=arguments.tune_budget_s)

    sets = [[draw_batch(*shape, BAGS) for shape in SHAPES] for _ in range(2)]
    keys = torch.cat([batch.ids for batch in sets[0]]).int()
    results.add(suite="sort", ids=len(keys), gpu_us=gpu_us([functools.partial(keys.sort, stable=True)]))
    results.add(suite="tables", name="a loop of sparse bags", **measure_loop(sets))
    for optimizer in ("sgd", "rowwise_adagrad"):
        results.add(suite="tables", name=optimizer, **measure_fused(optimizer, sets))
    for shape in SINGLE_SHAPES:
        results.add(suite="single", shape=shape, **measure_single(*shape, BAGS))
    for bags in ROUTING_BAGS:
        results.add(suite="routing", shape=SINGLE_SHAPES[0], **measure_single(*SINGLE_SHAPES[0], bags))
    report = tuned_kernels.report()
    results.add(suite="report", configs=report.configs, fallbacks=report.fallbacks, warnings=report.warnings)


if __name__ == "__main__":
    main()
