"""The losses in bf16, forward plus backward, beside their floors and peers: milliseconds and peak bytes."""

import argparse
import functools
import logging
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tuned_kernels
from timing import Call, Results, check, copy_us, gpu_us
from tuned_kernels import ops

STORED = ((8192, 32000), (6000, 50257), (8192, 128256), (4096, 262144))  # tokens, classes
# Tokens, width, classes, and the share of ignored labels.
HEADS = ((16384, 1024, 151936, 0.0), (8192, 4096, 128256, 0.0), (8192, 4096, 128256, 0.6), (8192, 768, 50257, 0.0))
SCALING = ((1638, 1024, 151936), (16384, 1024, 151936), (8192, 4096, 128256))
SUITES = ("stored", "head", "scaling")
PEERS = ("Transformers", "torch.compile", "Liger", "Cut Cross-Entropy")

Loss = Callable[..., Tensor]


def widening_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def widening_head(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return widening_loss(x @ weight.T, target)


@functools.cache
def peer(name: str, fused: bool) -> Loss | None:
    """Each with its defaults."""
    if name == "Liger":
        from liger_kernel.transformers import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss

        head = LigerFusedLinearCrossEntropyLoss()
        return (lambda x, weight, target: head(weight, x, target)) if fused else LigerCrossEntropyLoss()
    if name == "Cut Cross-Entropy":
        from cut_cross_entropy import linear_cross_entropy

        return linear_cross_entropy if fused else None
    plain = widening_head if fused else widening_loss
    return torch.compile(plain, dynamic=True) if name == "torch.compile" else plain


def contenders(peers: list[str], fused: bool) -> dict[str, Loss]:
    ours = ops.linear_cross_entropy if fused else ops.cross_entropy
    return {"ours": ours} | {name: loss for name in peers if (loss := peer(name, fused))}


def draw(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(scale).requires_grad_()


def draw_labels(tokens: int, classes: int, ignored: float = 0.0) -> Tensor:
    labels = torch.randint(classes, (tokens,), device="cuda")
    return labels.masked_fill(torch.rand(tokens, device="cuda") < ignored, -100)


def both_ways(loss: Loss, leaves: list[Tensor], target: Tensor) -> list[Tensor]:
    value = loss(*leaves, target)
    return [value.detach(), *torch.autograd.grad(value, leaves)]


def exact(leaves: list[Tensor], target: Tensor) -> list[Tensor]:
    """`both_ways` in float64, a few tokens at a time."""
    rows, *weights = leaves
    weights = [each.detach().double().requires_grad_() for each in weights]
    losses, grads, count = [], [], (target >= 0).sum()
    for part, labels in zip(rows.detach().split(1024), target.split(1024), strict=True):
        part = part.double().requires_grad_()
        loss = F.cross_entropy(F.linear(part, *weights) if weights else part, labels, reduction="sum") / count
        loss.backward()
        losses.append(loss.detach())
        grads.append(part.grad)
    return [sum(losses), torch.cat(grads), *(each.grad for each in weights)]


def checked_calls(losses: dict[str, Loss], leaves: list[Tensor], target: Tensor) -> dict[str, Call]:
    """Liger overwrites its logits, so each contender has its own copy."""
    expected, calls = exact(leaves, target), {}
    for name, loss in losses.items():
        calls[name] = functools.partial(
            both_ways, loss, [each.detach().clone().requires_grad_() for each in leaves], target
        )
        for result, wanted in zip(calls[name](), expected, strict=True):
            check(name, result, wanted, 0.01 if name == "ours" else 0.1)  # Cut Cross-Entropy drops small gradients
    return calls


def peak_bytes(call: Call) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def ms_in_turns(calls: dict[str, Call], rounds: int = 5, repeats: int = 3) -> dict[str, float]:
    """The median time of a call, with any wait for the host in it. Matrix products heat a card, so calls take turns."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in reversed(calls) if turn % 2 else calls:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            calls[name]()
            start.record()
            for _ in range(repeats):
                calls[name]()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / repeats)
    return {name: statistics.median(each) for name, each in samples.items()}


def stored(results: Results, peers: list[str]) -> None:
    """The floor is a copy of the bytes that must move: the logits are read twice, and their gradient is written."""
    for tokens, classes in STORED:
        calls = checked_calls(contenders(peers, False), [draw(tokens, classes)], draw_labels(tokens, classes))
        ms = {"floor": 3 * copy_us(2 * tokens * classes) / 1000}
        ms |= {name: gpu_us([call], rounds=3) / 1000 for name, call in calls.items()}
        peaks = {name: peak_bytes(call) for name, call in calls.items()}
        results.add(suite="stored", tokens=tokens, classes=classes, ms=ms, peak_bytes=peaks)


def products(x: Tensor, weight: Tensor, grad: Tensor) -> Any:
    return x @ weight.T, grad @ weight, grad.T @ x


def head(results: Results, peers: list[str]) -> None:
    """The floor is the three matrix products of the counted tokens, with the classes padded to whole vectors."""
    for tokens, width, classes, ignored in HEADS:
        x, weight = draw(tokens, width), draw(classes, width, scale=width**-0.5)
        target = draw_labels(tokens, classes, ignored)
        calls = checked_calls(contenders(peers, True), [x, weight], target)
        peaks = {name: peak_bytes(call) for name, call in calls.items()}
        counted, padded = x.detach()[target >= 0], F.pad(weight.detach(), (0, 0, 0, -classes % 64))
        calls["floor"] = functools.partial(products, counted, padded, (counted @ padded.T).softmax(-1))
        shape = {"tokens": tokens, "width": width, "classes": classes, "ignored": ignored}
        results.add(suite="head", **shape, ms=ms_in_turns(calls), peak_bytes=peaks)


def scaling(results: Results, peers: list[str]) -> None:
    for tokens, width, classes in SCALING:
        weight, calls = draw(classes, width, scale=width**-0.5), {}
        for name, count in (("once", tokens), ("ten times", 10 * tokens)):
            leaves = [draw(count, width), weight]
            calls[name] = functools.partial(both_ways, ops.linear_cross_entropy, leaves, draw_labels(count, classes))
        peaks = {name: peak_bytes(call) for name, call in calls.items()}
        # A card slows as it heats, so both are timed over the same number of tokens.
        ms = ms_in_turns(calls | {"once": lambda once=calls["once"]: [once() and None for _ in range(10)]}, 3, 1)
        ms["once"] /= 10
        results.add(suite="scaling", tokens=tokens, width=width, classes=classes, ms=ms, peak_bytes=peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    arguments = parser.parse_args()
    results = Results(arguments.output)
    logging.getLogger("tuned_kernels").setLevel(logging.WARNING)
    tuned_kernels.enable(table="none", strict=True)
    for _, classes in STORED:
        both_ways(ops.cross_entropy, [draw(1, classes)], draw_labels(1, classes))
    tuned_kernels.freeze()
    for suite in arguments.suites:
        {"stored": stored, "head": head, "scaling": scaling}[suite](results, arguments.peers)
    report = tuned_kernels.report()
    calls = {op: report.calls[op] for op in ("cross_entropy", "linear_cross_entropy")}
    # The count of compiles includes the peers', so it says something of ours only in a run with no peers.
    results.add(suite="calls", calls=calls, compiles_after_freeze=report.compiles_after_freeze)


if __name__ == "__main__":
    main()
