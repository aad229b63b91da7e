"""The norms' keys and config."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from tuned_kernels.tuning.families import Config, Key

Kind = Literal["rms", "layer", "l2"]
Fusion = Literal["none", "add", "gate_before", "gate_after"]
Activation = Literal["silu", "sigmoid"]


@dataclass(frozen=True)  # torch.compile can trace one of these, and not a Struct
class Norm:
    """The problem that a norm's kernels solve. `x`, `y`, `weight`, `bias`, `other` and `total` are dtypes."""

    kind: Kind
    width: int  # of one group
    x: str
    y: str
    weight: str | None = None
    bias: str | None = None
    zero_centered: bool = False
    groups: int = 1
    fusion: Fusion = "none"
    activation: Activation = "silu"
    other: str | None = None  # the residual or the gate
    total: str | None = None  # x + residual

    @property
    def row_dtypes(self) -> list[str]:
        return [dtype for dtype in (self.x, self.y, self.other, self.total) if dtype]


class NormForwardKey(Key, frozen=True, tag="norm_forward"):
    norm: Norm


class NormBackwardKey(Key, frozen=True, tag="norm_backward"):
    norm: Norm
    weight_grad: bool
    bias_grad: bool


class NormConfig(Config, frozen=True, tag="norm"):
    warps: int
    tile_rows: int
    chunk: int  # a power of two
    chunks: int  # that one program holds of a row; if they do not cover it, several programs share the row
    programs_per_sm: int  # that must fit together, or 0 for as many as do; backward launches no more than these
    stages: int
    saves_registers: bool = msgspec.field(default=False, name="lean")  # at the cost of more instructions
