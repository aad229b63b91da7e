"""Stand in for a forward or a function, on the calls that a probe has shown to be one of our formulas."""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tuned_kernels.ops import support
from tuned_kernels.ops.forwards import Forward
from tuned_kernels.ops.shortcut import with_shortcut
from tuned_kernels.registry import Declined
from tuned_kernels_patches.recognition.recogniser import UNKNOWN_OP, Recogniser

_NO_LAYER = torch.nn.Module()


def for_forward(owner: type, original: Forward) -> Forward:
    """A patch's `make`, given the class."""
    recognisers = {owner: Recogniser(original, owner)}  # a subclass may override what the forward calls
    if recognisers[owner].refusal:
        raise Declined(recognisers[owner].refusal)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            support.leave_to_torch(UNKNOWN_OP, support.COMPILED)
            return original(self, *args, **kwargs)
        recogniser = recognisers.get(type(self)) or recognisers.setdefault(type(self), Recogniser(original, type(self)))
        y = recogniser.serve(self, (*args, *kwargs.values()), kwargs)
        return original(self, *args, **kwargs) if y is None else y

    return with_shortcut(original, forward, lambda layer, x: recognisers[type(layer)].explain(layer, x))


def for_function(original: Forward) -> Forward:
    """A patch's `make`."""
    recogniser = Recogniser(original, None)
    if recogniser.refusal:
        raise Declined(recogniser.refusal)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            support.leave_to_torch(UNKNOWN_OP, support.COMPILED)
            return original(*args, **kwargs)
        y = recogniser.serve(_NO_LAYER, (*args, *kwargs.values()), kwargs)
        return original(*args, **kwargs) if y is None else y

    return function
