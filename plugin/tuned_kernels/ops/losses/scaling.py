"""Scale and round a gradient that the fused head has summed in fp32. PyTorch does that in short accesses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, aligned, pointer
from tuned_kernels.tuning.families import Config, Key, Tunable
from tuned_kernels.tuning.trials import CHECKED_ELEMENTS, INPUT_BYTES, Random, Trial


class ScalingKey(Key, frozen=True, tag="gradient_scaling"):
    dtype: str  # of the result


class ScalingConfig(Config, frozen=True, tag="scaling"):
    warps: int
    tile: int


@triton.jit  # type: ignore[untyped-decorator]
def scale_gradient(sums: tl.tensor, factor: tl.tensor, out: tl.tensor, count: tl.int64, spec: tl.constexpr) -> None:
    """`spec` is the elements of a tile. Only the last tile has a mask, which would keep its accesses short."""
    first = tl.program_id(0).to(tl.int64) * spec
    places = first + tl.arange(0, spec)
    if first + spec <= count:
        tl.store(out + places, tl.load(sums + places) * tl.load(factor))
    else:
        tl.store(out + places, tl.load(sums + places, places < count) * tl.load(factor), places < count)


class Scaling:
    @staticmethod
    def variants(key: ScalingKey, config: ScalingConfig, device: Device) -> dict[str, Variant]:
        pointers = (("float32", VECTOR_BYTES), pointer("float32", 1), (key.dtype, VECTOR_BYTES))
        return {"main": Variant(scale_gradient, pointers, config.tile, config.warps)}

    def __init__(self, key: ScalingKey, config: ScalingConfig, device: Device, launches: dict[str, Launch]) -> None:
        self._launch, self._tile, self._dtype = launches["main"], config.tile, getattr(torch, key.dtype)

    def run(self, sums: Tensor, factor: Tensor) -> Tensor:
        """Both are in fp32. `sums` is not empty, and `factor` is a scalar."""
        out = sums.new_empty(sums.shape, dtype=self._dtype)
        self._launch(-(-sums.numel() // self._tile), 1, (aligned(sums), factor, out), sums.numel())
        return out


def scaled(sums: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same in PyTorch, with no fp32 copy."""
    return torch.mul(sums, factor, out=torch.empty_like(sums, dtype=dtype))


def _trial(key: ScalingKey, device: Device, tokens: int | None) -> Trial:
    random = Random(device)
    sums = random.normal("float32", 37 * tokens if tokens else 5000 if device.interpreted else INPUT_BYTES // 4)
    factor = random.normal("float32")
    return Trial([(sums, factor)], lambda: (sums[:CHECKED_ELEMENTS], factor))


TUNABLE = Tunable(
    ScalingKey,
    ScalingConfig,
    {"the fused head's scaling": ScalingKey("bfloat16")},
    lambda key, device: [ScalingConfig(256 // device.warp_size, 2**16 if device.interpreted else 4096)],
    Scaling.variants,
    Scaling,
    lambda key, sums, factor: scaled(sums, factor, getattr(torch, key.dtype)),
    _trial,
)
