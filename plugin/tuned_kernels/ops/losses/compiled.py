"""The fused head under torch.compile: its loop is one operator, since tracing would unroll it for each token count."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tuned_kernels.ops.losses.chunks import Chunks, Needs, wide
from tuned_kernels.ops.losses.formula import Formula


class OpaqueChunks:
    """`Chunks`, for a graph."""

    def __init__(self, formula: Formula, dtype: torch.dtype, *tensors: Any) -> None:
        group = None if formula.group is None else formula.group.group_name
        terms = (formula.label_smoothing, formula.logit_scale, formula.softcap, formula.z_loss)
        self._arguments = (*tensors, dtype, formula.ignore_index, *terms, group)

    def forward(self, needs: Needs, labels: Tensor) -> Any:
        return _chunks(list(needs), labels, None, None, *self._arguments)

    def backward(self, needs: Needs, labels: Tensor, moments: Tensor, upstream: Tensor) -> Any:
        return _chunks(list(needs), labels, moments, upstream, *self._arguments)


@torch.library.custom_op("tuned_kernels::linear_cross_entropy_chunks", mutates_args=())
def _chunks(
    needs: list[bool],
    labels: Tensor,
    moments: Tensor | None,
    upstream: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    group_name: str | None,
) -> list[Tensor]:
    named: Any = group_name
    group = None if named is None else dist.distributed_c10d._resolve_process_group(named)
    formula = Formula(ignore_index, "none", label_smoothing, logit_scale, softcap, z_loss, group)
    with torch.no_grad():
        chunks = Chunks(formula, dtype, x, weight, bias)
        if moments is None or upstream is None:
            return chunks.forward(needs, labels)
        return chunks.backward(needs, labels, moments, upstream)


@_chunks.register_fake
def _(
    needs: Needs, labels: Any, moments: Any, upstream: Any, x: Tensor, weight: Tensor, bias: Any, dtype: Any, *_: Any
) -> list[Tensor]:
    shapes_of = [each for each, needed in zip((x, weight, bias), needs, strict=True) if needed]
    if moments is not None:
        return [each.new_empty(each.shape) for each in shapes_of]
    shapes = [x.shape[:1], (x.shape[0], 2), *(each.shape for each in shapes_of)]
    return [x.new_empty(shape, dtype=wide(dtype)) for shape in shapes]
