"""Rotary's keys and config."""

from dataclasses import dataclass
from typing import Literal

from tuned_kernels.tuning.families import Config, Key

# Which two of n columns are pair j: j and j + n/2, or 2j and 2j + 1.
Pairing = Literal["halves", "interleaved"]
# Where a table has the angles of pair j. With a pairing, each of the two results has an angle of its own. Otherwise
# both take column j, of a table that is half as wide as the turned columns, or of one whose second half is never read.
Angles = Literal["halves", "interleaved", "half_width", "first_half"]


@dataclass(frozen=True)
class Rotation:
    """The problem that the kernel solves. Head counts are not part of it, nor whether there is a second input."""

    width: int  # of a head
    turned: int  # how many of its columns
    q: str  # this and the next four are dtypes
    k: str
    q_out: str
    k_out: str
    table: str
    source: Pairing = "halves"
    target: Pairing = "halves"
    angles: Angles = "halves"
    reverse: bool = False
    at_end: bool = False

    @property
    def table_width(self) -> int:
        return self.turned // 2 if self.angles == "half_width" else self.turned


class RotaryForwardKey(Key, frozen=True, tag="rotary_forward"):
    rotation: Rotation


class RotaryBackwardKey(Key, frozen=True, tag="rotary_backward"):
    rotation: Rotation


class RotaryConfig(Config, frozen=True, tag="rotary"):
    warps: int
    tile: int  # the units that one program owns; a unit is a vector of pairs
