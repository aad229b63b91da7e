"""Patch a function's code, so that it keeps its identity: redirect some of its calls, or hand all of its work over.

In `F.rms_norm(x)` one instruction loads the global `F`. It is made to load a new global instead, whose `rms_norm` is a
stand-in. The function gains no frame and keeps its source, so tracebacks and TorchScript see what they did. The new
global stays after an undo, since a frame or an inner function that is still alive may need it.

A function that is loaded to be kept, compared or passed on is not redirected, so a stand-in never escapes its call.
"""

import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from tuned_kernels.patching.registry import Declined

Found = TypeVar("Found")
Path = tuple[str, ...]  # a global, and then attributes of modules

_EDIT = "_tuned_kernels_edit"
_MOST_NAMES = 128  # that one byte of a LOAD_GLOBAL can tell apart
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


class _Lookup(NamedTuple):
    load: dis.Instruction  # of the global
    path: Path
    value: Any
    is_called: bool


def codes(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of its inner functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def paths_to(function: FunctionType, identify: Callable[[Any], Found | None]) -> dict[Path, Found]:
    """Each path that the function follows to call a value that `identify` knows, with what it said."""
    lookups = (each for code in codes(stock_code(function)) for each in _lookups(code, function.__globals__))
    return {each.path: what for each in lookups if each.is_called and (what := identify(each.value))}


def reader(function: FunctionType, path: Path) -> Callable[[], Any]:
    """Follows the path at each call, as the stock code does, in a way that the compiler can trace."""
    return eval(f"lambda: {'.'.join(path)}", function.__globals__)  # type: ignore[no-any-return]


def redirected(function: FunctionType, stand_ins: Mapping[Path, Callable[..., Any]], label: str) -> CodeType:
    """The function's code, with these paths leading to their stand-ins. `label` makes the new globals' names unique."""
    aliases = {path: _new_global(label, *path) for path in stand_ins}

    def rewrite(code: CodeType) -> CodeType:
        names, steps = list(code.co_names), bytearray(code.co_code)
        for step, path, _, is_called in _lookups(code, function.__globals__):
            if is_called and path in aliases:
                names += [] if aliases[path] in names else [aliases[path]]
                if len(names) > _MOST_NAMES:
                    raise Declined("it uses too many names for one of them to be redirected")
                # The lowest bit says whether a call follows.
                steps[step.offset + 1] = names.index(aliases[path]) << 1 | steps[step.offset + 1] & 1
        constants = tuple([rewrite(each) if isinstance(each, CodeType) else each for each in code.co_consts])
        return code.replace(co_code=bytes(steps), co_names=tuple(names), co_consts=constants)

    code = rewrite(stock_code(function))
    for path, stand_in in stand_ins.items():
        function.__globals__[aliases[path]] = _Detour(path[1:], stand_in)
    return code


def _new_global(*parts: str) -> str:
    return re.sub(r"\W", "_", ".".join(("_tuned_kernels", *parts)))


def _lookups(code: CodeType, names: dict[str, Any]) -> Iterator[_Lookup]:
    """Each load of a global, with the attributes of modules that follow it, and the value at their end."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for place, first in enumerate(steps):
        if first.opname == "LOAD_GLOBAL":
            path, value = [first.argval], names.get(first.argval)
            for step in steps[place + 1 :]:
                is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target
                if not (is_attribute and issubclass(type(value), ModuleType)):
                    break
                path.append(step.argval)
                value = object.__getattribute__(value, "__dict__").get(step.argval)  # which sets off no lazy import
            yield _Lookup(first, tuple(path), value, _calls_top_of_stack(steps[place + len(path) :]))


def _calls_top_of_stack(steps: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions call the value that has just been loaded, along the first branch of each choice.

    A call's result takes the place of its callee, or the one below that. An argument lies higher than either.
    """
    height, resume_at = 0, 0  # of the stack, above the value
    for step in steps:
        if step.offset >= resume_at:
            jumps = step.opname in ("JUMP_FORWARD", "FOR_ITER")
            height += dis.stack_effect(step.opcode, step.arg, jump=jumps)
            resume_at = step.argval if jumps else 0
            if height < 0 or (height == 0 and step.opname in _CALLS):
                return step.opname in _CALLS and height >= -1
    return False


class _Detour:
    """Has the stand-in at the end of these attributes or, if there are none, is called in its place."""

    def __init__(self, attributes: Path, stand_in: Callable[..., Any]) -> None:
        self._stand_in = stand_in
        if attributes:
            inner = functools.reduce(_holding, reversed(attributes[1:]), stand_in)
            setattr(self, attributes[0], inner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stand_in(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # an unpickled function has its stock code, and does not use this


def _holding(value: Any, name: str) -> Any:
    return SimpleNamespace(**{name: value})


class Edit:
    """New code for a function, which keeps its identity. So every alias, decorator and bound method follows.

    While it is in force it is an attribute of the function. If that is pickled by value, it puts the stock code back.
    """

    def __init__(self, function: FunctionType, code: CodeType) -> None:
        self.function, self._code, self.stock = function, code, stock_code(function)

    def apply(self) -> None:
        self.function.__code__ = self._code
        vars(self.function)[_EDIT] = self

    def undo(self) -> None:
        if self.function.__code__ is self._code:  # a notebook's reloader may have given it other code since
            self.function.__code__ = self.stock
        vars(self.function).pop(_EDIT, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """The pickler has taken along only the globals that the new code loads."""
        names = self.function.__globals__
        stock, new = (
            {lookup.path[0] for each in codes(code) for lookup in _lookups(each, names)}
            for code in (self.stock, self._code)
        )
        missing = {name: names[name] for name in stock - new if name in names}
        add_missing = WhenLoaded(dict.update, WhenLoaded(getattr, self.function, "__globals__"), missing)
        return tuple, ([WhenLoaded(setattr, self.function, "__code__", self.stock), add_missing],)


class Handover(Edit):
    """Code that only calls a stand-in, for a function with no closure. It keeps its source and its signature."""

    def __init__(self, function: FunctionType, stand_in: Callable[..., Any], label: str) -> None:
        alias, stock = _new_global(label), stock_code(function)
        function.__globals__[alias] = _Detour(("call",), stand_in)
        code = eval(f"lambda *args, **kwargs: {alias}.call(*args, **kwargs)").__code__
        origin = {name: getattr(stock, name) for name in ("co_name", "co_qualname", "co_filename", "co_firstlineno")}
        super().__init__(function, code.replace(**origin))

    def apply(self) -> None:
        vars(self.function)["__signature__"] = inspect.signature(self.function)
        super().apply()

    def undo(self) -> None:
        super().undo()
        vars(self.function).pop("__signature__", None)


class WhenLoaded:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def stock_code(function: FunctionType) -> CodeType:
    edit = vars(function).get(_EDIT)  # which `functools.wraps` copies to other functions
    return edit.stock if isinstance(edit, Edit) and edit.function is function else function.__code__


def copy_with(function: FunctionType, code: CodeType) -> FunctionType:
    """A new function that has this code, and stands in for the given one."""
    copy = stock_copy(function)
    functools.update_wrapper(copy, function)
    Edit(copy, code).apply()
    return copy


def stock_copy(function: FunctionType) -> FunctionType:
    """A new function that keeps the stock code when the given one is edited."""
    copy = FunctionType(stock_code(function), function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Holder(type):
    def __setattr__(cls, name: str, edit: Edit | None) -> None:
        if earlier := vars(cls)[name]:
            earlier.undo()
        super().__setattr__(name, edit)
        if edit:
            edit.apply()


def holder(function: FunctionType) -> type:
    """A class by which a registry can patch a function's code. Its `__code__` is None, or the `Edit` in force."""
    names = {"__module__": function.__module__, "__qualname__": function.__qualname__, "__code__": None}
    return _Holder(function.__name__, (), names)
