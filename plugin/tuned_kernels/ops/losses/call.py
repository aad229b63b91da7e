"""The loss of stored logits: its bound call and its autograd node."""

import functools

from torch import Tensor

from tuned_kernels.dispatch import in_place
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.losses import reference
from tuned_kernels.ops.losses.formula import Formula, check


def patch_site(patch: str) -> CallSite:
    def bind(formula: Formula, logits: Tensor, target: Tensor) -> Bound | str:
        check(formula, logits, target)
        return in_place.allowing_edits(patch, functools.partial(reference.loss, formula), (logits, target))

    return CallSite("cross_entropy", bind, (1, 0))
