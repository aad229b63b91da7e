"""fla's and MindSpeed's `l2norm`, which their `L2Norm` layers and Megatron's gated delta net call.

Some releases make the token count a compile-time constant of that kernel, so freezing its tuner is not enough.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.ops.norms.call import compute, patch_site
from tuned_kernels.ops.norms.formula import Formula
from tuned_kernels.patching.registry import Declined, Registry

_HOMES = {
    "fla.modules.norm.l2norm": "fla.l2_norm",
    "fla.modules.l2norm": "fla.l2_norm",  # before 0.6
    "mindspeed.ops.triton.l2norm": "mindspeed.l2_norm",
    "mindspeed.lite.ops.triton.l2norm": "mindspeed.lite.l2_norm",
}


def register(registry: Registry) -> None:
    for module, name in _HOMES.items():
        registry.offer_once_imported(name, f"{module}:l2norm", functools.partial(_make, name))


def _make(patch: str, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    parameters = inspect.signature(original).parameters
    if list(parameters) != ["x", "eps", "output_dtype"]:
        raise Declined(f"it takes ({', '.join(parameters)}), where (x, eps, output_dtype) is expected")
    default_eps = parameters["eps"].default
    serve = patch_site("l2_norm", patch).call

    @functools.wraps(original)
    def l2norm(x: Tensor, eps: float = default_eps, output_dtype: torch.dtype | None = None) -> Any:
        # The compiler gets the plain formula, and not the library's kernel with the token count in it.
        y = (compute if is_dynamo_compiling() else serve)(Formula("l2_norm", "l2", eps, output_dtype), x)
        return original(x, eps, output_dtype) if y is None else y

    return l2norm
