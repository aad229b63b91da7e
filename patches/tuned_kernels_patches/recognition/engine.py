"""Stand in for a forward or a function, on the calls that a probe has shown to be one of a family's formulas."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback, in_place
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.patching.registry import Declined
from tuned_kernels_patches.recognition import probing, reading
from tuned_kernels_patches.recognition.pattern import Match, Operands, Pattern, argument

Function = Callable[..., Any]

_MOST_PROBES = 256  # for one class, against an argument or attribute that changes at every call
_ABSENT = object()
_ALL_ABSENT = itertools.repeat(_ABSENT)
_NO_LAYER = torch.nn.Module()


def for_forward(pattern: Pattern, owner: type, patch: str, original: Function) -> Function:
    """The replacement of a class's `forward`. Raises `Declined` if its code can reach more than plain PyTorch."""
    recognisers = {owner: _Recogniser(pattern, patch, original, owner).accepted()}

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            leave_to_torch(pattern.op, fallback.COMPILED)
            return original(self, *args, **kwargs)
        kind = type(self)  # a subclass may override what the forward calls
        recogniser = recognisers.get(kind) or recognisers.setdefault(kind, _Recogniser(pattern, patch, original, kind))
        result = recogniser.call(self, args, kwargs)
        return original(self, *args, **kwargs) if result is None else result

    return forward


def for_function(pattern: Pattern, patch: str, original: Function) -> Function:
    """The same for a function."""
    recogniser = _Recogniser(pattern, patch, original, None).accepted()

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            leave_to_torch(pattern.op, fallback.COMPILED)
            return original(*args, **kwargs)
        result = recogniser.call(_NO_LAYER, args, kwargs)
        return original(*args, **kwargs) if result is None else result

    return function


class _NotSurveyed(Exception):
    """A call has no bound call yet, and its layer may have attributes that the guard does not cover yet."""


class _Recogniser:
    """The call site of one class or function. Its guard covers all that the code reads, and a probe binds each call.

    Most names in the code are those of tensors' methods, so the guard covers only those that the class or some instance
    has. Code that cannot tell whether an attribute exists has not read one that the probed layer lacked.
    """

    def __init__(self, pattern: Pattern, patch: str, original: Function, owner: type | None) -> None:
        self._pattern, self._patch, self._original, self._owner = pattern, patch, original, owner
        self._name = (owner or original).__name__
        self._site = CallSite(pattern.op, self._bind, pattern.fixed_dims, takes_dtensors=True)
        self._code = reading.read(original, owner)
        self._held: tuple[str, ...] = ()  # the attributes that have been tensors, which are operands
        self._flags: tuple[str, ...] = ()  # the others, which are constants
        self._surveyed, self._probes = False, 0

    def accepted(self) -> "_Recogniser":
        if self._code.refusal:
            raise Declined(self._code.refusal)
        return self

    def call(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result; or None, counted with its reason, if the stock code must run."""
        if not (code := self._code).is_current():  # a method, a global or an attribute of the class has been replaced
            earlier, code = code, reading.read(self._original, self._owner)
            if not code.reads_as(earlier):
                self._site.forget()
            self._code = code
        if code.refusal:
            return leave_to_torch(self._pattern.op, f"{self._name}: {code.refusal}")
        if len(args) == 1 and not kwargs:
            arguments, operands = None, [*args]
        else:
            values = (*args, *kwargs.values())
            arguments = (tuple([Tensor if isinstance(each, Tensor) else each for each in values]), *kwargs)
            operands = [each for each in values if isinstance(each, Tensor)] or [None]
        own = layer.__dict__
        parameters = own["_parameters"]
        for name in self._held:  # a look-up that ends in `Module.__getattr__` takes as long as the whole guard
            operands.append(parameters[name] if name in parameters and name not in own else getattr(layer, name, None))
        constants = (arguments, code.asks and _attribute_names(layer), *map(own.get, self._flags, _ALL_ABSENT))
        try:
            return self._site.call(constants, *operands)
        except _NotSurveyed:
            self._survey(layer)
            return self.call(layer, args, kwargs)

    def _survey(self, layer: Any) -> None:
        own, present = vars(layer), _attribute_names(layer)
        known = {*present, *self._flags, *self._held, *(set(dir(self._owner)) - set(dir(torch.nn.Module)))}
        names = [name for name in self._code.attributes if name in known]
        # A parameter that is None here may be a tensor in another instance.
        tensors = {*self._held, *(name for name in present if name not in own or isinstance(own[name], Tensor))}
        held, flags = (tuple(name for name in names if (name in tensors) is side) for side in (True, False))
        if (held, flags) != (self._held, self._flags):
            self._site.forget()
        self._held, self._flags, self._surveyed = held, flags, True

    def _bind(self, constants: Any, *given: Tensor | None) -> Bound | str:
        if not self._surveyed:
            raise _NotSurveyed
        self._surveyed = False
        arguments, present, *flags = constants
        attributes = {name: None for name in self._held if not present or name in present}
        attributes |= {name: value for name, value in zip(self._flags, flags, strict=True) if value is not _ABSENT}
        names = [*map(argument, range(len(given) - len(self._held))), *self._held]
        operands = dict(zip(names, given, strict=True))
        try:
            match = self._probe(arguments or ((Tensor,),), attributes, operands)
        except Declined as declined:
            return f"{self._name}: {declined}"
        bound = self._pattern.bind(match, operands)
        saved = [names.index(name) for name in match.saved]
        return bound if isinstance(bound, str) else in_place.allowing_edits(self._patch, bound, given, saved)

    def _probe(self, arguments: Any, attributes: dict[str, Any], operands: dict[str, Tensor | None]) -> Match:
        values, *keywords = arguments
        tensors = {name: each for name, each in operands.items() if each is not None}
        first = tensors[argument(0)]
        if reason := fallback.support_reason(first.device, first.dtype):
            raise Declined(reason)
        if not all(each is Tensor or reading.is_constant(each) for each in values):
            raise Declined("it is called with arguments that none of our formulas has")
        for name in self._held:
            if hasattr(self._owner, name):  # as a parametrization's is, which must be computed only once
                raise Declined(f"its {name} is a property of its class")
        for name, value in attributes.items():
            if not reading.is_constant(value):
                raise Declined(f"it reads {name}, which is a {type(value).__name__}")
        if not all(each.is_floating_point() for each in tensors.values()):
            raise Declined("it reads a tensor that is not floating-point")
        self._probes += 1
        if self._probes > _MOST_PROBES:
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


def _attribute_names(layer: Any) -> tuple[str, ...]:
    return (*vars(layer), *layer._parameters, *layer._buffers, *layer._modules)
