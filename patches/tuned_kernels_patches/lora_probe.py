"""Check that the forward of the installed PEFT's LoRA layer is the one that our patch stands in for."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.patching.code import codes
from tuned_kernels.patching.registry import Declined
from tuned_kernels_patches.recognition import probing

HOME = "peft.tuners.lora.layer"
# The methods and properties of the layer that the stock forward runs for one plain adapter.
HELPERS = (
    "_check_forward_args",
    "_cast_input_dtype",
    "disable_adapters",
    "merged",
    "active_adapter",
    "active_adapters",
)

_FOLLOWED = """_disable_adapters merged_adapters _active_adapter base_layer lora_A lora_B lora_dropout lora_variant
    scaling weight cast_input_dtype_enabled"""
_OF_OTHER_CALLS = "adapter_names __base__ use_dora VARIANT_KWARG_KEYS _mixed_batch_forward unmerge forward ValueError"
_GENERAL = "bool dtype get getattr isinstance keys len pop str to"
_KNOWN = frozenset([*HELPERS, *_FOLLOWED.split(), *_OF_OTHER_CALLS.split(), *_GENERAL.split()])
_SCALING = 0.3
_linear = torch._C._nn.linear


def check_code(kind: type, forward: Any) -> None:
    """Raises `Declined` if the code names anything that our patch would ignore."""
    for name, part in {"forward": forward, **{name: getattr(kind, name, None) for name in HELPERS}}.items():
        function = getattr(part, "fget", part)
        is_plain = isinstance(function, FunctionType) and not function.__closure__
        if not (is_plain and str(function.__globals__.get("__name__")).startswith("peft.")):
            raise Declined(f"its {name} is missing, or has been replaced")
        for code in codes(function.__code__):
            strings = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
            if unknown := {*code.co_names, *strings} - _KNOWN:
                raise Declined(f"its {name} uses {', '.join(sorted(unknown))}, which our patch would ignore")


def difference(kind: type, forward: Callable[..., Tensor]) -> str | None:
    """The fallback reason, unless the forward gives the values and gradients of our formula on a tiny twin."""
    try:
        probing.in_isolation(functools.partial(_compare, kind, forward))
    except Declined as declined:
        return f"PEFT's forward is not the one that we know: {declined}"
    return None


def _compare(kind: type, forward: Callable[..., Tensor]) -> None:
    """The adapter is wider than the input, so that each cast shows. The base layer and the dropout are not linear."""
    generator = torch.Generator().manual_seed(0)
    x, down, up = leaves = [
        torch.randn(shape, generator=generator, dtype=dtype, device="cpu").requires_grad_()
        for shape, dtype in (((2, 3, 8), torch.float32), ((4, 8), torch.float64), ((8, 4), torch.float64))
    ]
    twin: Any = object.__new__(kind)
    vars(twin).update(_disable_adapters=False, merged_adapters=[], _active_adapter=["one"], lora_variant={})
    vars(twin).update(base_layer=torch.cos, lora_dropout={"one": torch.sin}, scaling={"one": _SCALING})
    vars(twin).update(lora_A={"one": _Projection(down)}, lora_B={"one": _Projection(up)})

    def results(y: Tensor) -> list[Tensor]:
        return [y, *torch.autograd.grad(y.square().sum(), leaves)]

    expected = (x.cos() + _linear(_linear(x.double().sin(), down), up) * _SCALING).float()
    for theirs, ours in zip(results(forward(twin, x)), results(expected), strict=True):
        if theirs.dtype is not ours.dtype or not torch.equal(theirs, ours):
            raise Declined("its values or gradients differ from ours")


class _Projection:
    """It is no module, so it draws no random weights, and no global hook sees it."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight)
