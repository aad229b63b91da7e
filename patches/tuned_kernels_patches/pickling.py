"""Cloudpickle and dill pickle a class that cannot be imported by value, with all that its methods hold.

That is how Ray hands a model from `__main__` to an actor. Such a pickle must open, and run, without the plugin.
"""

import functools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from tuned_kernels.dispatch import fallback
from tuned_kernels.runtime.torch_internals import run_while_tracing
from tuned_kernels.state import current

Function = Callable[..., Any]


class _Choice:
    """Has the swapped function here, and the stock one wherever it is unpickled."""

    def __init__(self, op: str, stock: Function, swapped: Function) -> None:
        self.function, self._op, self._stock = swapped, op, stock

    def count_trace(self) -> None:
        current().journal.calls[self._op, fallback.COMPILED] += 1

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"function": self._stock, "count_trace": tuple}


def by_value_as_stock(op: str, stock: FunctionType, swapped: Function) -> Function:
    """What to put in place of `stock`.

    Its closure holds nothing but functions, as the compiler demands of a layer that the compiled code itself builds.
    """
    choice, is_compiling = _Choice(op, stock, swapped), torch.compiler.is_dynamo_compiling
    count_trace: Any = run_while_tracing(_at_home(lambda: choice.count_trace(), stock))
    count_trace.choice = choice

    def chosen(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            count_trace()
            return stock(*args, **kwargs)
        return count_trace.choice.function(*args, **kwargs)

    return functools.update_wrapper(_at_home(chosen, stock), stock)


def if_by_value_as_stock(op: str, stock: Any, swapped: Function) -> Function:
    """The same, but a function that a pickle can name is spared the wrapper's frame."""
    has_name = stock.__module__ != "__main__" and "<locals>" not in stock.__qualname__
    return swapped if has_name else by_value_as_stock(op, stock, swapped)


def _at_home(function: Any, stock: FunctionType) -> FunctionType:
    """A copy with the stock code's globals, since a pickle may name their module.

    It has a code object of its own too, as the compiler keeps only a few graphs for each.
    """
    return FunctionType(function.__code__.replace(), stock.__globals__, closure=function.__closure__)


def stock(function: Any) -> Any:
    """The function itself, unless it has come from another process in the wrapper above."""
    is_ours = type(function) is FunctionType and function.__code__.co_qualname == "by_value_as_stock.<locals>.chosen"
    return stock(function.__wrapped__) if is_ours else function
