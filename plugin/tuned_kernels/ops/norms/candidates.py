"""The configs worth timing for a norm, best guess first. They depend on static properties only.

The rules come from sweeps on an H100 and an H200, which docs/kernels.md sums up. There is no candidate for a
persistent forward, cache hints, a contiguous range of rows for each program, or more programs than fit at once, since
none is quicker. A bulk prefetch into L2, and idle multiprocessors, gain up to 3% at some widths and lose it at others.
"""

from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormConfig, NormForwardKey
from tuned_kernels.ops.norms.launch import wants_edges
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, itemsize

_MOST_PER_THREAD = 64  # elements of a row
_BYTES_IN_FLIGHT = 56 * 1024  # for a multiprocessor: fewer leave the memory idle, and many more slow it down
_TALL_TILE_BYTES = 32 * 1024


@dataclass(frozen=True)
class _Tile:
    """A way to deal rows to the threads of a program."""

    threads: int
    rows: int
    chunk: int
    chunks: int

    @property
    def per_thread(self) -> int:
        return self.rows * self.chunk * self.chunks // self.threads

    def config(self, device: Device, programs_per_sm: int, stages: int, saves_registers: bool) -> NormConfig:
        warps = max(self.threads // device.warp_size, 1)
        return NormConfig(warps, self.rows, self.chunk, self.chunks, programs_per_sm, stages, saves_registers)


def _vector(norm: Norm) -> int:
    """With more, the widest dtype would need two stores, and its elements would be dealt anew."""
    return VECTOR_BYTES // max(map(itemsize, norm.row_dtypes))


def _tile(norm: Norm, row_threads: int) -> _Tile:
    """`row_threads` share a row. A program has at least 128 threads, and each at least 16 elements."""
    chunk = min(row_threads * _vector(norm), next_power_of_2(norm.width))
    chunks = cdiv(norm.width, chunk)
    if wants_edges(norm):
        return _Tile(max(row_threads, 32), 1, chunk, chunks)
    threads = max(row_threads, 128)
    rows = threads // row_threads * max(16 * row_threads // (chunk * chunks), 1)
    return _Tile(threads, min(next_power_of_2(rows), 1024), chunk, chunks)


def _tiles(norm: Norm, most_threads: int) -> list[_Tile]:
    """The fewest threads that hold a row in 32 elements each, then their neighbours, less the wasteful."""
    fewest = min(max(next_power_of_2(norm.width) // _vector(norm), 1), 8)  # eight threads read a whole cache line
    best = min(max(next_power_of_2(cdiv(norm.width, 32)), fewest), most_threads)
    tiles = [_tile(norm, threads) for threads in (best, 2 * best, best // 2, 4 * best) if fewest <= threads <= 1024]
    useful = [tile for tile in tiles if tile is tiles[0] or tile.chunk * tile.chunks <= 1.5 * norm.width]
    return [tile for tile in dict.fromkeys(useful) if tile.per_thread <= _MOST_PER_THREAD]


def _segment(norm: Norm) -> _Tile:
    return _Tile(256, 1, 256 * _vector(norm), 2)


def _interpreter_configs(norm: Norm, programs_per_sm: int) -> list[NormConfig]:
    """The interpreter pays for each operation and not for its size, so tiles are large."""
    chunk = min(next_power_of_2(norm.width), 2**16)
    rows = min(2**16 // chunk, 256)
    return [NormConfig(1, max(rows // split, 1), chunk, 1, programs_per_sm, stages=split) for split in (1, 2, 4)]


def forward_configs(key: NormForwardKey, device: Device) -> list[NormConfig]:
    norm = key.norm
    if device.interpreted:
        return _interpreter_configs(norm, 0)
    tiles = _tiles(norm, most_threads=1024)
    if not tiles or norm.width > 2**15:
        return [_segment(norm).config(device, 0, 1, saves_registers=False)]
    # A weight and a bias that wait in registers beside a wide 16-bit row leave room for too few programs.
    saves_registers = norm.bias is not None and norm.width >= 2048 and (itemsize(norm.x) == 2 or norm.width > 8192)
    configs = [
        tile.config(device, 0, 1, choice) for choice in (saves_registers, not saves_registers) for tile in tiles[:3]
    ]
    if wants_edges(norm):  # the weight is loaded twice over, which can leave registers for too few programs
        configs.append(tiles[0].config(device, max(512 // tiles[0].threads, 1), 1, saves_registers=False))
    return configs


def backward_configs(key: NormBackwardKey, device: Device) -> list[NormConfig]:
    norm = key.norm
    if device.interpreted:
        return _interpreter_configs(norm, 1)
    tiles = _tiles(norm, most_threads=256)
    configs: list[NormConfig] = []
    for tile in tiles:
        if configs and tile.per_thread > 48:
            continue
        schedules = _schedules(key, tile, device)
        unpipelined = [config for config in schedules if config.stages == 1][:1]
        # Large rows can be read quickest with no pipeline, above all if they straddle cache lines.
        if tile.threads == 512 and tile.per_thread <= 16 and _row_bytes(norm) >= _BYTES_IN_FLIGHT:
            configs, unpipelined = unpipelined + configs, []
        elif configs:
            unpipelined = [config for config in unpipelined if config.saves_registers]
        configs += [config for config in schedules if config.stages > 1][:3] + unpipelined
    tall = [config for tile in tiles[:2] for config in _tall_schedule(key, tile, device)]
    # One whose warps all span the row, with no lane masked, is within a few percent of the best at any batch size.
    steady = [each for each in tall if each.chunk == 256 * _vector(norm) and norm.width % each.chunk == 0]
    configs = list(dict.fromkeys(steady + configs[:12] + tall))
    return configs or [_segment(norm).config(device, programs, 1, False) for programs in (2, 4)]


def _inputs(norm: Norm) -> list[str]:
    """The dtypes of the rows that backward reads."""
    return [dtype for dtype in (norm.total or norm.x, norm.y, norm.total or norm.other) if dtype]


def _row_bytes(norm: Norm) -> int:
    return norm.width * sum(map(itemsize, _inputs(norm)))


def _tall_schedule(key: NormBackwardKey, tile: _Tile, device: Device) -> list[NormConfig]:
    """One program for a multiprocessor, on a tile of several rows. At large batches that is the quickest."""
    rows = next_power_of_2(_TALL_TILE_BYTES // _row_bytes(key.norm) + 1) // 2
    tall = replace(tile, threads=256, rows=rows)
    if not 1 < rows <= 1024 or wants_edges(key.norm) or tall.per_thread > 48:
        return []
    return [config for config in _schedules(key, tall, device) if config.programs_per_sm == 1 and config.stages > 1][:1]


def _schedules(key: NormBackwardKey, tile: _Tile, device: Device) -> list[NormConfig]:
    """How many programs share a multiprocessor, and how many tiles each has on their way; the likeliest first."""
    norm = key.norm
    inputs = _inputs(norm)
    sums = key.weight_grad + key.bias_grad
    registers = tile.per_thread * (len(inputs) + (norm.weight is not None) + sums + (norm.other is not None)) + 30
    held = [*inputs, norm.weight] if norm.weight else inputs
    fewest_registers = tile.per_thread * (sum(map(itemsize, held)) // 2 + 2 * sums) // 2 + 16

    scored = []
    for programs in sorted({max(threads // tile.threads, 1) for threads in (256, 384, 512)}):
        available = min(device.registers // (programs * tile.threads), 255)
        alone = programs * tile.threads <= max(256, tile.threads)
        saves_registers = registers > available and fewest_registers < registers - 30
        if (fewest_registers if alone else 0.9 * registers) > 1.1 * available:
            continue
        row_bytes = programs * tile.rows * sum(map(itemsize, inputs))
        for stages in (3, 4, 5, 1):
            if row_bytes * tile.chunk * tile.chunks * (stages - 1) > device.shared_memory - 8192 * programs:
                continue
            in_flight = row_bytes * norm.width * max(stages - 1, 1)
            if stages > 3 and in_flight > 1.5 * _BYTES_IN_FLIGHT:
                continue
            distance = max((in_flight / _BYTES_IN_FLIGHT) ** 0.5, _BYTES_IN_FLIGHT / in_flight)
            scored.append((distance * (1 if alone else 1.1), tile.config(device, programs, stages, saves_registers)))
    return [config for _, config in sorted(scored, key=lambda each: each[0])]
