"""The reasons why a call goes to PyTorch, and the count of such calls."""

from typing import Any

import torch

from tuned_kernels.runtime import device, modes, torch_internals
from tuned_kernels.runtime.layout import dtype_name
from tuned_kernels.state import current

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
EMPTY = "the batch is empty"
NESTED = "an argument is nested or sparse"
DTENSOR = "an argument is a DTensor"
UNALIGNED = "the bits of a row that starts unaligned would depend on its place in the batch"
CHANGED = "a saved tensor came back with another dtype, device or shape"
SMALL = "the call is too small to pay for a launch (route: auto)"
FUSED = "it is swapped for PyTorch's fused operator"
# Inductor fuses a formula with its neighbours. On an H100 our norms as opaque operators in its graph are no quicker.
COMPILED = "torch.compile fuses the plain formula (counted once for each trace)"
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def tensor_reason(*tensors: Any, also: tuple[type, ...] = ()) -> str | None:
    """Why no kernel can read these, whatever their shapes and dtypes. `also` has the subclasses that are allowed."""
    if tensors[0] is None:
        return "the input is None"
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in (*_PLAIN, *also):
                return f"an argument is a {type(tensor).__name__}"
            if tensor.is_nested or tensor.layout is not torch.strided:
                return NESTED
            if not torch_internals.holds_its_values(tensor):
                return "an argument does not hold its values in memory: it is negated lazily, batched or all zeros"
    return None


def call_reason(*tensors: Any) -> str | None:
    """Why no kernel can be launched on these at this moment. A call site asks this for itself."""
    return COMPILED if torch.compiler.is_dynamo_compiling() else modes.interception() or tensor_reason(*tensors)


def backward_reason(*tensors: Any) -> str | None:
    if torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling():
        return "a backward is itself differentiated"
    given = [each for each in tensors if each is not None]
    return call_reason(*given) if given else None


def support_reason(place: torch.device, *dtypes: torch.dtype | None) -> str | None:
    if not device.has_kernels(place):
        return "there is no GPU" if device.backend() == "torch" else f"the tensors are on {place.type}"
    return next((f"{dtype_name(dtype)} has no kernel" for dtype in dtypes if dtype and dtype not in FLOATS), None)


def replacement_reason(functional: Any, *operators: Any) -> str | None:
    """A stock layer calls a function of `torch.nn.functional`, and that its operators. A script may replace any."""
    is_stock = getattr(functional, "__globals__", None) is vars(torch.nn.functional)
    if is_stock and all(map(torch_internals.is_operator, operators)):
        return None
    return "the function of PyTorch's that the stock layer calls has been replaced"


def leave_to_torch(op: str, reason: str) -> None:
    """Count a call that no kernel takes."""
    if torch.compiler.is_dynamo_compiling():
        _count_while_tracing(op)
    else:
        current().journal.calls[op, reason] += 1


def decline(op: str, reason: str, *_: Any) -> None:
    """`leave_to_torch` for a cause that may be gone when a checkpoint recomputes, as a replaced function may be."""
    if torch.is_grad_enabled() and modes.saved_tensor_hooks(False):
        modes.interception(reason)
    leave_to_torch(op, reason)


@torch_internals.run_while_tracing
def _count_while_tracing(op: str) -> None:
    """A count inside the graph would be a side effect, and each new value a recompile."""
    current().journal.calls[op, COMPILED] += 1
