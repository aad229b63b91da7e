"""Decide once for each list of parameters which kernels take its step.

A model has hundreds of tensors, and a check of each in Python would cost the host more than PyTorch's whole call. So a
plan is made once, and a guard in C++ says at each step whether it still holds.
"""

import itertools
from collections import defaultdict

import torch
from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.guard import Guard
from tuned_kernels.ops.adam.keys import OP, AdamKey, Options, Tensors
from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.runtime.layout import dtype_name
from tuned_kernels.state import current
from tuned_kernels.tuning.tuner import Slot

# Inside a step, our call costs a slow host about 3 µs more than PyTorch's for each parameter. It saves an H100 about
# as much for each million elements.
_FEWEST_ELEMENTS, _FEWEST_IN_A_PARAMETER = 2**27, 2**20
# Plans are made for this many parameters in all. Where experts go unused, each step may bring another list of them.
_MOST_PLANNED = 2**15
KEEPS_CHANGING = "the parameters that have a gradient keep changing"

# For the parameters of each dtype on each device: their slot, and their indices unless they are all.
_Plan = list[tuple[Slot, list[int] | None]]


class Planner:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._plans: dict[int, tuple[Guard, _Plan | str]] = {}  # by a hash of the parameters' ids
        self._planned = 0
        self._small: set[tuple[int, int]] = set()  # the first parameter's elements, and the number of parameters

    def was_small(self, params: list[Tensor]) -> bool:
        """Whether a list like this one was too small. A guess will do, since PyTorch's step is as right as ours."""
        return (params[0].numel(), len(params)) in self._small

    def step(self, tensors: Tensors, options: Options) -> str | None:
        """Take the step, or return the reason why the caller must. No mode is on, and there is a parameter."""
        if reason := fallback.tensor_reason(first := tensors.params[0]) or fallback.support_reason(first.device):
            return reason
        fewest = max(_FEWEST_ELEMENTS, _FEWEST_IN_A_PARAMETER * len(tensors.params))
        limit = current().limit("adam elements", fewest, device.describe(first.device))
        current().on_change.add(self.forget)
        if sum(map(Tensor.numel, tensors.params)) < limit:
            self._small.add((first.numel(), len(tensors.params)))
            return fallback.SMALL
        name, flat = hash(tuple(map(id, tensors.params))), list(itertools.chain(*tensors))
        guard, plan = self._plans.get(name, (None, ""))
        if guard is None or not guard(*flat):
            if len(set(map(id, flat))) < len(flat):  # no guard would pass, so a plan would be made at every step
                return "one tensor is in the lists twice"
            if self._planned >= _MOST_PLANNED:
                return KEEPS_CHANGING
            if reason := fallback.tensor_reason(*flat):
                return reason
            self._planned += len(tensors.params)
            self._plans[name] = guard, plan = torch_internals.exact_guard(flat), _plan(tensors)
        if isinstance(plan, str):
            return plan
        for slot, indices in plan:
            own = tensors if indices is None else Tensors(*([each[index] for index in indices] for each in tensors))
            slot.runner(OP)(own, options)
        return None


def _plan(tensors: Tensors) -> _Plan | str:
    if len(set(map(len, tensors))) > 1:
        return "the lists of tensors differ in length"
    places = defaultdict(list)
    for index, (param, *others, step) in enumerate(zip(*tensors, strict=True)):
        if reason := fallback.support_reason(param.device, param.dtype) or _mismatch(param, others, step):
            return reason
        places[param.device, param.dtype].append(index)
    if _overlap(tensors.params):  # PyTorch's many launches update them in turn, and our one launch might not
        return "two parameters share memory"
    return [
        (current().tuner.slot(AdamKey(dtype_name(dtype)), device.describe(place)), indices if len(places) > 1 else None)
        for (place, dtype), indices in places.items()
    ]


def _overlap(params: list[Tensor]) -> bool:
    """They are dense, and all devices share one address space."""
    spans = sorted((each.data_ptr(), each.nbytes) for each in params if each.numel())
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))


def _mismatch(param: Tensor, others: list[Tensor], step: Tensor) -> str | None:
    if any((each.dtype, each.device, each.shape) != (param.dtype, param.device, param.shape) for each in others):
        return "a gradient or an average differs from its parameter in dtype, device or shape"
    if (step.dtype, step.device, step.numel()) != (torch.float32, param.device, 1):
        return "a count of steps is not one fp32 number on its parameter's device"
    if all(map(Tensor.is_contiguous, (param, *others))):
        return None
    dense = torch.empty_like(param, device="meta").stride()  # which are its own strides if it has no gaps
    is_alike = all(each.stride() == dense for each in (param, *others))
    return None if is_alike else "a parameter has gaps, or its gradient and averages do not lie in memory as it does"
