"""The places that may hold a patch's target: an attribute, its aliases in other modules, a closure cell, a dict."""

import sys
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

INHERITED = object()  # what a class holds for an attribute that only a base has

Alias = tuple[ModuleType, str]


def has_aliases(owner: Any, original: Any) -> bool:
    """`from m import f` copies a function or a class. That two constants are one object says nothing."""
    return isinstance(owner, ModuleType) and callable(original)


def held(owner: Any, attribute: str) -> Any:
    return owner.cell_contents if isinstance(owner, CellType) else vars(owner).get(attribute, INHERITED)


def may_call(function: FunctionType, other: Any) -> bool:
    """Whether a function may be a wrapper of the other. One with a closure may hold it at any depth."""
    if function.__code__ == getattr(other, "__code__", None):  # a copy, as a class gets that is unpickled by value
        return getattr(function, "__wrapped__", None) is other
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return bool(function.__closure__) or any(each is other for each in (*named, *(function.__defaults__ or ())))


def references(*values: Any) -> Iterator[Alias]:
    wanted = set(map(id, values))
    for module, names in _namespaces():
        if not wanted.isdisjoint(map(id, names.values())):
            yield from [(module, name) for name, each in list(names.items()) if id(each) in wanted]


def namesakes(value: Any, name: str) -> list[Alias]:
    return [(module, name) for module, names in _namespaces() if names.get(name) is value]


def _namespaces() -> list[tuple[ModuleType, dict[str, Any]]]:
    """Not by `vars`, which would set off a lazy module's import."""
    modules = [each for each in list(sys.modules.values()) if isinstance(each, ModuleType)]
    return [(module, object.__getattribute__(module, "__dict__")) for module in modules]


class _Table:
    """A dict whose items are set and read as attributes, like those of every other place."""

    def __init__(self, items: dict[str, Any]) -> None:
        self.__dict__ = items


def table_entries(module: ModuleType, value: Any) -> list[tuple[_Table, str]]:
    """A module or one of its classes may also list its functions in a dict, and callers look them up there."""
    classes = [each for each in list(vars(module).values()) if issubclass(type(each), type)]
    owners = [module, *(each for each in classes if vars(each).get("__module__") == module.__name__)]
    names = [item for owner in owners for item in list(vars(owner).items())]
    tables = [each for name, each in names if type(each) is dict and not name.startswith("__")]
    return [(_Table(each), key) for each in tables for key, item in each.items() if item is value and type(key) is str]
