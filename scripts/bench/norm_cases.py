"""The norm problems that are measured."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tuned_kernels import ops

EPS = 1e-6


@dataclass(frozen=True)
class Case:
    op: str  # rms, layer, l2, add or gated
    rows: int
    width: int
    dtype: str = "bfloat16"

    @property
    def moved_bytes(self) -> tuple[int, int]:
        """What the forward and the backward must read and write."""
        size = self.rows * self.width * getattr(torch, self.dtype).itemsize
        forward, backward = {"add": (4, 4), "gated": (3, 5)}.get(self.op, (2, 3))
        return forward * size, backward * size

    def random(self, count: int, *shape: int) -> list[Tensor]:
        options = {"dtype": getattr(torch, self.dtype), "device": "cuda", "requires_grad": True}
        return [torch.randn(shape, **options) for _ in range(count)]

    def inputs(self) -> list[Tensor]:
        return self.random(2 if self.op in ("add", "gated") else 1, self.rows, self.width)

    def parameters(self) -> list[Tensor]:
        return self.random({"layer": 2, "l2": 0}.get(self.op, 1), self.width)

    def upstream(self) -> list[Tensor]:
        return [each.detach() for each in self.random(2 if self.op == "add" else 1, self.rows, self.width)]

    def ours(self, *operands: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        name = {"add": "add_rms_norm", "gated": "gated_rms_norm"}.get(self.op, f"{self.op}_norm")
        return getattr(ops, name)(*operands, eps=EPS)


def _of_64_mib(op: str, widths: tuple[int, ...]) -> list[Case]:
    return [Case(op, -(-(2**25) // width), width) for width in widths]


_RMS_SHAPES = (
    (4096, 1024),
    (4096, 4096),
    (16384, 4096),
    (16384, 2880),
    (16384, 5120),
    (8192, 8192),
    (4096, 16384),
    (262144, 128),
)
_RMS_WIDTHS = (
    64,
    80,
    128,
    256,
    576,
    896,
    1024,
    1536,
    2048,
    2304,
    2560,
    3072,
    3584,
    4096,
    5376,
    6144,
    7168,
    8192,
    12288,
    16384,
)
_LAYER_WIDTHS = (
    64,
    128,
    384,
    768,
    1024,
    1152,
    1280,
    1600,
    2048,
    2560,
    4096,
    4544,
    5120,
    6144,
    8192,
    12288,
    14336,
    16384,
)

SUITES = {
    "peers": [
        *(Case("rms", *shape) for shape in _RMS_SHAPES),
        *(Case("layer", *shape) for shape in ((16384, 768), (16384, 4096), (4096, 12288))),
        *(Case("layer", 4096, width, "float32") for width in (8176, 8191, 8192)),
        Case("l2", 262144, 128),
        Case("add", 16384, 4096),
        Case("add", 32768, 1024),
        Case("gated", 16384, 4096),
        Case("gated", 262144, 128),
    ],
    "widths": [*_of_64_mib("rms", (*_RMS_WIDTHS, 32768, 131072)), *_of_64_mib("layer", _LAYER_WIDTHS)],
    "ragged": [Case("layer", 4096, width, "float32") for width in range(8170, 8193)],
    "tokens": [Case(op, 2**power, 4096) for op in ("rms", "layer") for power in range(12, 18)],
}
