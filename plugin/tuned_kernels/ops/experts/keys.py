"""The keys and the config of the experts' kernels."""

from dataclasses import dataclass

from tuned_kernels.tuning.families import Config, Key

OP = "experts"


@dataclass(frozen=True)
class Mixture:
    """The problem that the kernels solve. `tokens`, `rows` and `weights` are dtypes."""

    width: int
    top_k: int
    tokens: str
    rows: str
    weights: str | None = None  # one factor for each slot, as a router gives them


class SortKey(Key, frozen=True, tag="experts_sort"):
    """Find the places, and spread the tokens to them."""

    mixture: Mixture
    ids: str


class SpreadKey(Key, frozen=True, tag="experts_spread"):
    mixture: Mixture
    dots: bool  # whether it also gives the gradient of the weights


class CombineKey(Key, frozen=True, tag="experts_combine"):
    mixture: Mixture


class MixtureConfig(Config, frozen=True, tag="experts"):
    warps: int
    slots: int  # of its token, that a program takes at a time
    chunk: int  # columns that it takes at a time
