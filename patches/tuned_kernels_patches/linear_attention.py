"""fla's and MindSpeed's `l2norm`, which their `L2Norm` layers and Megatron's gated delta net call.

Some releases make the token count a compile-time constant of that kernel, so freezing its tuner is not enough.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.imports import when_imported
from tuned_kernels.ops import layers
from tuned_kernels.ops.norm_call import compute, serve
from tuned_kernels.registry import Declined
from tuned_kernels.session import offer_patch

_HOMES = {
    "fla.modules.norm.l2norm": "fla.l2_norm",
    "fla.modules.l2norm": "fla.l2_norm",  # before 0.6
    "mindspeed.ops.triton.l2norm": "mindspeed.l2_norm",
    "mindspeed.lite.ops.triton.l2norm": "mindspeed.lite.l2_norm",
}


def register() -> None:
    for module, name in _HOMES.items():
        when_imported(module, functools.partial(_offer, name))


def _offer(name: str, module: ModuleType) -> None:
    offer_patch(name, f"{module.__name__}:l2norm", _make)


def _make(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    parameters = inspect.signature(original).parameters
    if list(parameters) != ["x", "eps", "output_dtype"]:
        raise Declined(f"it takes ({', '.join(parameters)}), where (x, eps, output_dtype) is expected")
    default_eps = parameters["eps"].default

    @functools.wraps(original)
    def l2norm(x: Tensor, eps: float = default_eps, output_dtype: torch.dtype | None = None) -> Any:
        # The compiler gets the plain formula, and not the library's kernel with the token count in it.
        y = (compute if is_dynamo_compiling() else serve)(layers.L2_NORM, x, None, None, None, eps, output_dtype)
        return original(x, eps, output_dtype) if y is None else y

    return l2norm
