"""Which calls a kernel can take, and the count of those that go to PyTorch."""

from typing import Any

import torch

from tuned_kernels import torch_internals
from tuned_kernels.launchers import device
from tuned_kernels.launchers.layout import dtype_name
from tuned_kernels.tuning.tuner import current

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
UNBUILT = "its kernel cannot be built"
EMPTY = "the batch is empty"
NESTED = "an argument is nested or sparse"
SMALL = "the call is too small to pay for a launch (route: auto)"
COMPILED = "torch.compile fuses the plain formula (counted once for each trace)"
PLAIN = (torch.Tensor, torch.nn.Parameter)


def obstacle(*tensors: Any) -> str | None:
    """Why no kernel can be launched on these at this moment, whatever their shapes and dtypes."""
    if tensors[0] is None:
        return "the input is None"
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in PLAIN:
                return f"an argument is a {type(tensor).__name__}"
            if tensor.is_nested or tensor.layout is not torch.strided:
                return NESTED
    return torch_internals.interception()


def eager_obstacle(*tensors: Any) -> str | None:
    """For the ops that leave every compiled call to PyTorch."""
    return COMPILED if torch.compiler.is_dynamo_compiling() else obstacle(*tensors)


def look_up_obstacle(layer: torch.nn.Embedding | torch.nn.EmbeddingBag) -> str | None:
    if layer.max_norm is not None or layer.sparse or layer.scale_grad_by_freq:
        return "the layer has max_norm, sparse or scale_grad_by_freq"
    return None


def unsupported(place: torch.device, *dtypes: torch.dtype | None) -> str | None:
    if not device.has_kernels(place):
        return "there is no GPU" if device.backend() == "torch" else f"the tensors are on {place.type}"
    return next((f"{dtype_name(dtype)} has no kernel" for dtype in dtypes if dtype and dtype not in FLOATS), None)


def backward_obstacle(*gradients: torch.Tensor | None) -> str | None:
    if torch.compiler.is_dynamo_compiling():
        return COMPILED
    if torch.is_grad_enabled():
        return "a backward is itself differentiated"
    for gradient in gradients:
        if gradient is not None and (type(gradient) not in PLAIN or not torch_internals.has_storage(gradient)):
            return "a backward got a gradient that is not a plain tensor"
    return torch_internals.interception()


def leave_to_torch(op: str, reason: str) -> None:
    """Count a call that no kernel takes."""
    if torch.compiler.is_dynamo_compiling():
        _count_while_tracing(op)
    else:
        current().journal.torch_calls[op, reason] += 1


@torch_internals.run_while_tracing
def _count_while_tracing(op: str) -> None:
    """A count inside the graph would be a side effect, and each new value a recompile."""
    current().journal.torch_calls[op, COMPILED] += 1
