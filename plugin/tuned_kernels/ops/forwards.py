"""A layer's `forward`, replaced on its class: that survives deepcopy, pickle, PEFT, FSDP2 and torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

import torch  # noqa: F401  (TorchScript compiles the wrapped source, and looks its names up here)
import torch.nn.functional as F  # noqa: F401
from torch import Tensor

Forward = Callable[..., Any]


def trying_first(serve: Callable[[Any, Tensor], Tensor | None]) -> Callable[[Forward], Forward]:
    """A patch's `make`: the forward calls `serve(layer, input)`, and the stock one if that returns None."""

    def make(original: Forward) -> Forward:
        keyword = original.__code__.co_varnames[1:2]

        @functools.wraps(original)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs:
                result = serve(self, args[0])
            else:
                result = serve(self, *kwargs.values()) if not args and tuple(kwargs) == keyword else None
            return original(self, *args, **kwargs) if result is None else result

        return forward

    return make
