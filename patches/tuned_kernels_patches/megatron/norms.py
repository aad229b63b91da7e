"""The norms of Megatron's local spec."""

import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels import nn, ops
from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.norms.call import patch_site
from tuned_kernels.ops.norms.formula import Formula
from tuned_kernels.ops.norms.keys import Activation
from tuned_kernels.ops.norms.layers import Forward
from tuned_kernels.state import current

_REFUSED = ("sequence_parallel", "layernorm_zero_centered_gamma", "persist_layer_norm")
_ACTIVATIONS: dict[Any, Activation] = {F.silu: "silu", F.sigmoid: "sigmoid", torch.sigmoid: "sigmoid"}


class _Norm(torch.nn.Module):
    zero_centered_gamma: bool
    fp32_residual: bool

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            torch.nn.init.constant_(parameter, float(name == "weight" and not self.zero_centered_gamma))


# Megatron reads the names of these two classes. They outlive `disable()`, as a zero-centred weight must.
class RMSNorm(_Norm, nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor, *, gate: Tensor | None = None, activation: Activation = "silu") -> Any:
        zero_centered, out_dtype = self.zero_centered_gamma, _out_dtype(self.fp32_residual, x, self.weight)
        if gate is not None:
            return ops.gated_rms_norm(
                x, gate, self.weight, activation=activation, eps=self.eps, zero_centered=zero_centered
            )
        if zero_centered or out_dtype:
            return ops.rms_norm(x, self.weight, eps=self.eps, zero_centered=zero_centered, out_dtype=out_dtype)
        return super().forward(x)


class LayerNorm(_Norm, nn.LayerNorm):
    def forward(self, input: Tensor) -> Any:
        out_dtype = _out_dtype(self.fp32_residual, input, self.weight)
        if self.zero_centered_gamma or out_dtype:
            return _layer_norm(self, input, out_dtype)
        return super().forward(input)


def _layer_norm(layer: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    zero_centered = layer.zero_centered_gamma
    return ops.layer_norm(x, layer.weight, layer.bias, eps=layer.eps, zero_centered=zero_centered, out_dtype=out_dtype)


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
    @functools.wraps(original)
    def forward(self: Any, input: Tensor) -> Any:
        if len(self.hidden_size) == 1:
            return _layer_norm(self, input, _out_dtype(self.config.fp32_residual_connection, input, self.weight))
        fallback.leave_to_torch("layer_norm", "FusedLayerNorm's hidden_size has several dimensions")
        return original(self, input)

    return forward


def building_without_apex(original: Any) -> Any:
    """`FusedLayerNorm.__init__`, which alone is told that Apex is there. Its forward no longer needs it."""
    names = {**original.__globals__, "HAVE_FUSED_LAYER_NORM": True}
    told = types.FunctionType(original.__code__, names, None, original.__defaults__, original.__closure__)
    return functools.update_wrapper(told, original)


def gating(flat: bool) -> Callable[[Forward], Forward]:
    """The gated delta net's output norm. `flat` is whether the stock method returns two dimensions."""

    def make(original: Forward) -> Forward:
        @functools.wraps(original)
        def apply_gated_norm(self: Any, x: Tensor, gate: Tensor) -> Any:
            if type(self.out_norm) is not RMSNorm or self.act_fn not in _ACTIVATIONS:
                reason = "a gated delta net's norm is not the local spec's RMSNorm, or its gate not silu or sigmoid"
                fallback.leave_to_torch("gated_rms_norm", reason)
                return original(self, x, gate)
            # Through the layer's call, whose hook waits for the weight when Megatron gathers it in the background.
            y = self.out_norm(x, gate=gate.reshape(x.shape), activation=_ACTIVATIONS[self.act_fn])
            return y.view(-1, x.shape[-1]) if flat else y

        return apply_gated_norm

    return make
