"""What torch.nn's layers compute, on our kernels. None means that the caller runs the stock forward."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels import torch_internals
from tuned_kernels.ops import embeddings, support
from tuned_kernels.ops.norm_call import serve
from tuned_kernels.ops.norm_plan import Form

RMS_NORM = Form("rms_norm", "rms")
L2_NORM = Form("l2_norm", "l2")
_LAYER_NORM = Form("layer_norm", "layer")
_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps  # torch's, for every dtype that is computed in fp32


def rms_norm(layer: torch.nn.RMSNorm, x: Tensor) -> Tensor | None:
    eps = _DEFAULT_RMS_EPS if layer.eps is None else layer.eps
    return _norm(RMS_NORM, layer.normalized_shape, x, layer.weight, None, eps)


def layer_norm(layer: torch.nn.LayerNorm, x: Tensor) -> Tensor | None:
    return _norm(_LAYER_NORM, layer.normalized_shape, x, layer.weight, layer.bias, layer.eps)


def _norm(
    form: Form, shape: tuple[int, ...], x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | None:
    if len(shape) != 1 or (weight is None and isinstance(x, Tensor) and not (x.ndim and x.size(-1) == shape[0])):
        support.leave_to_torch(form.op, "normalized_shape is not just the input's last dimension")
        return None
    out_dtype = None
    if not is_dynamo_compiling() and torch_internals.any_autocast() and isinstance(x, Tensor):
        place = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(place) and torch_internals.autocasts_to_fp32(form.op, place):
            out_dtype = torch.float32
    y: Tensor | None = serve(form, x, None, weight, bias, eps, out_dtype)
    return y


def embedding(layer: torch.nn.Embedding, ids: Tensor, routed: bool = True) -> Tensor | None:
    if reason := support.look_up_obstacle(layer):
        support.leave_to_torch("embedding", reason)
        return None
    weight, padding_idx = layer.weight, layer.padding_idx
    if padding_idx is not None and padding_idx < 0:
        support.leave_to_torch("embedding", "padding_idx was made negative after the layer was built")
        return None
    padding_id = embeddings.NO_PADDING if padding_idx is None else int(padding_idx)
    return embeddings.serve(ids, weight, padding_id, None, routed)
