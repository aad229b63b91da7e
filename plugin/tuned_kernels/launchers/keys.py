"""Keys and configs. A key describes its problem whole, and has no token count in it; a config says how to run it."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

Kind = Literal["rms", "layer", "l2"]
Fusion = Literal["none", "add", "gate_before", "gate_after"]
Activation = Literal["silu", "sigmoid"]
Pooling = Literal["sum", "mean", "weighted"]
Update = Literal["gradient", "sgd", "rowwise_adagrad"]  # what becomes of a row's sum

WIDEST_NORM = 2**18


@dataclass(frozen=True)  # torch.compile can trace one of these, and not a Struct
class Norm:
    """A norm's formula and operands. `x`, `y`, `weight`, `bias`, `other` and `total` are dtypes."""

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


class NormForwardKey(Struct, frozen=True, tag_field="kernel", tag="norm_forward"):
    norm: Norm


class NormBackwardKey(Struct, frozen=True, tag_field="kernel", tag="norm_backward"):
    norm: Norm
    weight_grad: bool
    bias_grad: bool


class EmbeddingKey(Struct, frozen=True, tag_field="kernel", tag="embedding_backward"):
    """`ids`, `grad` and `table` are dtypes."""

    width: int
    ids: str
    grad: str
    table: str
    table_vector: int  # elements that one aligned store puts into any row of the table
    accumulate: bool  # else the table is known to hold zeros


class BagForwardKey(Struct, frozen=True, tag_field="kernel", tag="bag_forward"):
    """The tables that one launch pools. `table` and `ids` are dtypes."""

    widths: tuple[int, ...]  # each stands for all that have its `layout.width_class`
    table: str
    pooling: Pooling
    ids: str


class BagBackwardKey(Struct, frozen=True, tag_field="kernel", tag="bag_backward"):
    widths: tuple[int, ...]
    table: str
    pooling: Pooling
    update: Update


class NormConfig(Struct, frozen=True, tag_field="family", tag="norm"):
    warps: int
    tile_rows: int
    chunk: int  # a power of two
    chunks: int  # that one program holds of a row; if they do not cover it, several programs share the row
    programs_per_sm: int  # that must fit together, or 0 for as many as do; backward launches no more than these
    stages: int
    lean: bool = False  # spend instructions to save registers


class EmbeddingConfig(Struct, frozen=True, tag_field="family", tag="embedding"):
    warps: int
    tile_chunks: int
    tile_columns: int
    chunk: int  # a run longer than this is split over programs
    unroll: int
    sort_block: int  # a batch up to this size needs no merge
    fan_in: int


class BagConfig(Struct, frozen=True, tag_field="family", tag="bag"):
    warps: int
    tile: int  # elements that a program holds: one row of the widest table, or more; narrower tables get more rows
    unroll: int
    chunk: int = 0  # in backward, a run longer than this is split over programs
    join_chunk: int = 0  # likewise for the partial sums that this leaves
    burst: int = 0  # the unroll of a program that lies within one run


Key = NormForwardKey | NormBackwardKey | EmbeddingKey | BagForwardKey | BagBackwardKey
Config = NormConfig | EmbeddingConfig | BagConfig
