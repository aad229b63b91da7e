"""Recognise a forward that computes weight * x / sqrt(mean(x²) + eps), by what it does and not by its name."""

import dis
import inspect
import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.ops import layers, support
from tuned_kernels.ops.forwards import Forward, trying_first
from tuned_kernels.ops.norm_call import serve
from tuned_kernels.registry import Declined

_EPS_NAMES = {"variance_epsilon", "eps"}
# With no other name, a forward cannot communicate, draw random numbers, or branch on a shape or a flag.
# Then it is safe to run on a probe, and what it does there it does for every layer of its class.
_PURE_NAMES = _EPS_NAMES | {
    "torch",
    "weight",
    "dtype",
    "to",
    "float",
    "type_as",
    "pow",
    "mean",
    "rsqrt",
    "float32",
    "float16",
    "bfloat16",
}


def make(original: Forward) -> Forward:
    """A patch's `make`, which declines any other forward."""
    eps_name = _read_code(original)
    out_dtypes = _probe(original, eps_name)

    def rms_norm(layer: Any, x: Tensor) -> Tensor | None:
        weight = layer.weight
        out_dtype, order = None, None
        if isinstance(x, Tensor):
            out_dtype = out_dtypes.get((x.dtype, weight.dtype))
            order = None if is_dynamo_compiling() or x.is_contiguous() else _stored_order(x)
        y: Tensor | None = serve(
            layers.RMS_NORM, x.permute(order) if order else x, None, weight, None, getattr(layer, eps_name), out_dtype
        )
        return y.permute([order.index(axis) for axis in range(x.ndim)]) if order and y is not None else y

    return trying_first(rms_norm)(original)


def _stored_order(x: Tensor) -> list[int] | None:
    """The stock layer's output has its input's order in memory, which a later `view` may rely on."""
    if type(x) is not Tensor or x.is_nested or x.layout is not torch.strided:
        return None
    order = [*sorted(range(x.ndim - 1), key=x.stride, reverse=True), x.ndim - 1]
    return None if order == sorted(order) or 0 in x.stride() else order


def _read_code(forward: Forward) -> str:
    """The name of the forward's eps."""
    if not inspect.isfunction(forward) or hasattr(forward, "__wrapped__") or forward.__closure__:
        raise Declined("its forward is wrapped, or has been replaced by another library")
    code = forward.__code__
    names = set(code.co_names)
    eps_names = names & _EPS_NAMES
    writes = any(each.opname.startswith(("STORE_ATTR", "STORE_GLOBAL")) for each in dis.get_instructions(code))
    if (
        len(inspect.signature(forward).parameters) != 2
        or not names <= _PURE_NAMES
        or len(eps_names) != 1
        or "weight" not in names
        or writes
    ):
        raise Declined("its forward is not a Llama-style RMSNorm")
    return eps_names.pop()


def _probe(forward: Forward, eps_name: str) -> dict[tuple[torch.dtype, torch.dtype], torch.dtype]:
    """The output's dtype for each dtype of the input and the weight: the classes differ in that."""
    generator = torch.Generator().manual_seed(0)
    out_dtypes = {}
    # The number of dimensions varies too, so that a fixed axis cannot pass for the last.
    for (x_dtype, weight_dtype), rows in zip(
        itertools.product(support.FLOATS, repeat=2), itertools.cycle([(3,), (2, 3), (2, 3, 4)]), strict=False
    ):
        x, weight = (
            torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32) for shape in ((*rows, 8), (8,))
        )
        x, weight, eps = x.to(x_dtype), weight.to(weight_dtype), 0.7  # large, so that its place in the formula shows
        try:
            y = forward(SimpleNamespace(weight=weight, **{eps_name: eps}), x.clone())
            exact = torch.rms_norm(x.double(), (8,), weight.double(), eps)
            tolerance = 4 * max(torch.finfo(dtype).eps for dtype in (x_dtype, weight_dtype))
            matches = y.shape == x.shape and torch.allclose(y.double(), exact, rtol=tolerance, atol=1e-6)
        except Exception as error:
            raise Declined(f"its forward fails on a probe: {type(error).__name__}") from error
        if not matches:
            raise Declined("its forward gives other values than a Llama-style RMSNorm")
        out_dtypes[x_dtype, weight_dtype] = y.dtype
    return out_dtypes
