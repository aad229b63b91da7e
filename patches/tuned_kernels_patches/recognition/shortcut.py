"""The usual call of a recognised norm, with an input and a weight, in one short look-up.

The host bounds a step of small calls, and inside a step, where its caches are cold, each attribute that is read shows.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from tuned_kernels.ops.forwards import Forward
from tuned_kernels.ops.norm_call import fused_plan, run_fused, serve
from tuned_kernels.ops.norm_plan import UNSIGNABLE, Plan
from tuned_kernels.torch_internals import any_autocast
from tuned_kernels.tuning.tuner import current
from tuned_kernels_patches.recognition import reading
from tuned_kernels_patches.recognition.probing import Formula
from tuned_kernels_patches.recognition.recogniser import ALL_ABSENT, Recogniser, autocast_dtype


class Shortcut:
    """Its key stands for the verdict's, and for what decides which kernels the freeze must have ready.

    Of the names that the code uses, the key holds those that a layer has had. Most belong to tensors, and code that
    cannot do without an attribute has not read one that was absent when it ran.
    """

    def __init__(self, original: Forward, owner: type) -> None:
        self.recogniser = Recogniser(original, owner)
        names = self.recogniser.flags
        self._possible = reading.ASKING_FOR_ATTRIBUTES.isdisjoint(names)
        self._flags = [name for name in names if hasattr(owner, name) and not hasattr(torch.nn.Module, name)]
        self._weight = ""  # its name, once a call has been served

    def serve(self, layer: Any, x: Any) -> Tensor | None:
        """The result; or None, counted with its reason, if the stock code must run."""
        key: Any = None
        known: tuple[Formula, Plan | None] | None = None
        if self._weight and type(x) is Tensor:
            try:
                weight, shape = getattr(layer, self._weight), x.shape
                key = (
                    self, x.is_contiguous(), len(shape), shape[-1], x.dtype, x.device, x.requires_grad,
                    type(weight), weight.shape, weight.dtype, weight.requires_grad,
                    is_grad_enabled(), any_autocast() and autocast_dtype(x),
                    *map(layer.__dict__.get, self._flags, ALL_ABSENT),
                )  # fmt: skip
                known = current().plans.get(key)
            except UNSIGNABLE:
                key = None
        y: Tensor | None
        if known is None:
            y = self.recogniser.serve(layer, (x,), {})
            if y is not None and self._possible and len(self.recogniser.held) == 1:
                self._remember(key, layer, x)
            return y
        formula, plan = known
        if plan is not None and 0 < x.numel() < plan.fewest_elements:
            return run_fused(plan, x, weight, None)
        y = serve(formula.form, x, None, weight, None, formula.eps, formula.out_dtype)
        return y

    def _remember(self, key: Hashable, layer: Any, x: Tensor) -> None:
        formula = type(x) is Tensor and x.is_contiguous() and self.recogniser.known_formula(layer, x)
        if formula and formula.weight and not formula.bias:
            new_flags = [name for name in self.recogniser.flags if name in vars(layer) and name not in self._flags]
            self._flags += new_flags  # longer keys match none of the earlier ones
            self._weight = formula.weight
            if key and not new_flags:
                weight = getattr(layer, formula.weight)
                current().plans[key] = formula, fused_plan(formula.form, x, weight, formula.eps, formula.out_dtype)
