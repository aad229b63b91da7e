"""Follow a forward as it runs, and stop it before it uses an operator that none of a family's formulas does."""

from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

REDUCTIONS = frozenset(
    {"mean", "sum", "var", "std", "var_mean", "norm", "linalg_norm", "linalg_vector_norm", "rms_norm"}
)
_AXIS_PLACES = {"chunk": 2, "split": 2, "unbind": 1}  # where each has `dim` among its arguments
SLICING = frozenset({"getitem", *_AXIS_PLACES})
SHAPING = {
    *("shape", "size", "ndim", "dim"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "unsqueeze", "expand_as"),
}
_ALWAYS_ALLOWED = SHAPING | {
    *("dtype", "is_floating_point"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "rdiv", "truediv", "rtruediv", "neg"),
}


class Stopped(BaseException):
    """Not an `Exception`, which the forward might catch."""


class _RowCount(int):
    """The size of a leading dimension. It may be handed to torch; what else depends on it, no probe could cover."""

    def _stop(self, *_: Any) -> NoReturn:
        raise Stopped("it branches on its input's shape, or computes with it")

    def __mul__(self, other: int) -> int:
        return _RowCount(int.__mul__(self, other)) if isinstance(other, int) else self._stop()

    __rmul__ = __mul__


for _operator in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "int", "float", "neg", "pos", "abs", "round"):
    setattr(_RowCount, f"__{_operator}__", _RowCount._stop)
for _operator in ("add", "sub", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(_RowCount, f"__{_operator}__", _RowCount._stop)
    setattr(_RowCount, f"__r{_operator}__", _RowCount._stop)


class Recorder(TorchFunctionMode):
    def __init__(self, operators: frozenset[str]) -> None:
        super().__init__()
        self._allowed = operators | _ALWAYS_ALLOWED
        self.used: set[str] = set()  # the names of the operators
        self.numbers: set[float] = set()  # that went into an operator: eps is among them
        self.reduced_widths: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        name = name.strip("_") if name.startswith("__") else name
        if name not in self._allowed:
            raise Stopped(f"it uses {name}, which none of our formulas does")
        if kwargs.get("inplace") or kwargs.get("out") is not None:
            raise Stopped(f"it uses {name} in place, and our kernels overwrite no tensor")
        self.used.add(name)
        if name in ("shape", "size"):
            sizes = [*map(_RowCount, args[0].shape[:-1]), *args[0].shape[-1:]]
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            return tuple(sizes) if axis is None else sizes[axis]
        if name in SLICING and not _slices_columns(name, args, kwargs):
            raise Stopped("it takes its input apart along another axis than the last")
        self.numbers.update(each for each in (*args, *kwargs.values()) if isinstance(each, float))
        if name in REDUCTIONS and args and isinstance(args[0], Tensor) and args[0].ndim:
            self.reduced_widths.add(args[0].shape[-1])
        return function(*map(_plain, args), **{keyword: _plain(value) for keyword, value in kwargs.items()})


def _slices_columns(name: str, args: Any, kwargs: Any) -> bool:
    """A probe has few rows, so it could not show what becomes of the others."""
    rank = args[0].ndim
    if name != "getitem":
        axis = args[_AXIS_PLACES[name]] if len(args) > _AXIS_PLACES[name] else kwargs.get("dim", 0)
        return axis in (-1, rank - 1)
    *leading, last = args[1] if isinstance(args[1], tuple) else (args[1],)
    if not all(map(_takes_all, leading)):
        return False
    reaches_columns = any(each is ... for each in leading) or sum(each is not None for each in leading) == rank - 1
    bounds = (last.start, last.stop, last.step) if isinstance(last, slice) else (last,)
    return _takes_all(last) or (reaches_columns and all(each is None or type(each) is int for each in bounds))


def _takes_all(index: Any) -> bool:
    return (
        index is None or index is ... or (isinstance(index, slice) and index.start is index.stop is index.step is None)
    )


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return int.__index__(value) if isinstance(value, _RowCount) else value
