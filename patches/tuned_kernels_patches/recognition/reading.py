"""What a function's code shows without being run: that it can reach nothing but PyTorch, and which names it uses."""

import builtins
import dis
import inspect
from collections.abc import Hashable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from tuned_kernels.patching.code import codes, stock_code
from tuned_kernels.patching.registry import Declined

ASKING_FOR_ATTRIBUTES = frozenset({"getattr", "hasattr", "AttributeError", "__dict__", "__getattr__"})
_MISSING = object()
_WRAPPED = "it is compiled, or wrapped by another library"
_CALLED_BY_ACTIVATIONS = (*((torch.nn.functional, name) for name in ("silu", "gelu", "relu")), (torch, "sigmoid"))
_PURE_BUILTINS = (abs, bool, float, getattr, hasattr, int, isinstance, len, list, max, min, tuple)
_REASONS_BY_NAME = {
    "distributed": "communicates",
    "is_grad_enabled": "depends on the grad mode",
    "is_inference_mode_enabled": "depends on the grad mode",
    "manual_seed": "seeds the random numbers",
    "random": "draws random numbers",
    "__setattr__": "changes its module",
    "__delattr__": "changes its module",
}
# A mode sees none of these functions of torch's, so the probe could not stop them, and a swap would drop their effects.
_MODULES_WITH_EFFECTS = ("torch.cuda", "torch.accelerator", "torch.serialization", "torch.random", "torch.profiler")
_QUESTIONS, _COMMANDS = ("is_", "get_", "current_"), ("set_", "use_", "clear_")
_WRITES_TO_A_DICT = {"STORE_SUBSCR", "DELETE_SUBSCR", "update", "setdefault", "pop"}
_REASONS_BY_INSTRUCTION = {
    "STORE_ATTR": "changes its module",
    "DELETE_ATTR": "changes its module",
    "STORE_GLOBAL": "changes a global",
    "IMPORT_NAME": "imports a module",
}


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, int | float | str | torch.dtype) or _is_torch_function(value)


class Code:
    """What `read` has found."""

    def __init__(self) -> None:
        self.attributes: set[str] = set()  # the names that the code may read of its layer
        self.fallback_reason = ""  # why it cannot be probed
        self.holders = SimpleNamespace()  # the globals, modules and cells in which it looks names up
        self.paths = ["__class__"]  # from `holders` to each such name, for `attrgetter`, which needs at least one

    def get(self, holder: Any, name: str) -> Any:
        """A value that the code uses, and that a script may replace. None if there is none."""
        value = getattr(holder, name, None)
        alias = f"holder_{id(vars(holder) if isinstance(holder, _Globals) else holder)}"
        is_code = isinstance(value, ModuleType | type) or inspect.isroutine(value)
        # The guard keeps what it compares alive, so of any other object it takes only the class.
        self._add(alias, holder, name if is_code or is_constant(value) else f"{name}.__class__")
        if _is_table_of_activations(value):
            self._add(f"{alias}_{name}", _Table(holder, name), "entries")
            for module, function in _CALLED_BY_ACTIVATIONS:
                self.get(module, function)
        return value

    def _add(self, alias: str, holder: Any, path: str) -> None:
        value = getattr(holder, path.partition(".")[0], _MISSING)
        is_fixed = holder is torch and isinstance(value, torch.dtype)
        if value is not _MISSING and not is_fixed and f"{alias}.{path}" not in self.paths:
            setattr(self.holders, alias, holder)
            self.paths.append(f"{alias}.{path}")


class _Table:
    """A name for Transformers' table of activations. An entry is a class, or a class and its keyword arguments."""

    def __init__(self, holder: Any, name: str) -> None:
        self._holder, self._name = holder, name

    @property
    def entries(self) -> Hashable:
        table = getattr(self._holder, self._name)
        entries = list(dict.values(table)) if _is_table_of_activations(table) else []
        return tuple([(x[0], *x[1].items()) if type(x) is tuple else (x, getattr(x, "forward", None)) for x in entries])


