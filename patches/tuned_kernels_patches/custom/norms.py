"""Which patch suits a class or a function: the recogniser for a whole norm, and else a swap of its direct calls."""

import contextlib
import dis
import functools
import inspect
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.patching import code
from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels_patches import pickling
from tuned_kernels_patches.custom import direct_calls, searching
from tuned_kernels_patches.other_kernels import decline_other_kernels, kernel_library
from tuned_kernels_patches.recognition import engine, probing
from tuned_kernels_patches.recognition.norms import NORMS
from tuned_kernels_patches.transformers.classes import builds_layers

_DIRECT = {"rms_norm", "layer_norm"}
_REDUCTIONS = {"mean", "sum", "var", "std", "var_mean", "norm", "vector_norm", *_DIRECT}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}


class Norms:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._offered: set[FunctionType] = set()  # a helper may serve many classes

    def offer(self, prefix: str, owner: type) -> None:
        if _may_be_a_norm(owner):
            self._registry.offer_method(f"{prefix}.{owner.__name__}", owner, "forward", functools.partial(_swap, owner))
        elif not kernel_library(owner.__module__):
            for function in searching.with_helpers(searching.methods(owner)):
                if function not in self._offered:
                    self._offer_function(prefix, owner, function)

    def _offer_function(self, prefix: str, owner: type, function: FunctionType) -> None:
        name = f"{prefix}.{function.__qualname__.rpartition('<locals>.')[2]}"
        if direct_calls.are_in(function) or direct_calls.are_out_of_reach(function):
            edit = _redirect
        elif _may_be_a_norm_function(function):
            edit = _hand_over
        elif {"rsqrt", "mean"} <= {*function.__code__.co_names} and not any(map(_may_be_a_norm, owner.__mro__)):
            edit = _decline
        else:
            return
        self._offered.add(function)
        self._registry.offer_method(name, code.holder(function), "__code__", functools.partial(edit, function))


def _may_be_a_norm(owner: type) -> bool:
    forward = pickling.stock(vars(owner).get("forward"))
    if type(forward) is not FunctionType or any(map(builds_layers, owner.__mro__[:-1])):
        return False
    if "forward" in forward.__code__.co_names:  # it calls that of its base class, which is searched too
        return False
    names = {*searching.names_used(_own_code(owner, forward))}
    if "norm" in owner.__name__.lower():
        return not (names.isdisjoint(_REDUCTIONS) and searching.calls_children(owner, forward))
    if kernel_library(owner.__module__) or searching.required_arguments(forward) > 3:
        return False
    has_root = "rsqrt" in names or ("sqrt" in names and searching.required_arguments(forward) == 2)
    is_like = has_root and not names.isdisjoint(_REDUCTIONS)
    is_like = is_like or not _DIRECT.isdisjoint(forward.__code__.co_names)
    return is_like and not searching.calls_children(owner, forward)


def _own_code(owner: type, forward: FunctionType) -> list[FunctionType]:
    """The forward, the methods that it names, and their helpers."""
    named = (inspect.getattr_static(owner, name, None) for name in forward.__code__.co_names)
    return searching.with_helpers([forward, *searching.functions_among(named)])


def _may_be_a_norm_function(function: FunctionType) -> bool:
    """The pattern takes a second tensor for a gate, so a function that is handed its weight could never match."""
    names = {*function.__code__.co_names}
    return (
        "norm" in function.__name__.lower()
        and searching.required_arguments(function) == 1
        and not (names.isdisjoint({"rsqrt", "sqrt"}) or names.isdisjoint(_REDUCTIONS))
        and function.__globals__.get(function.__name__) is function
        and not function.__closure__
    )


def _swap(owner: type, patch: str, held: Any) -> Any:
    stock = pickling.stock(held)
    decline_other_kernels(stock)
    if library := kernel_library(owner.__module__) or kernel_library(stock.__module__):
        raise Declined(f"it keeps the kernel that {library} gave it")
    if not direct_calls.are_in(stock):
        swapped = pickling.by_value_as_stock(NORMS.op, stock, engine.for_forward(NORMS, owner, patch, stock))
    else:  # the recogniser falls back on this copy, so a call that it leaves alone still has its norm swapped
        swapped = code.copy_with(stock, direct_calls.redirected(patch, stock))
        if _has_work_to_fuse(stock) and not searching.calls_children(owner, stock):
            with contextlib.suppress(Declined):
                swapped = pickling.by_value_as_stock(NORMS.op, stock, engine.for_forward(NORMS, owner, patch, swapped))
    vars(swapped)["__wrapped__"] = held  # by which the registry knows it for a wrapper
    return swapped


def _has_work_to_fuse(forward: FunctionType) -> bool:
    """Casts and arithmetic around a direct call are launches that one kernel may save."""
    has_arithmetic = any(step.opname == "BINARY_OP" for step in dis.get_instructions(forward))
    return has_arithmetic or not _CASTS.isdisjoint(forward.__code__.co_names)


def _redirect(function: FunctionType, patch: str, _: None) -> code.Edit:
    if not direct_calls.are_in(function):
        raise Declined("it has PyTorch's norm from an enclosing function, and only a global can be redirected")
    return code.Edit(function, direct_calls.redirected(patch, function))


def _hand_over(function: FunctionType, patch: str, _: None) -> code.Edit:
    """A new function in its place would not do: a layer may hold the old one, which then cannot be pickled."""
    stock, thread = code.stock_copy(function), probing.thread
    recogniser = engine.Recogniser(NORMS, patch, stock, None).accepted()

    def norm(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            leave_to_torch(NORMS.op, fallback.COMPILED)
        elif not thread.is_probing and (result := recogniser.call(engine.NO_LAYER, args, kwargs)) is not None:
            return result
        return stock(*args, **kwargs)

    return code.Handover(function, norm, patch)


def _decline(function: FunctionType, patch: str, _: None) -> code.Edit:
    raise Declined("it seems to write a norm out among other work; a layer of its own, or F.rms_norm, would be swapped")
