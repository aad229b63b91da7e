"""Cloudpickle and dill pickle a class that cannot be imported by value, with all that its methods hold.

That is how Ray hands a model from `__main__` to an actor. Such a pickle must open, and run, without the plugin.
"""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

Function = Callable[..., Any]


class _Choice:
    """Has the swapped function here, and the stock one wherever it is unpickled."""

    def __init__(self, stock: Function, swapped: Function) -> None:
        self.function, self._stock = swapped, stock

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"function": self._stock}


def by_value_as_stock(owner: Any, stock: FunctionType, swapped: Function) -> Function:
    """What to put in place of `stock`, which belongs to the class `owner` or is `owner` itself."""
    if _is_importable(owner):
        return swapped
    choice = _Choice(stock, swapped)

    def chosen(*args: Any, **kwargs: Any) -> Any:
        return choice.function(*args, **kwargs)

    # A pickle would name this module if these were its globals. The compiler keeps its graphs on the code.
    own = FunctionType(chosen.__code__.replace(), stock.__globals__, closure=chosen.__closure__)
    return functools.update_wrapper(own, stock)


def stock(function: Any) -> Any:
    """The function itself, unless it has come from another process in the wrapper above."""
    is_ours = type(function) is FunctionType and function.__code__.co_qualname == "by_value_as_stock.<locals>.chosen"
    return stock(function.__wrapped__) if is_ours else function


def _is_importable(owner: Any) -> bool:
    found = sys.modules.get(owner.__module__)
    for name in owner.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is owner and owner.__module__ != "__main__"
