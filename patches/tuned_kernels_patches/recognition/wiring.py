"""How a method passes tensors between its layer's children, found by running it on a twin whose children stand in.

A gated MLP hands its input to its projections, computes with their results, and passes what it gets through one layer
after another. The part in the middle is its core, which is a plain function of the projections' results.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from tuned_kernels.patching.registry import Declined
from tuned_kernels_patches.recognition import probing
from tuned_kernels_patches.recognition.pattern import Function
from tuned_kernels_patches.recognition.recording import Recorder, Stopped
from tuned_kernels_patches.recognition.snapshots import Snapshot

Found = TypeVar("Found")

_USUAL_WIDTH = 32
_WIDEST_EXAMPLE = 2**18


class Wiring(NamedTuple):
    """The names of the children, each group in the order of its calls."""

    before: tuple[str, ...]  # are given the input. With none, the input itself goes into the core
    inside: tuple[str, ...]  # are called by the core, as an activation is
    after: tuple[str, ...]  # are each given the result of the last, and the first the core's


class _Call(NamedTuple):
    child: str
    given: Tensor
    result: Tensor


class _StandIn:
    """A child that can only be called. What the code may learn of the real one, no probe could cover."""

    def __init__(self, name: str, answer: Callable[[str, Tensor], Tensor], calls: list[_Call]) -> None:
        self.__name, self.__answer, self.__calls = name, answer, calls

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            raise Stopped(f"it calls {self.__name} with other arguments than one tensor")
        self.__calls.append(_Call(self.__name, args[0], self.__answer(self.__name, args[0])))
        return self.__calls[-1].result

    def __getattribute__(self, attribute: str) -> Any:
        if attribute.startswith("_StandIn__"):
            return object.__getattribute__(self, attribute)
        raise Stopped(f"it reads {self.__name}.{attribute}")

    def __bool__(self) -> NoReturn:
        raise Stopped(f"it asks whether {self.__name} is empty")


class _Sealed(Tensor):
    """A tensor from outside the core, which the code may only pass on."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Stopped("it does more with its input or its result than pass it on")


def at_some_width(attempt: Callable[[tuple[int, ...]], Found], method: Function, layer: Snapshot) -> Found:
    """What `attempt` finds with the first example shape that suits the code. Raises `Declined` if none does.

    Code that cuts a packed tensor at a column that it names runs at one width only. So the integers that it can read
    are tried too, each as the width of a half and as that of the whole.
    """
    constants = [*(value for _, value in layer.attributes), *method.__code__.co_consts]
    named = [each for value in constants for each in (value if type(value) is tuple else (value,)) if type(each) is int]
    widths = [width for each in named for width in (2 * abs(each), each) if 2 < width <= _WIDEST_EXAMPLE]
    refusals = []
    for width in dict.fromkeys([_USUAL_WIDTH, *widths]):
        try:
            return attempt((2, 3, width))
        except Declined as declined:
            refusals.append(declined)
    # An error may only show that the width was wrong, so any other reason says more.
    raise next((each for each in refusals if not isinstance(each, probing.Failed)), refusals[0])


def trace(method: Function, layer: Snapshot, operators: frozenset[str], shape: tuple[int, ...]) -> Wiring:
    """Every tensor that a child gives has the shape of the input. Raises `Declined`."""

    def run() -> Wiring:
        x = torch.zeros(shape)
        with Recorder(operators):
            return _run(method, layer, x, lambda _, given: given.clone())[0]

    return probing.in_isolation(run)


def core(method: Function, layer: Snapshot, wiring: Wiring, inside: Mapping[str, Snapshot]) -> Function:
    """The core as a function to probe. It calls twins of the children that are `inside`, and none of the job's."""
    forwards = {name: functools.partial(each.kind.forward, each.twin({})) for name, each in inside.items()}

    def function(*operands: Tensor) -> Any:
        projected = dict(zip(wiring.before, operands, strict=False))

        def answer(name: str, given: Tensor) -> Any:
            return projected[name] if name in projected else forwards[name](given) if name in inside else _sealed()

        found, result = _run(method, layer, _sealed() if wiring.before else operands[0], answer)
        if found != wiring:
            raise Stopped("it does not always call its layers in the same way")
        return result

    function.__name__ = layer.kind.__name__
    return function


def _sealed() -> Tensor:
    return Tensor.__new__(_Sealed)


def _run(method: Function, layer: Snapshot, x: Tensor, answer: Callable[[str, Tensor], Tensor]) -> tuple[Wiring, Any]:
    """The wiring of this one run, and the core's result."""
    calls: list[_Call] = []
    result = method(layer.twin({name: _StandIn(name, answer, calls) for name in layer.children}), x)
    after: list[str] = []
    while calls and calls[-1].result is result:
        child, result, _ = calls.pop()
        after.insert(0, child)
    if result is x:
        raise Declined("it has no gate")
    before = [each.child for each in calls if each.given is x]
    inside = [each.child for each in calls if each.given is not x]
    if len({*before, *inside, *after}) != len(before) + len({*inside}) + len({*after}):
        raise Declined("it calls one of its layers for two purposes")
    return Wiring(tuple(before), tuple(inside), tuple(after)), result
