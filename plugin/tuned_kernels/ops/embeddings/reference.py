"""The embedding's backward in plain PyTorch, which serves what no kernel takes, and checks the tuner's candidates."""

import torch
from torch import Tensor

from tuned_kernels.ops.embeddings.keys import EmbeddingKey


def backward(key: EmbeddingKey, table: Tensor, ids: Tensor, grad: Tensor, first_id: int, padding_id: int) -> Tensor:
    """What `EmbeddingBackward.run` does, in operators that autograd can follow."""
    sums = embedding_sums(ids, grad, table.shape[0], first_id, padding_id)
    return table.add_(sums) if key.accumulate else sums.to(table.dtype)


def embedding_sums(ids: Tensor, grad: Tensor, table_rows: int, first_id: int, padding_id: int) -> Tensor:
    """The dense gradient of a table, in at least fp32. Ids that the table does not hold add nothing."""
    ids = ids.reshape(-1).long()
    rows = torch.where(
        (ids >= first_id) & (ids - first_id < table_rows) & (ids != padding_id), ids - first_id, table_rows
    )
    grad = grad.reshape(ids.numel(), grad.shape[-1]).to(torch.promote_types(grad.dtype, torch.float32))
    if not grad.shape[1]:  # the CUDA operator faults on a width of 0
        return grad.new_zeros(table_rows, 0)
    sums: Tensor = torch.ops.aten.embedding_dense_backward(grad, rows, table_rows + 1, table_rows, False)
    return sums[:table_rows]
