"""Find the precisions that a job computes in. Its loss and its weights may be fp32 while its layers run in bf16."""

from typing import Any

import torch

from tuned_kernels.cli.compare.messages import Precision

_BY_DTYPE: dict[torch.dtype, Precision] = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float32: "float32",
    torch.float64: "float64",
}


def of(dtype: torch.dtype) -> set[Precision]:
    return {_BY_DTYPE[dtype]} if dtype in _BY_DTYPE else set()


def leading_to(output: torch.Tensor) -> set[Precision]:
    """Walk autograd's graph, which shows the dtype of each activation, whoever has cast it."""
    found: set[Precision] = set()
    seen: set[Any] = set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
        for activation in node._input_metadata:
            found |= of(activation.dtype)
            if activation.dtype == torch.float32 and activation.device.type == "cuda" and _takes_tf32(node.name()):
                found.add("tf32")
    return found


def _takes_tf32(node_name: str) -> bool:
    backends: Any = torch.backends
    backend = backends.cudnn.conv if "Convolution" in node_name else backends.cuda.matmul
    return bool(backend.fp32_precision == "tf32")
