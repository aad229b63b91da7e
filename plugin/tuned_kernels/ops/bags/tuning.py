"""What tuning knows of the bags: their candidates, their trials and their records."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from tuned_kernels.ops.bags import reference
from tuned_kernels.ops.bags.batches import Bags, Dotted, Listing, Step
from tuned_kernels.ops.bags.keys import BagBackwardKey, BagConfig, BagForwardKey
from tuned_kernels.ops.bags.launch.backward import BagBackward
from tuned_kernels.ops.bags.launch.forward import BagForward
from tuned_kernels.ops.embeddings.tuning import FAMILY as EMBEDDINGS
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import itemsize
from tuned_kernels.tuning.families import Family, Tunable
from tuned_kernels.tuning.trials import CHECKED_ELEMENTS, INPUT_BYTES, Random, Trial

_MOST_THREADS = 512  # more would leave each under 128 registers
_JOIN_CHUNK = 16
_LONGEST_BAG = 40
_RATES = (1.0, 1e-5)  # a trial's lr and eps


def _config(
    widths: tuple[int, ...], device: Device, threads: int, share: int, unroll: int, chunk: int = 0
) -> BagConfig:
    """Each thread holds `share` elements of a row. There are more threads if the widest row needs them."""
    tile = max(threads * share, next_power_of_2(max(widths)))
    threads = min(tile // share, _MOST_THREADS)
    fitting = max(32 * threads // tile, 2)  # what is in flight must fit a thread's registers
    warps, unroll = max(threads // device.warp_size, 1), min(unroll, fitting)
    if not chunk:
        return BagConfig(warps, tile, unroll)
    return BagConfig(warps, tile, unroll, chunk, _JOIN_CHUNK, burst=min(8, 2 * fitting))


def bag_forward_configs(key: BagForwardKey, device: Device) -> list[BagConfig]:
    if device.interpreted:
        return [BagConfig(1, 2**15, unroll) for unroll in (4, 2)]
    # A program runs as long as its longest bag, so small ones idle least; large ones keep more warps resident.
    return [_config(key.widths, device, *shape) for shape in ((64, 4, 8), (64, 4, 4), (32, 8, 4), (128, 4, 4))]


def bag_backward_configs(key: BagBackwardKey, device: Device) -> list[BagConfig]:
    if device.interpreted:
        return [BagConfig(1, 2**15, 4, chunk, join_chunk=8, burst=4) for chunk in (8, 12)]
    # With eight elements for a thread, a row of 256 stays in one warp, and Adagrad sums it with no barrier.
    # A longer chunk leaves fewer partial sums and levels, and makes each level's last program take longer.
    other_unroll = 8 if len(key.widths) <= 2 else 4  # with more tiles, 8 takes too much of the freeze to compile
    shapes = ((64, 4, 2, 64), (64, 4, other_unroll, 64), (32, 8, 2, 64), (64, 4, 2, 32), (64, 4, 2, 128))
    return [_config(key.widths, device, *shape) for shape in shapes]


def _trial(key: BagForwardKey | BagBackwardKey, device: Device, tokens: int | None) -> Trial:
    """There is a table of each width. Its batches are large when they are timed, and small when they are checked."""
    random, columns = Random(device), sum(key.widths)
    rows = 20 if device.interpreted else min(INPUT_BYTES // (columns * itemsize(key.table)), 2**18)
    timed_bags = tokens or (3 if device.interpreted else min(INPUT_BYTES // (columns * 4), 2**13))
    sizes = (timed_bags, timed_bags, min(timed_bags, CHECKED_ELEMENTS // (columns * _LONGEST_BAG) + 1))
    tables = [random.normal(key.table, rows, width) for width in key.widths]

    def draw(size: int) -> list[Bags]:
        *starts, count = itertools.accumulate((17 * bag % _LONGEST_BAG + 1 for bag in range(size)), initial=0)
        offsets, ids = torch.tensor(starts, device=device.place), getattr(key, "ids", "int64")
        weights = random.normal(key.table if key.pooling == "weighted" else None, count)
        return [Bags(random.skewed_ids(ids, count, rows), offsets, size, sample_weights=weights) for _ in tables]

    if isinstance(key, BagForwardKey):
        *timed, checked = ((tables, draw(size)) for size in sizes)
        return Trial(timed, lambda: checked)

    def backward_arguments(size: int) -> tuple[Any, ...]:
        grads = [random.normal(key.table, size, width) for width in key.widths]
        return reference.list_ids(tables, draw(size), key.pooling), grads

    def step_from_zeros() -> Step | None:
        states = [table.new_zeros(rows, dtype=torch.float32) for table in tables] if "adagrad" in key.update else None
        rates, seed = (
            torch.tensor(_RATES, dtype=torch.float32, device=device.place),
            torch.tensor(0, device=device.place),
        )
        step = Step(list(map(torch.zeros_like, tables)), states, *_RATES, rates, seed)
        return None if key.update == "gradient" else step

    (*batches, last), step = map(backward_arguments, sizes), step_from_zeros()
    dotted = Dotted(tables[0], last[1][0]) if key.pooling == "weighted" else None
    return Trial([(*batch, step) for batch in batches], lambda: (*last, step_from_zeros(), dotted))


def _forward_bytes(results: Any, tables: Sequence[Tensor], batches: Sequence[Bags]) -> int:
    """It reads one row of a table for each id."""
    return sum(len(bags.ids) * table.shape[1] * table.itemsize for table, bags in zip(tables, batches, strict=True))


def _backward_bytes(results: Any, listing: Listing, grads: Sequence[Tensor | None], *others: Any) -> int:
    """It reads one row of a gradient for each id."""
    pairs = zip(listing.spans, grads, strict=True)
    return sum(span.id_count * grad.shape[-1] * grad.itemsize for span, grad in pairs if grad is not None)


FAMILY = Family(
    name="bags",
    ops=("embedding_bag", "embedding_tables"),
    tunables=(
        Tunable(
            key=BagForwardKey,
            config=BagConfig,
            examples={"bags forward": BagForwardKey((16, 128), "float32", "mean", "int64")},
            candidates=bag_forward_configs,
            variants=BagForward.variants,
            launcher=BagForward,
            reference=reference.forward,
            trial=_trial,
            moved_bytes=_forward_bytes,
        ),
        Tunable(
            key=BagBackwardKey,
            config=BagConfig,
            examples={"bags backward and update": BagBackwardKey((16, 128), "float32", "mean", "rowwise_adagrad")},
            candidates=bag_backward_configs,
            variants=BagBackward.variants,
            launcher=BagBackward,
            reference=reference.backward,
            trial=_trial,
            moved_bytes=_backward_bytes,
        ),
    ),
    uses=(EMBEDDINGS,),
)
