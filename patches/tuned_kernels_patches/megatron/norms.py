"""The norms of Megatron's local spec."""

import copy
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.norms.call import compute, on_torch, patch_site
from tuned_kernels.ops.norms.formula import Formula
from tuned_kernels.ops.norms.layers import Forward, layer_norm_forward, rms_norm_forward
from tuned_kernels.state import current

_REFUSED = ("sequence_parallel", "layernorm_zero_centered_gamma", "persist_layer_norm")
_rms_norm = rms_norm_forward(inspect.unwrap(torch.nn.RMSNorm.forward), "megatron.norm")
_layer_norm = layer_norm_forward(inspect.unwrap(torch.nn.LayerNorm.forward), "megatron.norm")


class _Norm(torch.nn.Module):
    zero_centered_gamma: bool
    fp32_residual: bool

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            torch.nn.init.constant_(parameter, float(name == "weight" and not self.zero_centered_gamma))


# Megatron reads the names of these two classes. They outlive `disable()`, as a zero-centred weight must.
class RMSNorm(_Norm, torch.nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Any:
        if self.zero_centered_gamma or self.fp32_residual:
            out_dtype = _out_dtype(self.fp32_residual, x, weight := self.weight)
            return compute(Formula("rms_norm", "rms", self.eps, out_dtype, self.zero_centered_gamma), x, weight)
        return _rms_norm(self, x)


class LayerNorm(_Norm, torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Any:
        if self.zero_centered_gamma or self.fp32_residual:
            return compute(*_layer_norm_call(self, input, self.fp32_residual))
        return _layer_norm(self, input)


def _layer_norm_call(layer: Any, x: Tensor, fp32_residual: bool) -> tuple[Formula, Tensor, Tensor, Tensor]:
    out_dtype = _out_dtype(fp32_residual, x, weight := layer.weight)
    return Formula("layer_norm", "layer", layer.eps, out_dtype, layer.zero_centered_gamma), x, weight, layer.bias


def _out_dtype(fp32_residual: bool, x: Tensor, weight: Tensor) -> torch.dtype | None:
    """The linear layer after the norm cannot take the residual stream's dtype."""
    return weight.dtype if fp32_residual and x.dtype is not weight.dtype else None


def building(original: Callable[..., Any]) -> Callable[..., Any]:
    """`WrappedTorchNorm.__new__`: Megatron builds its layer as if nothing were refused, and that layer becomes ours."""

    @functools.wraps(original)
    def __new__(cls: type, config: Any, hidden_size: int, eps: float = 1e-5, *args: Any, **kwargs: Any) -> Any:
        current().tuner.deterministic |= config.deterministic_mode
        if config.normalization == "L2Norm":  # for which it asks torch for a class that torch does not have
            return sys.modules[original.__module__].L2Norm(hidden_size, eps)
        allowed = copy.copy(config)
        vars(allowed).update(dict.fromkeys(_REFUSED, False))
        layer = original(cls, allowed, hidden_size, eps, *args, **kwargs)
        ours = {torch.nn.RMSNorm: RMSNorm, torch.nn.LayerNorm: LayerNorm}.get(type(layer))
        if ours is None:
            current().journal.warn(f"patch megatron.norm leaves a {type(layer).__qualname__} alone")
            return original(cls, config, hidden_size, eps, *args, **kwargs)
        layer.__class__ = ours
        layer.zero_centered_gamma = config.layernorm_zero_centered_gamma
        layer.fp32_residual = config.fp32_residual_connection
        layer.reset_parameters()
        for parameter in layer.parameters():
            parameter.sequence_parallel = config.sequence_parallel  # or the ranks never sum its gradient
        return layer

    return __new__


def l2_norm(original: Forward) -> Forward:
    """In spite of its name, it divides by the root of the mean square."""
    serve = patch_site("rms_norm", "megatron.l2_norm").call

    @functools.wraps(original)
    def forward(self: Any, x: Tensor) -> Any:
        y = serve(Formula("rms_norm", "rms", self.eps), x)
        return original(self, x) if y is None else y

    return forward


def fused_layer_norm(original: Forward) -> Forward:
    serve = patch_site("layer_norm", "megatron.fused_layer_norm").call

    @functools.wraps(original)
    def forward(self: Any, input: Tensor) -> Any:
        if len(self.hidden_size) != 1:
            fallback.leave_to_torch("layer_norm", "FusedLayerNorm's hidden_size has several dimensions")
            return original(self, input)
        formula, *operands = _layer_norm_call(self, input, self.config.fp32_residual_connection)
        y = serve(formula, *operands)
        return on_torch(formula, *operands) if y is None else y  # the stock forward needs Apex

    return forward


def building_without_apex(original: Any) -> Any:
    """`FusedLayerNorm.__init__`, which alone is told that Apex is there. Its forward no longer needs it."""
    names = {**original.__globals__, "HAVE_FUSED_LAYER_NORM": True}
    told = types.FunctionType(original.__code__, names, None, original.__defaults__, original.__closure__)
    return functools.update_wrapper(told, original)


def enabling_batch_invariance(original: Callable[..., Any]) -> Callable[..., Any]:
    """Once that mode has been on, neither the size of a call nor a timing decides which kernel takes it."""

    def follow() -> None:
        if original.__globals__["is_batch_invariant_mode_enabled"]():
            current().configure(routing=dataclasses.replace(current().routing, batch_invariant=True))
            current().tuner.deterministic = True

    @functools.wraps(original)
    def enable_batch_invariant_mode(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        follow()

    follow()
    return enable_batch_invariant_mode
