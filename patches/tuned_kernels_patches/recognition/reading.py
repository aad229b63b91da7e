"""What a function's code shows without being run: that it can reach nothing but PyTorch, and which names it uses."""

import builtins
import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from tuned_kernels.registry import Declined

ASKING_FOR_ATTRIBUTES = frozenset({"getattr", "hasattr", "AttributeError", "__dict__", "__getattr__"})
_PURE_BUILTINS = (abs, bool, float, getattr, hasattr, int, isinstance, len, list, max, min, tuple)
_REFUSED_NAMES = {
    "distributed": "communicates",
    "is_grad_enabled": "depends on the grad mode",
    "is_inference_mode_enabled": "depends on the grad mode",
    "manual_seed": "seeds the random numbers",
    "random": "draws random numbers",
}
_REFUSED_INSTRUCTIONS = {
    "STORE_ATTR": "changes its module",
    "DELETE_ATTR": "changes its module",
    "STORE_GLOBAL": "changes a global",
    "IMPORT_NAME": "imports a module",
}


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, int | float | str | torch.dtype) or _is_torch_function(value)


def names_used(function: Any, owner: type | None) -> set[str]:
    """Each name that the function, its helpers or the methods that it calls may read. Raises `Declined`."""
    names: set[str] = set()
    waiting, seen = [function], set()
    while waiting:
        function = waiting.pop()
        if not callable(function):
            raise Declined(f"it uses a {type(function).__name__}, which is not plain PyTorch")
        if not isinstance(function, FunctionType) or _home(function) == "torch":
            raise Declined("it is compiled, or wrapped by another library")
        if function in seen:
            continue
        seen.add(function)
        outside = [cell.cell_contents for cell in function.__closure__ or ()]
        for code in _codes(function.__code__):
            names.update(
                code.co_names, (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
            )
            for instruction in dis.get_instructions(code):
                if instruction.opname in _REFUSED_INSTRUCTIONS:
                    raise Declined(f"it {_REFUSED_INSTRUCTIONS[instruction.opname]}")
                if instruction.opname == "PUSH_EXC_INFO":  # a handler may catch it without naming it
                    names.add("AttributeError")
                if instruction.opname == "LOAD_GLOBAL":
                    outside.append(_look_up(function, instruction.argval))
        for name in sorted(names & _REFUSED_NAMES.keys()):
            raise Declined(f"it {_REFUSED_NAMES[name]}")
        if any(map(_is_distributed, outside)):
            raise Declined("it communicates")
        waiting += [value for value in outside if not _is_harmless(value)] + _methods(owner, names)
    return names


def _look_up(function: FunctionType, name: str) -> Any:
    value = function.__globals__.get(name, getattr(builtins, name, None))
    if any(value is each for each in _PURE_BUILTINS):
        return None
    if not (_is_harmless(value) or isinstance(value, FunctionType)):
        raise Declined(f"it uses {name}, which is not plain PyTorch")
    return value


def _is_distributed(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(home).startswith("torch.distributed")


def _is_harmless(value: Any) -> bool:
    """The probe sees every call of a torch function before it runs."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in ("torch", "math")
    if isinstance(value, type):
        return value is torch.Tensor or issubclass(value, Exception)
    return is_constant(value) or type(value).__module__ == "transformers.activations"  # its table of them


def _is_torch_function(value: Any) -> bool:
    if not inspect.isroutine(value) or (getattr(value, "__module__", None) or "").partition(".")[0] != "torch":
        return False
    return not isinstance(value, FunctionType) or _home(value) == "torch"


def _home(function: FunctionType) -> str:
    """The package whose code this is, whatever `functools.wraps` says."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _methods(owner: type | None, names: set[str]) -> list[Any]:
    found = []
    for name in sorted(names - set(dir(torch.nn.Module))) if owner else ():
        value = inspect.getattr_static(owner, name, None)
        if not is_constant(value):
            found.append(getattr(value, "__func__", None) or getattr(value, "fget", value))
    return found


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
