"""Stand in for a method that calls its layer's children. They are all still called, but for those inside its core.

Whether the core is one of our formulas is settled before the first child is called, so a layer that is left alone runs
exactly its own code. The core then goes to the engine like any other function.

A small call runs the layer's own code, before the freeze as after it, so a checkpoint saves the same tensors on both
sides. Before the freeze it also meets the keys that a large call would need.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.patching.registry import Declined
from tuned_kernels.runtime.modes import any_mode, function_modes, interception
from tuned_kernels.state import current
from tuned_kernels_patches.recognition import probing, wiring
from tuned_kernels_patches.recognition.engine import NO_LAYER, Recogniser
from tuned_kernels_patches.recognition.pattern import Function, Pattern, argument
from tuned_kernels_patches.recognition.snapshots import Reader, Snapshot, observer

Found = TypeVar("Found")
_Decided = tuple[wiring.Wiring, Recogniser] | str  # or the fallback reason

_MOST_SNAPSHOTS = 256  # for one class, against an attribute that changes at every call


def for_method(
    pattern: Pattern, fewest_elements: Callable[[torch.device], int], owner: type, patch: str, original: Function
) -> Function:
    """The replacement of a method that takes one tensor. It runs as it is on an input of under `fewest_elements`.

    Raises `Declined` if its code can reach more than plain PyTorch.
    """
    method = _Method(pattern, fewest_elements, owner, patch, original)
    small = (pattern.op, fallback.SMALL)

    @functools.wraps(original)
    def replacement(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            leave_to_torch(pattern.op, fallback.COMPILED)
        # The host bounds a step of small calls, so such a call must cost no more than this one frame.
        elif (limit := method.limit) and args and type(x := args[0]) is Tensor and not function_modes():
            if x.numel() >= limit or not method.tuner.frozen:
                return method.call(self, args, kwargs)
            method.calls[small] += 1
        else:
            return method.call(self, args, kwargs)
        return original(self, *args, **kwargs)

    return replacement


class _Method:
    def __init__(
        self, pattern: Pattern, fewest: Callable[[torch.device], int], owner: type, patch: str, original: Function
    ) -> None:
        self._pattern, self._fewest, self._patch, self._original = pattern, fewest, patch, original
        self._readers = {owner: Reader(owner, original)}  # a subclass may override what the method calls
        if reason := self._readers[owner].code.fallback_reason:
            raise Declined(reason)
        self._children: dict[type, Reader] = {}
        self._found: dict[Hashable, Any] = {}  # wirings and cores, or the reasons why there are none
        self._place: torch.device | None = None  # that has kernels, and that the next three were looked up for
        self.limit = 0
        self.calls: dict[tuple[str, str | None], int] = {}
        self.tuner: Any = None
        self._inferred: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def call(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else kwargs.get(self._original.__code__.co_varnames[1])
        if len(args) + len(kwargs) != 1 or not isinstance(x, Tensor):
            decided: _Decided = f"{type(layer).__name__}: it is called with other arguments than one tensor"
        else:
            decided = (any_mode() and interception()) or self._route(x) or self._decide(layer)
        if isinstance(decided, str):
            leave_to_torch(self._pattern.op, decided)
            if decided == fallback.SMALL and not self.tuner.frozen:
                return self._call_and_meet_keys(layer, x)
            return self._original(layer, *args, **kwargs)

        (before, _, after), core = decided
        children = layer._modules
        projected = tuple([children[name](x) for name in before])
        result = core.call(NO_LAYER, projected or (x,), {})
        if result is None:
            called = {name: lambda _, given=given: given for name, given in zip(before, projected, strict=True)}
            return self._original(_with_children(layer, called), x)
        del projected  # as the stock code would have, before the next layer allocates
        for name in after:
            result = children[name](result)
        return result

    def _call_and_meet_keys(self, layer: Any, x: Any) -> Any:
        """Run the stock code, and show the core what its projections gave."""
        if not torch.is_grad_enabled():  # a job that only infers may never freeze, so it pays once for each layer
            kind = id(layer), x.dtype, torch.is_autocast_enabled(x.device.type)
            if kind in self._inferred:
                return self._original(layer, x)
            self._inferred[kind] = layer
        found, observed = self._find(layer)
        if observed or isinstance(found, str):
            return self._original(layer, x)
        (before, _, _), core = found
        projected: dict[str, Any] = {}

        def project(name: str, given: Tensor) -> Any:
            projected[name] = layer._modules[name](given)
            return projected[name]

        result = self._original(_with_children(layer, {name: functools.partial(project, name) for name in before}), x)
        core.meet_keys(tuple(projected.values()) or (x,))
        return result

    def _route(self, x: Tensor) -> str | None:
        if x.device != self._place:
            if reason := fallback.support_reason(x.device):
                return reason
            state = current()
            self.calls, self.tuner = state.journal.calls, state.tuner
            self._place, self.limit = x.device, self._fewest(x.device)
            state.on_change.add(self._forget_route)
        return fallback.SMALL if self.limit and type(x) is Tensor and x.numel() < self.limit else None

    def _decide(self, layer: Any) -> _Decided:
        """A hook, or a function that a script has replaced, may be gone when a checkpoint recomputes."""
        found, observed = self._find(layer)
        return interception(found if isinstance(found, str) else observed) or found

    def _find(self, layer: Any) -> tuple[_Decided, str | None]:
        """The layer's wiring and core, and what would notice if a child inside the core were not called."""
        kind, observed = type(layer), None
        try:
            reader = self._readers.get(kind) or self._readers.setdefault(kind, Reader(kind, self._original))
            snapshot = reader.snapshot(layer)
            wired = self._once(snapshot, self._trace, snapshot)
            inside = {}
            for name in wired.inside:
                inside[name] = self._snapshot_of(name, child := layer._modules[name])
                if why := observer(child):
                    observed = f"{kind.__name__}: its {name} {why}"
            core = self._once((snapshot, *inside.values()), self._core, snapshot, wired, inside)
        except Declined as declined:
            return f"{kind.__name__}: {declined}", None
        return (wired, core), observed

    def _forget_route(self) -> None:
        self._place, self.limit = None, 0
        self._inferred.clear()

    def _snapshot_of(self, name: str, child: Any) -> Snapshot:
        if child._parameters or child._buffers or child._modules:
            raise Declined(f"it computes with the result of {name}, which is not a plain activation")
        kind = type(child)
        try:
            return (self._children.get(kind) or self._children.setdefault(kind, Reader(kind))).snapshot(child)
        except Declined as declined:
            raise Declined(f"{name}: {declined}") from None

    def _trace(self, snapshot: Snapshot) -> wiring.Wiring:
        trace = functools.partial(wiring.trace, self._original, snapshot, self._pattern.operators)
        return wiring.at_some_width(trace, self._original, snapshot)

    def _core(self, snapshot: Snapshot, wired: wiring.Wiring, inside: dict[str, Snapshot]) -> Recogniser:
        core = wiring.core(self._original, snapshot, wired, inside)

        def probe(shape: tuple[int, ...]) -> None:
            example = probing.in_isolation(lambda: torch.zeros(shape))
            examples = dict.fromkeys(map(argument, range(len(wired.before))), example)
            probing.recognise(self._pattern, lambda drawn: core(*drawn.values()), examples)

        if wired.before:  # whose results' widths and dtypes are not known yet
            wiring.at_some_width(probe, self._original, snapshot)
        return Recogniser(self._pattern, self._patch, core, None, is_read=True)

    def _once(self, key: Hashable, find: Callable[..., Found], *arguments: Any) -> Found:
        found: Found | str | None = self._found.get(key)
        if found is None:
            if len(self._found) >= _MOST_SNAPSHOTS:
                raise Declined("its attributes keep changing")
            try:
                found = find(*arguments)
            except Declined as declined:
                found = str(declined)
            self._found[key] = found
        if isinstance(found, str):
            raise Declined(found)
        return found


def _with_children(layer: Any, children: Mapping[str, Function]) -> Any:
    """The layer as it is, but with these functions in place of its children of the same names."""
    if not children:
        return layer
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), **children)
    return twin
