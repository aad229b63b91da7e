"""A first look at a stranger's class, which runs none of its code."""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from tuned_kernels.patching.code import codes, stock_code
from tuned_kernels_patches.other_kernels import kernel_library
from tuned_kernels_patches.recognition.reading import held_by

_WITH_OWN_PATCHES = {"torch", "transformers", "megatron", "mindspeed", "tuned_kernels", "tuned_kernels_patches"}
_NO_MODEL_CODE = {*_WITH_OWN_PATCHES, *sys.stdlib_module_names, "numpy"} - {"__main__"}


def has_own_patches(module: object) -> bool:
    return _package(module) in _WITH_OWN_PATCHES or module == "builtins"


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_model_code(names: dict[str, Any]) -> bool:
    """Takes the globals of a module."""
    return _package(names.get("__name__")) not in _NO_MODEL_CODE and not kernel_library(names.get("__name__"))


def methods(owner: type) -> list[FunctionType]:
    """Those of the class itself that a forward may call."""
    return functions_among(value for name, value in list(vars(owner).items()) if name != "__init__")


def functions_among(values: Iterable[Any]) -> list[FunctionType]:
    """The plain functions among a class's attributes, with those of its static and class methods."""
    plain = [each.__func__ if type(each) in (staticmethod, classmethod) else each for each in values]
    return [each for each in plain if type(each) is FunctionType]


def with_helpers(functions: Iterable[FunctionType]) -> list[FunctionType]:
    """These functions and all that they can reach by name, but for those of frameworks and of kernel libraries."""
    found: dict[FunctionType, None] = {}
    waiting = list(functions)
    while waiting:
        if (function := waiting.pop()) not in found:
            found[function] = None
            waiting += [each for each in _named_by(function) if type(each) is FunctionType]
    return [each for each in found if _is_model_code(each.__globals__)]


def _named_by(function: FunctionType) -> Iterator[Any]:
    yield vars(function).get("__wrapped__")  # a decorator may be a framework's
    if _is_model_code(function.__globals__):
        names = names_used([function])
        for value in (*map(function.__globals__.get, names), *map(held_by, function.__closure__ or ())):
            yield value
            if type(value) is ModuleType and _is_model_code(vars(value)):
                yield from map(vars(value).get, names)


def names_used(functions: Iterable[FunctionType]) -> list[str]:
    """The globals and attributes that they name, in order."""
    return [name for function in functions for code in codes(stock_code(function)) for name in code.co_names]


def required_arguments(function: FunctionType) -> int:
    return function.__code__.co_argcount - len(function.__defaults__ or ())


def calls_children(owner: type, forward: FunctionType) -> bool:
    """Whether it calls an attribute of its layer that is no method."""
    layer = forward.__code__.co_varnames[:1]
    return any(
        before.opname.startswith("LOAD_FAST")
        and (before.argval,) == layer
        and (step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL|self" in step.argrepr))
        and inspect.getattr_static(owner, step.argval, None) is None
        for before, step in itertools.pairwise(dis.get_instructions(forward))
    )
