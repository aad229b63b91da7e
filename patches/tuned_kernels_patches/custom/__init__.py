"""The norms of any model, whoever defines its classes.

Each class is searched once, when its first instance is built or unpickled. `searching` follows its code to the helpers
that it names, and `norms` offers patches for what it finds. `direct_calls` stands in for `F.rms_norm` and
`F.layer_norm`.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting.journal import summarize
from tuned_kernels.runtime.torch_internals import never_traced
from tuned_kernels.state import current
from tuned_kernels_patches.custom.norms import Norms
from tuned_kernels_patches.custom.searching import has_own_patches
from tuned_kernels_patches.transformers.classes import is_for_transformers

_WATCHERS = {"custom.models": "__init__", "custom.models.loaded": "__setstate__"}


class Models:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._norms = registry, Norms(registry)
        self._searched: set[int] = set()  # the ids of classes, which a weak set would take longer to look up
        self._lock = threading.RLock()
        for name, method in _WATCHERS.items():
            registry.offer(name, f"torch.nn.modules.module:Module.{method}", functools.partial(self._watching, name))

    def search(self, layers: Iterable[torch.nn.Module], in_transformers: bool = False) -> None:
        """`in_transformers` says that a Transformers model holds these layers, which decides their patches' names."""
        with self._lock:
            for kind in map(type, layers):
                if id(kind) not in self._searched:
                    self._searched.add(id(kind))
                    weakref.finalize(kind, self._searched.discard, id(kind)).atexit = False
                    self._search(kind, in_transformers)

    def _search(self, kind: type, in_transformers: bool) -> None:
        try:
            for owner in kind.__mro__:
                if not has_own_patches(owner.__module__):
                    prefix = "transformers.custom" if in_transformers or is_for_transformers(owner) else "custom"
                    self._norms.offer(prefix, owner)
        except Exception as error:  # a stranger's class can raise anything, and its model must still be built
            current().journal.warn(f"the class {kind.__qualname__} cannot be searched for norms: {summarize(error)}")

    def _watching(self, name: str, original: Callable[..., None]) -> Callable[..., None]:
        def notice(layer: torch.nn.Module) -> None:
            # The compiler wraps both methods for good, so ours may still be called after `disable()`.
            if id(type(layer)) not in self._searched and self._registry.is_in_force(name, method):
                search = never_traced(self.search) if "torch._dynamo" in sys.modules else self.search
                search([layer])

        # The compiler traces this where compiled code builds a layer, and can take only functions in its closure.
        @functools.wraps(original)
        def method(layer: Any, /, *args: Any, **kwargs: Any) -> None:
            original(layer, *args, **kwargs)
            if not is_dynamo_compiling():
                notice(layer)

        return method
