"""Stand in for a forward or a function, on the calls that a probe has shown to be one of a family's formulas."""

import contextlib
import functools
import inspect
import itertools
import operator
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import dtensor, fallback, in_place
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.patching.registry import Declined
from tuned_kernels.runtime.torch_internals import is_in_flight
from tuned_kernels_patches.recognition import probing, reading
from tuned_kernels_patches.recognition.pattern import Function, Match, Operands, Pattern, argument

_ABSENT = object()
_PLAIN = frozenset({Tensor})
_LOOK_UPS = ("__getattr__", "__getattribute__")
NO_LAYER = torch.nn.Module()


def for_forward(pattern: Pattern, owner: type, patch: str, original: Function) -> Function:
    """The replacement of a class's `forward`. Raises `Declined` if its code can reach more than plain PyTorch."""
    recognisers = {owner: Recogniser(pattern, patch, original, owner).accepted()}

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            leave_to_torch(pattern.op, fallback.COMPILED)
            return original(self, *args, **kwargs)
        kind = type(self)  # a subclass may override what the forward calls
        recogniser = recognisers.get(kind) or recognisers.setdefault(kind, Recogniser(pattern, patch, original, kind))
        result = recogniser.call(self, args, kwargs)
        return original(self, *args, **kwargs) if result is None else result

    return forward


def for_function(pattern: Pattern, patch: str, original: Function) -> Function:
    """The same for a function."""
    recogniser = Recogniser(pattern, patch, original, None).accepted()

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            leave_to_torch(pattern.op, fallback.COMPILED)
            return original(*args, **kwargs)
        result = recogniser.call(NO_LAYER, args, kwargs)
        return original(*args, **kwargs) if result is None else result

    return function


class _StaleGuard(Exception):
    """A call has no bound call yet, and its layer may have attributes that the guard does not cover yet."""


@dataclass(frozen=True)
class _Object:
    """Stands in a key for a value that is not a constant, which the key must not keep alive."""

    kind: type


