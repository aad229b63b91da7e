"""Adam's key and config, and what its step is given."""

from typing import NamedTuple

from torch import Tensor

from tuned_kernels.tuning.families import Config, Key

OP = "adam"


class AdamKey(Key, frozen=True, tag="adam"):
    dtype: str  # of the parameters, their gradients and both averages


class AdamConfig(Config, frozen=True, tag="adam"):
    warps: int
    tile: int  # the elements that one program updates


class Tensors(NamedTuple):
    """Each list has one tensor for each parameter. A count of steps is an fp32 scalar on the same device."""

    params: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: list[Tensor]


class Options(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float  # AdamW's, which shrinks the parameter
