"""The configs worth timing for bags, best guess first."""

from triton import next_power_of_2

from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import BagBackwardKey, BagConfig, BagForwardKey

_MOST_THREADS = 512  # more would leave each under 128 registers
_JOIN_CHUNK = 16


def _config(
    widths: tuple[int, ...], device: Device, threads: int, share: int, unroll: int, chunk: int = 0
) -> BagConfig:
    """`share` elements of a row for each thread, and more threads if the widest row needs them."""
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
