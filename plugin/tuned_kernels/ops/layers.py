"""What torch.nn's layers compute, on our kernels. None means that the caller runs the stock forward."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels import torch_internals
from tuned_kernels.ops import embeddings, support
from tuned_kernels.ops.forwards import Forward, trying_first
from tuned_kernels.ops.norm_call import serve
from tuned_kernels.ops.norm_plan import Form
from tuned_kernels.ops.shortcut import Recipe, with_shortcut
from tuned_kernels.tuning.tuner import current

RMS_NORM = Form("rms_norm", "rms")
L2_NORM = Form("l2_norm", "l2")
_LAYER_NORM = Form("layer_norm", "layer")
_FLAGS = frozenset({"eps", "normalized_shape"})
_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps  # torch's, for every dtype that is computed in fp32


def rms_norm_forward(original: Forward) -> Forward:
    """A patch's `make`."""
    return with_shortcut(original, trying_first(_rms_norm)(original), _explain_rms_norm)


def layer_norm_forward(original: Forward) -> Forward:
    """A patch's `make`."""
    return with_shortcut(original, trying_first(_layer_norm)(original), _explain_layer_norm)


def _rms_eps(layer: torch.nn.RMSNorm) -> float:
    return _DEFAULT_RMS_EPS if layer.eps is None else layer.eps


def _rms_norm(layer: torch.nn.RMSNorm, x: Tensor) -> Tensor | None:
    return _norm(RMS_NORM, layer.normalized_shape, x, layer.weight, None, _rms_eps(layer))


def _layer_norm(layer: torch.nn.LayerNorm, x: Tensor) -> Tensor | None:
    return _norm(_LAYER_NORM, layer.normalized_shape, x, layer.weight, layer.bias, layer.eps)


def _norm(
    form: Form, shape: tuple[int, ...], x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | None:
    if len(shape) != 1 or (weight is None and isinstance(x, Tensor) and not (x.ndim and x.size(-1) == shape[0])):
        support.leave_to_torch(form.op, "normalized_shape is not just the input's last dimension")
        return None
    y: Tensor | None = serve(form, x, None, weight, bias, eps, _out_dtype(form, x))
    return y


def _out_dtype(form: Form, x: Tensor) -> torch.dtype | None:
    if not is_dynamo_compiling() and torch_internals.any_autocast() and isinstance(x, Tensor):
        place = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(place) and torch_internals.autocasts_to_fp32(form.op, place):
            return torch.float32
    return None


def _explain_rms_norm(layer: torch.nn.RMSNorm, x: Tensor) -> Recipe | None:
    return _recipe(RMS_NORM, layer, x, None, _rms_eps(layer))


def _explain_layer_norm(layer: torch.nn.LayerNorm, x: Tensor) -> Recipe | None:
    return _recipe(_LAYER_NORM, layer, x, "bias", layer.eps)


def _recipe(form: Form, layer: Any, x: Tensor, bias: str | None, eps: float) -> Recipe | None:
    if len(layer.normalized_shape) != 1 or not vars(layer).keys() >= _FLAGS:
        return None
    return Recipe(form, "weight", bias, eps, _out_dtype(form, x), _FLAGS)


def embedding(layer: torch.nn.Embedding, ids: Tensor, routed: bool = True) -> Tensor | None:
    if reason := support.look_up_obstacle(layer):
        support.leave_to_torch("embedding", reason)
        return None
    if routed and not is_dynamo_compiling() and type(ids) is Tensor:
        tuner, tokens = current(), ids.numel()  # a tensor under torch.jit.trace
        if type(tokens) is int and 0 < tokens <= embeddings.MOST_ROUTED and layer.embedding_dim in tuner.routed_widths:
            tuner.journal.torch_calls["embedding", support.SMALL] += 1
            return None
    weight, padding_idx = layer.weight, layer.padding_idx
    if padding_idx is not None and padding_idx < 0:
        support.leave_to_torch("embedding", "padding_idx was made negative after the layer was built")
        return None
    padding_id = embeddings.NO_PADDING if padding_idx is None else int(padding_idx)
    return embeddings.serve(ids, weight, padding_id, None, routed)
