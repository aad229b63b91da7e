"""Which formula each kind of call to a forward or a function computes: probed once, then looked up."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from tuned_kernels import torch_internals
from tuned_kernels.ops import support
from tuned_kernels.ops.forwards import Forward
from tuned_kernels.ops.norm_call import serve
from tuned_kernels.ops.norm_plan import UNSIGNABLE
from tuned_kernels.ops.shortcut import Recipe, autocast_dtype
from tuned_kernels.registry import Declined
from tuned_kernels.torch_internals import any_autocast
from tuned_kernels_patches.recognition import probing, reading
from tuned_kernels_patches.recognition.probing import GATE, Formula, X

UNKNOWN_OP = "norm"
_MOST_PROBES = 256  # for one class, against an argument or attribute that changes at every call
_ABSENT = object()
_ALL_ABSENT = itertools.repeat(_ABSENT)


class Recogniser:
    """One verdict for each kind of call: the attributes that the code reads, the arguments, dtypes and autocast."""

    def __init__(self, original: Forward, owner: type | None) -> None:
        self._original, self._owner = original, owner
        self._name = (owner or original).__name__
        self._verdicts: dict[Hashable, Formula | str] = {}
        self._held: list[str] = []  # the names, among those that the code reads, that have been a tensor's
        self._flags: list[str] = []  # the others
        self.refusal = ""
        try:
            self._flags = sorted(reading.names_used(original, owner))
        except Declined as declined:
            self.refusal = str(declined)

    def serve(self, layer: Any, values: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The result; or None, counted with its reason, if the stock code must run. `values` end with the keywords'."""
        try:
            formula = self._verdicts[self._signature(layer, values, kwargs)]
        except (KeyError, *UNSIGNABLE):
            formula = self._decide(layer, values, kwargs)
        if isinstance(formula, str):
            support.leave_to_torch(UNKNOWN_OP, f"{self._name}: {formula}")
            return None

        x, form = values[0], formula.form
        gate = None if form.fusion == "none" else next(each for each in values[1:] if isinstance(each, Tensor))
        weight, bias = formula.weight and getattr(layer, formula.weight), formula.bias and getattr(layer, formula.bias)
        if not formula.keeps_order or type(x) is not Tensor or x.is_contiguous() or 0 in x.stride():
            y: Tensor | None = serve(form, x, gate, weight, bias, formula.eps, formula.out_dtype)  # type: ignore[arg-type]
            return y
        if x.stride(-1) != 1 and x.stride(-1) > min(x.stride()):
            support.leave_to_torch(form.op, "the input's last dimension is not innermost, and the output must be alike")
            return None
        order = [*sorted(range(x.ndim - 1), key=x.stride, reverse=True), x.ndim - 1]
        x, gate = x.permute(order), None if gate is None else gate.permute(order)
        y = serve(form, x, gate, weight, bias, formula.eps, formula.out_dtype)  # type: ignore[arg-type]
        return None if y is None else y.permute([order.index(axis) for axis in range(x.ndim)])

    def explain(self, layer: Any, x: Tensor) -> Recipe | None:
        """Of a call that has been served, if its only tensors are the input and a weight.

        Most names that the code uses are those of tensors' methods. Unless it can do without an attribute, it has not
        read one that this layer lacks.
        """
        if len(self._held) != 1 or not reading.ASKING_FOR_ATTRIBUTES.isdisjoint(self._flags):
            return None
        formula = self._verdicts.get(self._signature(layer, (x,), {}))
        if not isinstance(formula, Formula) or formula.weight is None:
            return None
        flags = [
            name
            for name in self._flags
            if name in vars(layer) or (hasattr(self._owner, name) and not hasattr(torch.nn.Module, name))
        ]
        return Recipe(formula.form, formula.weight, None, formula.eps, formula.out_dtype, flags)

    def _signature(self, layer: Any, values: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        x = values[0]
        if not isinstance(x, Tensor):
            raise TypeError  # before a tracer's proxy records what is read of it
        flags = tuple(map(layer.__dict__.get, self._flags, _ALL_ABSENT))
        registered = (*layer._parameters, *layer._buffers, *layer._modules)
        autocast = any_autocast() and autocast_dtype(x)
        parts: list[Any] = [x.dtype, x.ndim, x.shape[-1], x.device, autocast, flags, registered, *kwargs]
        for each in values[1:]:
            parts.append((each.dtype, each.shape == x.shape) if isinstance(each, Tensor) else each)
        for name in self._held:
            held = getattr(layer, name, _ABSENT)
            parts.append((held.dtype, held.shape) if isinstance(held, Tensor) else held)
        return tuple(parts)

    def _decide(self, layer: Any, values: tuple[Any, ...], kwargs: dict[str, Any]) -> Formula | str:
        """A reason that may not hold for the next call of this kind is not kept."""
        if self.refusal:
            return self.refusal
        if not values or not isinstance(values[0], Tensor) or values[0].is_nested or not values[0].ndim:
            return "its first argument is not a dense tensor"
        if reason := support.unsupported(values[0].device, values[0].dtype) or torch_internals.interception():
            return reason
        others = [each for each in values[1:] if not reading.is_constant(each)]
        if len(others) > 1 or not all(isinstance(each, Tensor) and each.is_floating_point() for each in others):
            return "it is called with arguments that none of our formulas has"
        attributes = _attributes(layer, (*self._flags, *self._held))
        tensors = {name: each for name, each in attributes.items() if isinstance(each, Tensor)}
        constants = {name: each for name, each in attributes.items() if name not in tensors}
        for name, value in constants.items():
            if not reading.is_constant(value):
                return f"it reads {name}, which is a {type(value).__name__}"
        if len(self._verdicts) >= _MOST_PROBES:
            return "its arguments or attributes keep changing"
        # A parameter that is None here may be a tensor in another instance.
        registered = attributes.keys() - vars(layer)
        if newly_held := {*tensors, *registered}.intersection(self._flags):
            self._held = sorted({*self._held, *newly_held})
            self._flags = [name for name in self._flags if name not in newly_held]
            self._verdicts.clear()
        verdict: Formula | str
        try:
            operands = {X: values[0], **dict(zip([GATE], others, strict=False)), **tensors}
            verdict = probing.recognise(functools.partial(self._call_stock, constants, values, list(kwargs)), operands)
        except Declined as declined:
            verdict = str(declined)
        return self._verdicts.setdefault(self._signature(layer, values, kwargs), verdict)

    def _call_stock(
        self, constants: dict[str, Any], values: tuple[Any, ...], keywords: list[str], operands: probing.Operands
    ) -> Any:
        """The same call, with the probe's tensors, on a twin of the layer that has nothing else of the job's."""
        given = [operands[X], *(operands[GATE] if isinstance(each, Tensor) else each for each in values[1:])]
        positional = len(given) - len(keywords)
        args, kwargs = given[:positional], dict(zip(keywords, given[positional:], strict=True))
        if self._owner is None:
            return self._original(*args, **kwargs)
        twin: Any = object.__new__(self._owner)
        vars(twin).update({"_parameters": {}, "_buffers": {}, "_modules": {}} | constants | operands)
        return self._original(twin, *args, **kwargs)


def _attributes(layer: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Those that the instance itself holds. The class's methods have been read as code."""
    own = (name for name in names if name in vars(layer) or not hasattr(type(layer), name))
    return {name: value for name in own if (value := getattr(layer, name, _ABSENT)) is not _ABSENT}
