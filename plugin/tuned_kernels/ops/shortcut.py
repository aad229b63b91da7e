"""After the freeze, a norm layer's call that is like an earlier one skips the look-ups.

The host bounds a step of small calls, and inside a step its caches are cold: each frame, and each tuple that is hashed,
shows in the step's time. So this compares a few attributes in one frame. A small call goes on to PyTorch's operator,
which checks the rest itself, and a large one to `serve`, which does too.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: F401  (TorchScript compiles the wrapped source, and looks its names up here)
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.ops.forwards import Forward
from tuned_kernels.ops.norm_call import autocast_would_widen, serve
from tuned_kernels.ops.norm_plan import UNSIGNABLE, Form, Plan, has_few_tokens, signature
from tuned_kernels.ops.support import SMALL
from tuned_kernels.torch_internals import any_autocast
from tuned_kernels.tuning.tuner import current

_MOST_KINDS = 8  # of one width, since they are tried in turn


class Recipe(NamedTuple):
    """What a layer computes for contiguous inputs of one width, rank and dtype."""

    form: Form
    weight: str  # the attribute's name
    bias: str | None
    eps: float
    out_dtype: torch.dtype | None
    flags: Collection[str]  # the other attributes that it depends on, whether or not the instance has its own


@dataclass(slots=True)
class _Kind:
    form: Form
    eps: float
    out_dtype: torch.dtype | None
    original: Forward
    owner: type
    ndim: int
    dtype: torch.dtype
    is_cuda: bool
    autocast: torch.dtype | bool
    shape: tuple[int]
    weight: str
    weight_type: type
    weight_dtype: torch.dtype | None
    bias: str | None
    bias_type: type
    bias_dtype: torch.dtype | None
    read_flags: Callable[[dict[str, Any]], Any]
    flags: Any
    inherited: frozenset[str]  # flags that the instance leaves to its class
    fewest_elements: int
    fewest_of_heads: int
    counted_as: tuple[str, str]


def with_shortcut(original: Forward, general: Forward, explain: Callable[[Any, Tensor], Recipe | None]) -> Forward:
    """`general` stands in for `original`, and `explain(layer, x)` tells what it has just computed."""

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or kwargs or len(args) != 1 or type(x := args[0]) is not Tensor:
            return general(self, *args, **kwargs)
        tuner, kind = current(), None
        try:
            shape, attributes = x.shape, self.__dict__
            kinds = tuner.kinds.get(shape[-1], ()) if x.is_contiguous() else None
            for each in kinds or ():
                if each.original is original and each.owner is type(self):
                    weight, bias = getattr(self, each.weight), getattr(self, each.bias) if each.bias else None
                    if (
                        each.ndim == len(shape)
                        and each.dtype is x.dtype
                        and each.is_cuda is x.is_cuda
                        and each.autocast is (any_autocast() and autocast_dtype(x))
                        and each.weight_type is type(weight)
                        and (weight is None or (each.weight_dtype is weight.dtype and each.shape == weight.shape))
                        and each.bias_type is type(bias)
                        and (bias is None or each.bias_dtype is bias.dtype)
                        and each.flags == each.read_flags(attributes)
                        and (not each.inherited or each.inherited.isdisjoint(attributes))
                    ):
                        kind = each
                        break
        except (KeyError, *UNSIGNABLE):
            kinds = None
        if kind is None:
            y = general(self, x)
            if tuner.frozen and kinds is not None and len(kinds) < _MOST_KINDS and id(self) not in tuner.unexplained:
                with contextlib.suppress(*UNSIGNABLE):
                    kind = _kind_of(explain(self, x), original, self, x)
                if kind is None:
                    tuner.unexplained.add(id(self))
                else:
                    tuner.kinds.setdefault(shape[-1], []).append(kind)
            return y

        elements = x.numel()
        if elements and (elements < kind.fewest_elements or (elements < kind.fewest_of_heads and has_few_tokens(x))):
            tuner.journal.torch_calls[kind.counted_as] += 1
            if kind.form.kind == "rms":
                return torch.rms_norm(x, kind.shape, weight, kind.eps)
            return torch.layer_norm(x, kind.shape, weight, bias, kind.eps)
        y = serve(kind.form, x, None, weight, bias, kind.eps, kind.out_dtype)
        return original(self, x) if y is None else y

    return forward


def autocast_dtype(x: Tensor) -> torch.dtype | bool:
    return torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type)


def _kind_of(recipe: Recipe | None, original: Forward, layer: Any, x: Tensor) -> _Kind | None:
    # A weight that is a property computes or communicates each time that it is read.
    if recipe is None or any(name and hasattr(type(layer), name) for name in (recipe.weight, recipe.bias)):
        return None
    weight, bias = getattr(layer, recipe.weight), getattr(layer, recipe.bias) if recipe.bias else None
    plan = current().plans.get(signature(recipe.form, x, None, weight, bias, recipe.eps, recipe.out_dtype))
    if not isinstance(plan, Plan):
        return None
    own = [name for name in recipe.flags if name in vars(layer)]
    read_flags = operator.itemgetter(*own) if own else lambda attributes: None
    routed = not autocast_would_widen(recipe.form, x)
    return _Kind(
        form=recipe.form,
        eps=plan.eps,
        out_dtype=recipe.out_dtype,
        original=original,
        owner=type(layer),
        ndim=x.ndim,
        dtype=x.dtype,
        is_cuda=x.is_cuda,
        autocast=any_autocast() and autocast_dtype(x),
        shape=(x.shape[-1],),
        weight=recipe.weight,
        weight_type=type(weight),
        weight_dtype=None if weight is None else weight.dtype,
        bias=recipe.bias,
        bias_type=type(bias),
        bias_dtype=None if bias is None else bias.dtype,
        read_flags=read_flags,
        flags=read_flags(vars(layer)),
        inherited=frozenset(recipe.flags).difference(own),
        fewest_elements=plan.fewest_elements if routed else 0,
        fewest_of_heads=plan.fewest_of_heads if routed else 0,
        counted_as=(plan.op, SMALL),
    )
