"""Calls of `F.rms_norm` and `F.layer_norm` in a model's own code, among whatever else that code does.

Their formulas are known, so nothing is probed. PyTorch's functions stay as they are, since tensor subclasses, tracers
and the compiler all know them by their identity. The caller's code is redirected instead, at those calls alone.
"""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.norms.call import fewest_elements
from tuned_kernels.ops.norms.keys import Kind
from tuned_kernels.ops.norms.layers import bind_functional
from tuned_kernels.patching import code
from tuned_kernels.runtime import torch_internals
from tuned_kernels.state import current
from tuned_kernels_patches.recognition import probing
from tuned_kernels_patches.recognition.reading import held_by

Function = Callable[..., Any]

_KINDS: dict[str, Kind] = {"rms_norm": "rms", "layer_norm": "layer"}


def are_in(function: FunctionType) -> bool:
    return _may_name_one(function) and bool(code.paths_to(function, _op_of))


def redirected(patch: str, function: FunctionType) -> CodeType:
    stand_ins = {
        path: _Site(op, patch).stand_in(code.reader(function, path))
        for path, op in code.paths_to(function, _op_of).items()
    }
    return code.redirected(function, stand_ins, patch)


def _op_of(value: Any) -> str | None:
    return next((op for op in _KINDS if value is getattr(F, op) or value is getattr(torch, op)), None)


def _may_name_one(function: FunctionType) -> bool:
    """Far quicker than reading the instructions, and false of nearly every function."""
    names = {name for each in code.codes(code.stock_code(function)) for name in each.co_names}
    values = {id(function.__globals__.get(name)) for name in names}
    return not names.isdisjoint(_KINDS) or any(id(getattr(home, op)) in values for home in (F, torch) for op in _KINDS)


def are_out_of_reach(function: FunctionType) -> bool:
    """Whether it has `F`, or the norm itself, in its closure."""
    names_one = not _KINDS.keys().isdisjoint(function.__code__.co_names)
    return any(_op_of(each) or (each is F and names_one) for each in map(held_by, function.__closure__ or ()))


def _rms_arguments(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> tuple[Any, ...]:
    return normalized_shape, eps, input, weight


def _layer_arguments(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Any, ...]:
    return normalized_shape, eps, input, weight, bias


class _Site:
    """The calls of one op by one function.

    A small call stays with PyTorch whatever its dtypes, and before the freeze as after it, so a checkpoint saves the
    same tensors on both sides. Before the freeze it also meets the keys that a large call would need.
    """

    def __init__(self, op: str, patch: str) -> None:
        self._op, self._patch = op, patch
        self._arguments: Function = _rms_arguments if op == "rms_norm" else _layer_arguments
        self._site = CallSite(op, self._bind, takes_dtensors=True)
        self._place: torch.device | None = None  # that has kernels, and that the next four were looked up for
        self.limit = 0
        self.calls: dict[tuple[str, str | None], int] = {}
        self.tuner: Any = None
        self.functional: Any = None

    def stand_in(self, read: Callable[[], Any]) -> Function:
        """`read` gives the function that the stock code would call now, which a script may have replaced."""
        op, operator, operators = self._op, torch_internals.operator(self._op), vars(torch)
        small, thread = (op, fallback.SMALL), probing.thread

        def norm(*args: Any, **kwargs: Any) -> Any:
            stock = read()
            if is_dynamo_compiling():
                leave_to_torch(op, fallback.COMPILED)
            elif not thread.is_probing:
                # The host bounds a step of small calls. So this frame takes the place of F's, and does what that does.
                if (
                    (stock is self.functional or stock is operator)
                    and self.limit
                    and args
                    and type(args[0]) is Tensor
                    and not (has_torch_function((*args, *kwargs.values()) if kwargs else args) or _is_tracing())
                    and args[0].numel() < self.limit
                    and self.tuner.frozen
                    and operators[op] is operator
                ):
                    self.calls[small] += 1
                    return operator(*args, **kwargs)
                if (result := self._call(stock, args, kwargs)) is not None:
                    return result
            return stock(*args, **kwargs)

        return norm

    def _call(self, stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            shape, eps, x, *parameters = self._arguments(*args, **kwargs)
        except TypeError:
            return leave_to_torch(self._op, "it is called with arguments that PyTorch's function does not have")
        is_small = False
        if type(x) is Tensor and not (has_torch_function((x,)) or _is_tracing()):
            if x.device != self._place:
                self._route(x.device)
            is_small = x.numel() < self.limit
        shape = tuple(shape) if type(shape) is list else shape
        functional, operator = getattr(F, self._op), getattr(torch, self._op)
        constants = (is_small, shape, eps, functional if stock is operator or stock is functional else None, operator)
        return self._site.call(constants, x, *parameters)

    def _bind(self, constants: Any, *operands: Any) -> Bound | str:
        is_small, *rest = constants
        bound = bind_functional(_KINDS[self._op], self._patch, rest, *operands)
        return functools.partial(_leave_small, self._op) if is_small and not isinstance(bound, str) else bound

    def _route(self, place: torch.device) -> None:
        state, functional = current(), getattr(F, self._op)
        self.calls, self.tuner = state.journal.calls, state.tuner
        self.functional = None if fallback.replacement_reason(functional) else functional
        self._place, self.limit = place, 0 if fallback.support_reason(place) else fewest_elements(place)
        state.on_change.add(self._forget_route)

    def _forget_route(self) -> None:
        self._place, self.limit = None, 0


def _leave_small(op: str, *_: Any) -> None:
    leave_to_torch(op, fallback.SMALL)
