"""The gated activations' keys and config."""

from dataclasses import dataclass
from typing import Literal

from tuned_kernels.tuning.families import Config, Key

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
# Whether gate and up are two tensors, or the halves of one in this order.
Packing = Literal["separate", "gate_first", "up_first"]


@dataclass(frozen=True)
class Gating:
    """The problem that the kernels solve. `gate`, `up`, `y`, `bias` and `weights` are dtypes."""

    activation: Activation
    width: int  # of the result
    gate: str
    up: str
    y: str
    packing: Packing = "separate"
    bias: str | None = None  # added to a packed input
    weights: str | None = None  # one factor for each row, as a router gives them

    @property
    def packed(self) -> bool:
        return self.packing != "separate"

    @property
    def input_width(self) -> int:
        return 2 * self.width if self.packed else self.width


class GatingForwardKey(Key, frozen=True, tag="gated_activation_forward"):
    gating: Gating


class GatingBackwardKey(Key, frozen=True, tag="gated_activation_backward"):
    gating: Gating


class GatingConfig(Config, frozen=True, tag="gated_activation"):
    warps: int
    tile: int  # the vectors that one program takes at a time
