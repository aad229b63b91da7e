"""Run something once a module has been imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import wrapt

Callback = Callable[[ModuleType], None]


def when_imported(name: str, callback: Callback) -> None:
    """Call back now if the module is there, else at the end of its import."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if type(spec) is ModuleSpec and getattr(spec, "_initializing", False):
        spec.__class__ = _WatchedSpec
        vars(spec)["callbacks"] = []
    if isinstance(spec, _WatchedSpec):
        spec.callbacks.append(callback)
    else:
        wrapt.register_post_import_hook(lambda module: callback(sys.modules.get(name, module)), name)


class _WatchedSpec(ModuleSpec):
    """Of a module that is half run, as when its `import torch` has turned the plugin on.

    No import hook will see that module again, but Python clears a flag of its spec when it ends.
    """

    callbacks: list[Callback]

    def __setattr__(self, attribute: str, value: Any) -> None:
        super().__setattr__(attribute, value)
        if attribute == "_initializing" and not value:
            super().__setattr__("__class__", ModuleSpec)
            for callback in vars(self).pop("callbacks"):
                when_imported(self.name, callback)  # waits on if the import has failed