class Recogniser:
    """The call site of one class or function. A probe of the stock code binds each new kind of call.

    The guard must cover all that the code reads: its arguments, its globals and its layer's attributes. Most names in
    the code are methods of tensors, so the guard starts with no attribute. Before each probe it gains those names that
    the layer or its class really has. An attribute is an operand if it holds a tensor, and else a flag in the key.
    """

    def __init__(
        self, pattern: Pattern, patch: str, original: Function, owner: type | None, is_read: bool = False
    ) -> None:
        """`is_read` says that the caller has read the code, and makes a new recogniser when a part of it changes."""
        self._pattern, self._patch, self._original, self._owner = pattern, patch, original, owner
        self._name = (owner or original).__name__
        self._site = CallSite(pattern.op, self._bind, pattern.fixed_dims, takes_dtensors=True)
        self._read: Callable[[], reading.Code] = reading.Code if is_read else lambda: reading.read(original, owner)
        self._code = self._read()
        self._tensor_names: list[str] = []
        self._plain_names: set[str] = set()  # of those, the ones that the class has no way of its own to look up
        self._flag_names: list[str] = []
        self._paths = ["__class__"]  # from a layer to its flags, and then to the code of its methods and properties
        self._read_flags: Callable[[Any], Any] = operator.attrgetter("__class__")
        self._read_outside = operator.attrgetter("__class__")
        self._read_names: Callable[[dict[str, Any]], Hashable] | None = None  # if it matters which names a layer has
        self._has_met_objects = False  # as flags, in place of constants
        self._matches: dict[Hashable, Match | None] = {}  # of the calls that `meet_keys` has seen
        self._lock = threading.RLock()  # DataParallel's threads all make their first calls at once
        self._binding_thread: int | None = None  # that has updated the guard for its layer, and may bind its call

    def accepted(self) -> "Recogniser":
        if self._code.fallback_reason:
            raise Declined(self._code.fallback_reason)
        return self

    def call(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result; or None, counted with its reason, if the stock code must run."""
        arguments: Any = None
        operands = args
        if kwargs or len(args) != 1:
            if args and not kwargs and _PLAIN.issuperset(map(type, args)):
                arguments = ((Tensor,) * len(args),)
            else:
                values = (*args, *kwargs.values())
                arguments = (tuple([Tensor if isinstance(x, Tensor) else _in_key(x) for x in values]), *kwargs)
                operands = tuple([each for each in values if isinstance(each, Tensor)]) or (None,)
        for name in self._tensor_names:
            # `Module.__getattr__` is reached only after a failed look-up, which is the dearest step of this path.
            if name in self._plain_names and name not in (own := layer.__dict__) and name in own["_parameters"]:
                operands += (own["_parameters"][name],)
            else:
                operands += (getattr(layer, name, None),)
        try:
            flags, outside = self._read_flags(layer), self._read_outside(self._code.holders)
        except AttributeError:
            flags = self._read_any_flags(layer)
            outside = tuple([_follow(self._code.holders, path) for path in self._code.paths])
        constants = (arguments, flags, outside, self._read_names and self._read_names(layer.__dict__), len(operands))
        try:
            return self._site.call(constants, *operands)
        except _StaleGuard:
            pass
        with self._lock:
            try:
                self._update_guard(layer)
                return self.call(layer, args, kwargs)
            finally:
                self._binding_thread = None

    def meet_keys(self, given: tuple[Any, ...]) -> None:
        """Meet the keys that a call of the function with these tensors would, but compute, save and count nothing."""
        if not all(isinstance(each, Tensor) for each in given) or fallback.tensor_reason(
            *itertools.filterfalse(is_in_flight, given), also=dtensor.types()
        ):
            return
        operands: dict[str, Tensor | None] = {argument(place): each for place, each in enumerate(given)}
        device_type = given[0].device.type
        autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        kind = (autocast, *[(each.dtype, each.device, each.ndim, each.shape[-1:]) for each in given])
        with contextlib.suppress(TypeError, ValueError):  # a call that needs the kernel would report it
            if kind not in self._matches:
                try:
                    self._matches[kind] = self._probe(((Tensor,) * len(given),), {}, operands)
                except Declined:
                    self._matches[kind] = None
            if match := self._matches[kind]:
                self._pattern.bind(match, operands)

    def _read_any_flags(self, layer: Any) -> tuple[Any, ...]:
        """Slower than `attrgetter`, but a flag may be missing, or be an object such as a cache."""
        flags = [_follow(layer, path) for path in self._paths]
        for place, name in enumerate(self._flag_names):
            if self._is_instances_own(name, flags[place]):
                flags[place] = _in_key(flags[place])
        return tuple(flags)

    def _is_instances_own(self, name: str, value: Any) -> bool:
        """The class's attributes have been read as a part of its code."""
        return value is not _ABSENT and value is not getattr(self._owner, name, _ABSENT)

    def _update_guard(self, layer: Any) -> None:
        """Read the code again, as a script may have replaced a part of it, and widen the guard to this layer."""
        code, own, present = self._read(), vars(layer), _attribute_names(vars(layer))
        inherited = set(dir(self._owner)) - set(dir(torch.nn.Module))
        tensors, flags, methods, behaviours = [], [], [], ["__class__"]
        for name in sorted(code.attributes & {*present, *self._flag_names, *self._tensor_names, *inherited}):
            shared = inspect.getattr_static(self._owner, name, None) if name in inherited else None
            if inspect.isdatadescriptor(shared):  # such as a parametrized weight, which must be computed only once
                behaviours.append(f"__class__.{name}")
            elif inspect.isfunction(shared) or isinstance(shared, classmethod):
                methods.append(name)
                behaviours.append(f"{name}.__func__")
                if name in own:
                    code.fallback_reason = f"an instance has a {name} of its own"
            elif name in self._tensor_names or _is_operand(layer, name):
                tensors.append(name)
            elif isinstance(shared, Hashable):  # for any other, the code has a fallback reason already
                flags.append(name)
        if (tensors, flags + behaviours, code.paths) != (self._tensor_names, self._paths, self._code.paths):
            self._site.forget()
        self._code, self._tensor_names, self._flag_names, self._paths = code, tensors, flags, flags + behaviours
        is_plain = all(getattr(self._owner, name, None) is getattr(torch.nn.Module, name) for name in _LOOK_UPS)
        self._plain_names = {name for name in tensors if is_plain and not hasattr(self._owner, name)}
        self._binding_thread = threading.get_ident()
        self._has_met_objects |= any(isinstance(each, _Object) for each in self._read_any_flags(layer))
        self._read_flags = self._read_any_flags if self._has_met_objects else operator.attrgetter(*self._paths)
        self._read_outside = operator.attrgetter(*code.paths)
        if not code.attributes.isdisjoint(reading.ASKING_FOR_ATTRIBUTES):
            self._read_names = _attribute_names
        else:  # an instance may hold another one's method, which has the same code
            self._read_names = frozenset(methods).isdisjoint if methods else None

    def _bind(self, constants: Any, *given: Tensor | None) -> Bound | str:
        if self._owner and not issubclass(self._owner, torch.nn.Module):  # a script may lend a forward to anything
            return f"a layer's forward is called on a {self._name}, which is no layer"
        if self._site.is_full():  # a probe for each call would cost far more than a kernel saves
            return f"{self._name}: its attributes or arguments keep changing"
        if self._binding_thread != threading.get_ident():
            raise _StaleGuard
        if self._code.fallback_reason:
            return f"{self._name}: {self._code.fallback_reason}"
        arguments, flags, _, present, _ = constants
        attributes = {name: None for name in self._tensor_names if not isinstance(present, tuple) or name in present}
        for name, value in zip(self._flag_names, flags if self._flag_names else (), strict=False):
            if self._is_instances_own(name, value):
                attributes[name] = value
        names = [*map(argument, range(len(given) - len(self._tensor_names))), *self._tensor_names]
        operands = dict(zip(names, given, strict=True))
        try:
            match = self._probe(arguments or ((Tensor,),), attributes, operands)
        except Declined as declined:
            return f"{self._name}: {declined}"
        bound = self._pattern.bind(replace(match, patch=self._patch), operands)
        if isinstance(bound, str) or not self._pattern.is_watched:
            return bound
        return in_place.allowing_edits(self._patch, bound, given, [names.index(name) for name in match.saved])

    def _probe(self, arguments: Any, attributes: dict[str, Any], operands: dict[str, Tensor | None]) -> Match:
        values, *keywords = arguments
        tensors = {name: each for name, each in operands.items() if each is not None}
        first = tensors[argument(0)]
        if reason := fallback.support_reason(first.device, first.dtype):
            raise Declined(reason)
        if any(isinstance(each, _Object) for each in values):
            raise Declined("it is called with arguments that none of our formulas has")
        for name, value in attributes.items():
            if isinstance(value, _Object):
                raise Declined(f"it reads {name}, which is a {value.kind.__name__}")
        if not all(each.is_floating_point() for each in tensors.values()):
            raise Declined("it reads a tensor that is not floating-point")
        if first.is_cuda and torch.is_autocast_enabled() and torch.cuda.is_current_stream_capturing():
            raise ValueError("a first call under autocast needs the GPU for its probe, and a graph is being captured")

        def stock(drawn: Operands) -> Any:
            """The same call with the probe's tensors, on a twin of the layer that has nothing else of the job's."""
            places = itertools.count()
            given = [drawn[argument(next(places))] if each is Tensor else each for each in values]
            positional = len(given) - len(keywords)
            args, kwargs = given[:positional], dict(zip(keywords, given[positional:], strict=True))
            if self._owner is None:
                return self._original(*args, **kwargs)
            twin: Any = object.__new__(self._owner)
            vars(twin).update({"_parameters": {}, "_buffers": {}, "_modules": {}}, **attributes | dict(drawn))
            return self._original(twin, *args, **kwargs)

        return probing.recognise(self._pattern, stock, tensors)


def _in_key(value: Any) -> Any:
    return value if reading.is_constant(value) else _Object(type(value))


def _attribute_names(own: dict[str, Any]) -> tuple[str, ...]:
    """Takes a layer's `__dict__`."""
    return (*own, *own["_parameters"], *own["_buffers"], *own["_modules"])


def _is_operand(layer: Any, name: str) -> bool:
    """Whether the attribute is a tensor, or a parameter that is None here and may be a tensor in another instance.

    A tensor of no dimensions is a flag instead, since another instance may hold a float there.
    """
    value = getattr(layer, name, _ABSENT)
    if value is None:
        return name not in vars(layer) and name in _attribute_names(vars(layer))
    return isinstance(value, Tensor) and value.ndim > 0


def _follow(holder: Any, path: str) -> Any:
    """What a dotted path leads to or, if it ends early, the last thing on it."""
    first, *rest = path.split(".")
    return functools.reduce(lambda each, name: getattr(each, name, each), rest, getattr(holder, first, _ABSENT))
