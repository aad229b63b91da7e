"""The bags' keys and config."""

from typing import Literal

from tuned_kernels.tuning.families import Config, Key

Pooling = Literal["sum", "mean", "weighted"]
Update = Literal["gradient", "sgd", "rowwise_adagrad"]  # what becomes of a row's sum


class BagForwardKey(Key, frozen=True, tag="bag_forward"):
    """The tables that one launch pools. `table` and `ids` are dtypes."""

    widths: tuple[int, ...]  # each stands for all that have its `batches.width_class`
    table: str
    pooling: Pooling
    ids: str


class BagBackwardKey(Key, frozen=True, tag="bag_backward"):
    widths: tuple[int, ...]
    table: str
    pooling: Pooling
    update: Update


class BagConfig(Config, frozen=True, tag="bag"):
    warps: int
    tile: int  # elements that a program holds: one row of the widest table, or more; narrower tables get more rows
    unroll: int
    chunk: int = 0  # in backward, a run longer than this is split over programs
    join_chunk: int = 0  # likewise for the partial sums that this leaves
    burst: int = 0  # the unroll of a program that lies within one run
