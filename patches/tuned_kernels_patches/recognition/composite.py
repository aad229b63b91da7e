"""Stand in for a method that calls its layer's children. They are all still called, but for those inside its core.

Whether the core is one of our formulas is settled before the first child is called, so a layer that is left alone runs
exactly its own code. The core then goes to the engine like any other function.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.patching.registry import Declined
from tuned_kernels.runtime.modes import function_modes, interception
from tuned_kernels.state import current
from tuned_kernels_patches.recognition import probing, wiring
from tuned_kernels_patches.recognition.engine import MOST_PROBES, NO_LAYER, Function, Recogniser
from tuned_kernels_patches.recognition.pattern import Pattern, argument
from tuned_kernels_patches.recognition.snapshots import Reader, Snapshot, observer

Found = TypeVar("Found")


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
        elif (
            method.limit
            and args
            and type(args[0]) is Tensor
            and not function_modes()
            and args[0].numel() < method.limit
        ):
            method.calls[small] += 1
        elif (run := method.prepare(self, args, kwargs)) is not None:
            return run()
        return original(self, *args, **kwargs)

    return replacement


class _Method:
    def __init__(
        self, pattern: Pattern, fewest: Callable[[torch.device], int], owner: type, patch: str, original: Function
    ) -> None:
        self._pattern, self._fewest, self._patch, self._original = pattern, fewest, patch, original
        self._readers = {owner: Reader(owner, original)}  # a subclass may override what the method calls
        if refusal := self._readers[owner].code.refusal:
            raise Declined(refusal)
        self._children: dict[type, Reader] = {}
        self._found: dict[Hashable, Any] = {}  # wirings and cores, or the reasons why there are none
        self.limit = 0  # known from the first call until the settings change
        self.calls: dict[tuple[str, str | None], int] = {}

    def prepare(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """What runs the call; or None, counted with its reason, if the stock code must."""
        op, kind = self._pattern.op, type(layer)
        x = args[0] if args else kwargs.get(self._original.__code__.co_varnames[1])
        if len(args) + len(kwargs) != 1 or not isinstance(x, Tensor):
            return leave_to_torch(op, f"{kind.__name__}: it is called with other arguments than one tensor")
        if reason := interception() or fallback.support_reason(x.device):
            return leave_to_torch(op, reason)
        state = current()
        self.limit, self.calls = self._fewest(x.device), state.journal.calls
        state.on_change.add(self._forget_limit)
        if type(x) is Tensor and x.numel() < self.limit:
            return leave_to_torch(op, fallback.SMALL)
        try:
            reader = self._readers.get(kind) or self._readers.setdefault(kind, Reader(kind, self._original))
            snapshot = reader.snapshot(layer)
            wired = self._once(snapshot, lambda: wiring.trace(self._original, snapshot, self._pattern.operators))
            inside = self._inside(layer, wired)
            core = self._once((snapshot, *inside.values()), lambda: self._core(snapshot, wired, inside))
        except Declined as declined:
            return leave_to_torch(op, f"{kind.__name__}: {declined}")
        observed = (f"{kind.__name__}: its {name} {why}" for name in inside if (why := observer(layer._modules[name])))
        if reason := interception(next(observed, None)):  # a hook may be gone when a checkpoint recomputes
            return leave_to_torch(op, reason)
        return functools.partial(self._run, layer, x, wired, core)

    def _run(self, layer: Any, x: Tensor, wired: wiring.Wiring, core: Recogniser) -> Any:
        children = layer._modules
        projected = [children[name](x) for name in wired.before]
        result = core.call(NO_LAYER, tuple(projected or [x]), {})
        if result is None:
            return self._original(_having_called(layer, dict(zip(wired.before, projected, strict=True))), x)
        del projected  # as the stock code would have, before the next layer allocates
        for name in wired.after:
            result = children[name](result)
        return result

    def _forget_limit(self) -> None:
        self.limit = 0

    def _inside(self, layer: Any, wired: wiring.Wiring) -> dict[str, Snapshot]:
        snapshots = {}
        for name in wired.inside:
            kind = type(child := layer._modules[name])
            if child._parameters or child._buffers or child._modules:
                raise Declined(f"it computes with the result of {name}, which is not a plain activation")
            try:
                reader = self._children.get(kind) or self._children.setdefault(kind, Reader(kind))
                snapshots[name] = reader.snapshot(child)
            except Declined as declined:
                raise Declined(f"{name}: {declined}") from None
        return snapshots

    def _core(self, snapshot: Snapshot, wired: wiring.Wiring, inside: dict[str, Snapshot]) -> Recogniser:
        core = wiring.core(self._original, snapshot, wired, inside)
        if wired.before:  # whose results' widths and dtypes are not known yet
            example = probing.in_isolation(lambda: torch.zeros(wiring.EXAMPLE_SHAPE))
            examples = dict.fromkeys(map(argument, range(len(wired.before))), example)
            probing.recognise(self._pattern, lambda drawn: core(*drawn.values()), examples)
        return Recogniser(self._pattern, self._patch, core, None, is_read=True)

    def _once(self, key: Hashable, find: Callable[[], Found]) -> Found:
        if key not in self._found:
            if len(self._found) >= MOST_PROBES:
                raise Declined("its attributes keep changing")
            try:
                self._found[key] = find()
            except Declined as declined:
                self._found[key] = str(declined)
        found: Found | str = self._found[key]
        if isinstance(found, str):
            raise Declined(found)
        return found


def _having_called(layer: Any, results: dict[str, Any]) -> Any:
    """The layer as it is, but that these children give the results that they have given, and do not run again."""
    if not results:
        return layer
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), **{name: lambda _, result=result: result for name, result in results.items()})
    return twin
