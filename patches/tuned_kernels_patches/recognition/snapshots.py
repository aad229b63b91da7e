"""All that a layer's code can see of a layer that holds no weights of its own: a key, and a twin that is made of it."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from tuned_kernels.patching.registry import Declined
from tuned_kernels_patches import pickling
from tuned_kernels_patches.recognition import reading

# Torch's counters follow which layer is running, to file what they count. They have no use for an activation's call.
_TRACKERS = ("torch.utils.module_tracker", "torch.distributed._tools.mod_tracker")


class _Partial(NamedTuple):
    """A `functools.partial` that equals its like, so that the layers of a model share one probe."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*self.args, *args, **dict(self.keywords) | kwargs)


class Snapshot(NamedTuple):
    kind: Any  # the class
    edition: int  # of its code
    attributes: tuple[tuple[str, Any], ...]
    children: tuple[str, ...]

    def twin(self, children: Mapping[str, Any]) -> Any:
        twin: Any = object.__new__(self.kind)
        vars(twin).update(self.attributes, _parameters={}, _buffers={}, _modules=children)
        return twin


class Reader:
    """Takes snapshots of the layers of one class, for a function that is given or else for the class's `forward`."""

    def __init__(self, kind: Any, function: Callable[..., Any] | None = None) -> None:
        self._kind, self._function, self._edition = kind, function, 0
        self._classes = [vars(base) for base in kind.__mro__ if base not in torch.nn.Module.__mro__]
        self._read()

    def _read(self) -> None:
        # An activation may have a patch of its own, which runs the stock code in a probe.
        self.code = reading.read(self._function or pickling.stock(self._kind.forward), self._kind)
        self._shared = [*self.code.attributes, *(() if self._function else ["forward"])]
        self._read_outside = operator.attrgetter("__class__", *self.code.paths)
        self._parts = self._present_parts()
        self._edition += 1

    def _present_parts(self) -> list[Any]:
        """The globals, methods and attributes of the class that the code uses. A script may replace any of them."""
        shared = [names.get(name) for names in self._classes for name in self._shared]
        return [*self._read_outside(self.code.holders), *shared]

    def snapshot(self, layer: Any) -> Snapshot:
        """Raises `Declined` if the code may read more than constants and child layers."""
        try:
            is_current = self._present_parts() == self._parts
        except (AttributeError, RuntimeError, ValueError):  # a name is gone, or has been given a tensor or an array
            is_current = False
        if not is_current:
            self._read()
        if self.code.fallback_reason:
            raise Declined(self.code.fallback_reason)
        own, attributes, children = vars(layer), [], []
        for name in self.code.attributes:
            if name in own:
                attributes.append((name, _constant(name, own[name])))
            elif own["_modules"].get(name) is not None:
                children.append(name)
            elif own["_parameters"].get(name) is not None or own["_buffers"].get(name) is not None:
                raise Declined(f"it reads {name}, which is a tensor of its own")
            elif name in own["_modules"] or name in own["_parameters"] or name in own["_buffers"]:
                attributes.append((name, None))
        return Snapshot(self._kind, self._edition, tuple(attributes), tuple(children))


def observer(layer: Any) -> str | None:
    """What would notice if the layer were not called."""
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return "has hooks"
    if "forward" in vars(layer) or layer._compiled_call_impl or type(layer).__call__ is not torch.nn.Module.__call__:
        return "has a forward of its own"
    for hooks in (
        torch_module._global_forward_hooks,
        torch_module._global_forward_pre_hooks,
        torch_module._global_backward_hooks,
        torch_module._global_backward_pre_hooks,
    ):
        if hooks and any(getattr(hook, "__module__", None) not in _TRACKERS for hook in hooks.values()):
            return "has the hooks that all layers have been given"
    return None


def _constant(name: str, value: Any) -> Any:
    if type(value) is functools.partial:
        value = _Partial(value.func, value.args, tuple(value.keywords.items()))
    if not reading.is_constant(value):
        raise Declined(f"it reads {name}, which is a {type(value).__name__}")
    return value
