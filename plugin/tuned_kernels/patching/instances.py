"""Find the objects that were made before a patch of their class."""

import gc
from typing import TypeVar

Instance = TypeVar("Instance")


def live_instances(base: type[Instance]) -> list[Instance]:
    """Search the heap for the instances of a class and its subclasses. It misses those that `gc.freeze` has hidden.

    It does not use `isinstance`, which asks each object for its `__class__`, since a proxy may raise when asked.
    """
    return [each for each in gc.get_objects() if issubclass(type(each), base)]
