"""torch.nn's CrossEntropyLoss, and every subclass that calls its forward."""

import functools

from tuned_kernels.ops.losses.layers import cross_entropy_forward
from tuned_kernels.patching.registry import Registry
from tuned_kernels_patches.torch_nn import if_stock

_NAME = "torch.cross_entropy_loss"


def register(registry: Registry) -> None:
    make = functools.partial(if_stock, functools.partial(cross_entropy_forward, patch=_NAME))
    registry.offer(_NAME, "torch.nn.modules.loss:CrossEntropyLoss.forward", make)
