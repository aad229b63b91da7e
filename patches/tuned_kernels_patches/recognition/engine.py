"""Stand in for a forward or a function, on the calls that a probe has shown to be one of a family's formulas."""

import functools
import inspect
import itertools
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback, in_place
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.patching.registry import Declined
from tuned_kernels.state import current
from tuned_kernels_patches.recognition import probing, reading
from tuned_kernels_patches.recognition.pattern import Match, Operands, Pattern, argument

Function = Callable[..., Any]

MOST_PROBES = 256  # for one patch, against an argument or attribute that changes at every call
_ABSENT = object()
_PLAIN = frozenset({Tensor})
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


class _NotSurveyed(Exception):
    """A call has no bound call yet, and its layer may have attributes that the guard does not cover yet."""


class Recogniser:
    """The call site of one class or function. Its guard covers all that the code reads, and a probe binds each call.

    Most names in the code are those of tensors' methods, so the guard covers only those that the class or some instance
    has. Code that cannot tell whether an attribute exists has not read one that the probed layer lacked.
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
        self._held: list[str] = []  # the attributes that have been tensors, which are operands
        self._flags: list[str] = []  # those that are constants
        self._paths = ["__class__"]  # from a layer to its flags, and then to the code of its methods and properties
        self._read_flags = self._read_outside = operator.attrgetter("__class__")
        self._asks = False
        self._lock = threading.RLock()  # DataParallel's threads all make their first calls at once
        self._surveyor: int | None = None  # the thread that has surveyed its layer, and may bind its call

    def accepted(self) -> "Recogniser":
        if self._code.refusal:
            raise Declined(self._code.refusal)
        return self

    def call(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result; or None, counted with its reason, if the stock code must run."""
        arguments: Any = None
        operands = args
        if not kwargs and len(args) > 1 and _PLAIN.issuperset(map(type, args)):
            arguments = ((Tensor,) * len(args),)
        elif kwargs or len(args) != 1:
            values = (*args, *kwargs.values())
            arguments = (tuple(map(_stand_for, values)), *kwargs)
            operands = tuple([each for each in values if isinstance(each, Tensor)]) or (None,)
        for name in self._held:
            operands += (getattr(layer, name, None),)
        try:
            flags, outside = self._read_flags(layer), self._read_outside(self._code.holders)
        except AttributeError:
            flags = tuple([_follow(layer, path) for path in self._paths])
            outside = tuple([_follow(self._code.holders, path) for path in self._code.paths])
        constants = (arguments, flags, outside, self._asks and _attribute_names(layer), len(operands))
        try:
            return self._site.call(constants, *operands)
        except _NotSurveyed:
            pass
        with self._lock:
            try:
                self._survey(layer)
                return self.call(layer, args, kwargs)
            finally:
                self._surveyor = None

    def _survey(self, layer: Any) -> None:
        """Read the code again, as a script may have replaced a part of it, and widen the guard to this layer."""
        code, own, present = self._read(), vars(layer), _attribute_names(layer)
        inherited = set(dir(self._owner)) - set(dir(torch.nn.Module))
        held, flags, behaviours = [], [], ["__class__"]
        for name in sorted(code.attributes & {*present, *self._flags, *self._held, *inherited}):
            shared = inspect.getattr_static(self._owner, name, None) if name in inherited else None
            if inspect.isdatadescriptor(shared):  # such as a parametrized weight, which must be computed only once
                behaviours.append(f"__class__.{name}")
            elif inspect.isfunction(shared) or isinstance(shared, classmethod):
                behaviours.append(f"{name}.__func__")
                code.refusal = f"an instance has a {name} of its own" if name in own else code.refusal
            elif name in self._held or _is_operand(getattr(layer, name, _ABSENT), name in present and name not in own):
                held.append(name)
            elif isinstance(shared, Hashable):  # the class's code has been refused for any other
                flags.append(name)
        if (held, flags + behaviours, code.paths) != (self._held, self._paths, self._code.paths):
            self._site.forget()
        self._code, self._held, self._flags, self._paths = code, held, flags, flags + behaviours
        self._surveyor = threading.get_ident()
        self._read_flags, self._read_outside = operator.attrgetter(*self._paths), operator.attrgetter(*code.paths)
        self._asks = not code.attributes.isdisjoint(reading.ASKING_FOR_ATTRIBUTES)

    def _bind(self, constants: Any, *given: Tensor | None) -> Bound | str:
        if self._surveyor != threading.get_ident():
            raise _NotSurveyed
        if self._code.refusal:
            return f"{self._name}: {self._code.refusal}"
        arguments, flags, _, present, _ = constants
        attributes = {name: None for name in self._held if not present or name in present}
        for name, value in zip(self._flags, flags if self._flags else (), strict=False):
            if value is not _ABSENT and value is not getattr(
                self._owner, name, _ABSENT
            ):  # the class's were read as code
                attributes[name] = value
        names = [*map(argument, range(len(given) - len(self._held))), *self._held]
        operands = dict(zip(names, given, strict=True))
        try:
            match = self._probe(arguments or ((Tensor,),), attributes, operands)
        except Declined as declined:
            return f"{self._name}: {declined}"
        bound = self._pattern.bind(match, operands)
        saved = [names.index(name) for name in match.saved]
        unsaved = [names.index(name) for name in self._pattern.unsaved(names)]
        return bound if isinstance(bound, str) else in_place.allowing_edits(self._patch, bound, given, saved, unsaved)

    def _probe(self, arguments: Any, attributes: dict[str, Any], operands: dict[str, Tensor | None]) -> Match:
        values, *keywords = arguments
        tensors = {name: each for name, each in operands.items() if each is not None}
        first = tensors[argument(0)]
        if reason := fallback.support_reason(first.device, first.dtype):
            raise Declined(reason)
        if not all(each is Tensor or reading.is_constant(each) for each in values):
            raise Declined("it is called with arguments that none of our formulas has")
        for name, value in attributes.items():
            if not reading.is_constant(value):
                raise Declined(f"it reads {name}, which is a {type(value).__name__}")
        if not all(each.is_floating_point() for each in tensors.values()):
            raise Declined("it reads a tensor that is not floating-point")
        if first.is_cuda and torch.is_autocast_enabled() and torch.cuda.is_current_stream_capturing():
            raise ValueError("a first call under autocast needs the GPU for its probe, and a graph is being captured")
        current().probes[self._patch] += 1
        if current().probes[self._patch] > MOST_PROBES:
            raise Declined("its arguments or attributes keep changing")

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


def _stand_for(value: Any) -> Any:
    """An argument in a call's constants, which must not keep the job's tensors alive, as a tuple of them would."""
    return Tensor if isinstance(value, Tensor) else value if reading.is_constant(value) else type(value)


def _attribute_names(layer: Any) -> tuple[str, ...]:
    return (*vars(layer), *layer._parameters, *layer._buffers, *layer._modules)


def _is_operand(value: Any, is_registered: bool) -> bool:
    """A parameter that is None here may be a tensor in another instance. A scalar may be a float there."""
    return (isinstance(value, Tensor) and value.ndim > 0) or (value is None and is_registered)


def _follow(holder: Any, path: str) -> Any:
    """What a dotted path leads to or, if it ends early, the last thing on it."""
    first, *rest = path.split(".")
    return functools.reduce(lambda each, name: getattr(each, name, each), rest, getattr(holder, first, _ABSENT))