class _Globals:
    """A function's globals as attributes."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


def read(function: Any, owner: type | None) -> Code:
    """Read a function, its helpers, and the methods of `owner` that it calls."""
    code, waiting, seen = Code(), [function], set()
    try:
        _check_class(owner)
        while waiting:
            if id(function := waiting.pop()) not in seen:
                seen.add(id(function))
                waiting += _read_function(function, code) + _methods(owner, code.attributes)
    except Declined as declined:
        code.fallback_reason = str(declined)
    return code


def _check_class(owner: type | None) -> None:
    """The probe makes a twin of the layer, which holds only the attributes that the code names."""
    if hasattr(owner, "__del__"):
        raise Declined("it has a __del__, which a probe would set off")
    for name in ("__getattr__", "__getattribute__") if owner else ():
        usual = inspect.getattr_static(torch.nn.Module, name)
        if inspect.getattr_static(owner, name, usual) is not usual:
            raise Declined("it looks its attributes up in a way of its own")


def _read_function(function: Any, code: Code) -> list[Any]:
    """Add the names that it may read as attributes, and return what it uses that must be read in turn."""
    if not callable(function):
        raise Declined(f"it uses a {type(function).__name__}, which is not plain PyTorch")
    if not isinstance(function, FunctionType):
        raise Declined(_WRAPPED)
    if _home(function) == "torch" and function.__globals__ is not vars(torch.nn.modules.activation):
        layer, _, method = function.__code__.co_qualname.partition(".")
        is_layer = method == "forward" and hasattr(torch.nn, layer)
        raise Declined(f"it is a torch.nn.{layer}, which is part of none of our formulas" if is_layer else _WRAPPED)
    names = code.attributes
    outside = [code.get(cell, "cell_contents") for cell in function.__closure__ or ()]
    outside += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for each in codes(stock_code(function)):
        for name in sorted(_REASONS_BY_NAME.keys() & each.co_names):
            raise Declined(f"it {_REASONS_BY_NAME[name]}")
        names.update(constant for constant in each.co_consts if isinstance(constant, str) and constant.isidentifier())
        module = None  # that the last instruction loaded
        instructions = list(_reachable(each, function))
        if "__dict__" in each.co_names and _WRITES_TO_A_DICT & {*each.co_names, *(x.opname for x in instructions)}:
            raise Declined("it changes its module")
        for instruction in instructions:
            step, name = instruction.opname, instruction.argval
            if step in _REASONS_BY_INSTRUCTION:
                raise Declined(f"it {_REASONS_BY_INSTRUCTION[step]}")
            if step == "STORE_DEREF" and name in function.__code__.co_freevars:
                raise Declined("it changes a variable outside itself")
            loads_attribute = step in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
            if step == "LOAD_GLOBAL" or (loads_attribute and module):
                outside.append(_look_up(module if loads_attribute else _Globals(function), name, code))
                module = outside[-1] if isinstance(outside[-1], ModuleType) else None
                names.update(ASKING_FOR_ATTRIBUTES & {name})
            elif step != "EXTENDED_ARG":
                module = None
                # A handler may catch an AttributeError without naming it.
                names.update([name] if loads_attribute else ["AttributeError"] if step == "PUSH_EXC_INFO" else [])
    if any(map(_is_distributed, outside)):
        raise Declined("it communicates")
    return [value for value in outside if not _is_harmless(value)]


def _reachable(code: CodeType, function: FunctionType) -> Iterator[dis.Instruction]:
    """The instructions, but for branches that a global flag rules out, as `if is_torch_npu_available():` does.

    The flag itself is still read, so the guard notices when it changes.
    """
    steps = list(dis.get_instructions(code))
    jumps = [(each.offset, each.argval) for each in steps if each.opcode in dis.hasjrel]
    skipped, flag = range(0), _MISSING  # the value that the last instructions have loaded, if it is known
    for step in steps:
        if step.offset in skipped:
            continue
        yield step
        flag = _MISSING if step.is_jump_target else flag
        if step.opname == "LOAD_GLOBAL":
            flag = function.__globals__.get(step.argval, _MISSING)
        elif step.opname == "CALL" and step.arg == 0:
            flag = _returned_flag(flag)
        elif step.opname not in ("PRECALL", "PUSH_NULL", "TO_BOOL"):
            if type(flag) is bool and step.opname.startswith("POP_JUMP") and step.opname.endswith(str(flag).upper()):
                branch = range(step.offset + 1, step.argval)
                is_entered = any(source not in branch and target in branch for source, target in jumps)
                has_handler = any(each.opname == "PUSH_EXC_INFO" and each.offset in branch for each in steps)
                skipped = range(0) if is_entered or has_handler else branch
            flag = _MISSING


def _returned_flag(function: Any) -> Any:
    """The value of the global that a function returns, if that is all that it does."""
    if type(function) is not FunctionType:
        return _MISSING
    steps = [each for each in dis.get_instructions(function) if each.opname not in ("RESUME", "NOP")]
    is_plain = [each.opname for each in steps] == ["LOAD_GLOBAL", "RETURN_VALUE"]
    return function.__globals__.get(steps[0].argval, _MISSING) if is_plain else _MISSING


def _look_up(holder: Any, name: str, code: Code) -> Any:
    value = code.get(holder, name)
    if isinstance(holder, _Globals) and name not in vars(holder):
        value = getattr(builtins, name, None)
    if any(value is each for each in _PURE_BUILTINS):
        return None
    if holder is torch.nn.functional and hasattr(torch, name):  # such a function calls the operator of its name
        _look_up(torch, name, code)
    if _is_torch_function(value) and _has_effects(value):
        raise Declined(f"it calls {name}, whose effect a swap would drop")
    if not (_is_harmless(value) or (isinstance(value, FunctionType) and not isinstance(holder, ModuleType))):
        raise Declined(f"it uses {name}, which is not plain PyTorch")
    return value


def _has_effects(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_question = name.startswith(_QUESTIONS)
    return name.startswith(_COMMANDS) or (function.__module__.startswith(_MODULES_WITH_EFFECTS) and not is_question)


def _is_distributed(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(home).startswith("torch.distributed")


def _is_harmless(value: Any) -> bool:
    """The probe sees every call of a torch function before it runs."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in ("torch", "math")
    if isinstance(value, type):
        return value.__module__ == "torch" or issubclass(value, Exception)
    return is_constant(value) or _is_table_of_activations(value)


def _is_table_of_activations(value: Any) -> bool:
    return isinstance(value, dict) and type(value).__module__ == "transformers.activations"


def _is_torch_function(value: Any) -> bool:
    if not inspect.isroutine(value) or (getattr(value, "__module__", None) or "").partition(".")[0] not in (
        "torch",
        "math",
    ):
        return False
    return not isinstance(value, FunctionType) or _home(value) == "torch"


def _home(function: FunctionType) -> str:
    """The package whose code this is, whatever `functools.wraps` says."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _methods(owner: type | None, names: set[str]) -> list[Any]:
    values = [inspect.getattr_static(owner, name, None) for name in sorted(names - set(dir(torch.nn.Module))) if owner]
    return [getattr(each, "__func__", None) or getattr(each, "fget", each) for each in values if not is_constant(each)]


def held_by(cell: CellType) -> Any:
    """None if the cell is empty."""
    try:
        return cell.cell_contents
    except ValueError:
        return None
