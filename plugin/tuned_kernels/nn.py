"""Layers on the tuned kernels. They need no `enable()`, and torch.nn's keep their arguments and state_dict."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.ops.bags import tables
from tuned_kernels.ops.embeddings.layers import embedding_forward
from tuned_kernels.ops.norms.layers import layer_norm_forward, rms_norm_forward

__all__ = ["Embedding", "EmbeddingTables", "LayerNorm", "RMSNorm"]

# TorchScript compiles the stock forward, which is unwrapped here since it may be patched by now.


class RMSNorm(torch.nn.RMSNorm):
    forward = rms_norm_forward(inspect.unwrap(torch.nn.RMSNorm.forward))


class LayerNorm(torch.nn.LayerNorm):
    forward = layer_norm_forward(inspect.unwrap(torch.nn.LayerNorm.forward))


class Embedding(torch.nn.Embedding):
    forward = embedding_forward(inspect.unwrap(torch.nn.Embedding.forward), routed=False)


class EmbeddingTables(torch.nn.Module):
    """Many tables of bags, of the `(rows, width)` in `shapes`, that share their launches forward and backward.

    With an `optimizer`, "sgd" or "rowwise_adagrad", every backward updates the rows that it touches and stores no
    gradient. Gradient accumulation, loss scaling and clipping therefore do not reach the tables.
    """

    def __init__(
        self,
        shapes: Iterable[tuple[int, int]],
        *,
        mode: str = "sum",
        optimizer: str | None = None,
        lr: float = 0.01,
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        checks.choice("optimizer", optimizer, (None, "sgd", "rowwise_adagrad"))
        self.mode, self._optimizer, self.lr, self.eps = mode, optimizer, lr, eps
        shapes = _checked_shapes(shapes)
        self.weights = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)
        if optimizer == "rowwise_adagrad":
            self.state = _RowStates(rows for rows, _ in shapes)

    @property
    def optimizer(self) -> str | None:
        return self._optimizer

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mode":
            checks.choice(name, value, ("sum", "mean"))
        elif name in ("lr", "eps"):
            checks.magnitude(name, value)
        super().__setattr__(name, value)

    def forward(self, ids: Sequence[Tensor], offsets: Sequence[Tensor | None]) -> list[Tensor]:
        """For each table, its ids and where each bag starts in them; or a bag in each row of the ids, and None."""
        return tables.pool_tables(self, ids, offsets)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        fused = f", optimizer={self.optimizer!r}, lr={self.lr}" if self.optimizer else ""
        return f"mode={self.mode!r}{fused}"


def _checked_shapes(shapes: Any) -> list[tuple[int, int]]:
    listed = list(shapes) if isinstance(shapes, Iterable) else []
    if not listed or not all(isinstance(shape, (list, tuple)) and len(shape) == 2 for shape in listed):
        raise ValueError(f"shapes must list the (rows, width) of at least one table, got {shapes!r}")
    for index, (rows, width) in enumerate(listed):
        checks.integer(f"the rows of shapes[{index}]", rows, 1)
        checks.integer(f"the width of shapes[{index}]", width, 1)
    return [(int(rows), int(width)) for rows, width in listed]


class _RowStates(torch.nn.Module):
    """Row-wise Adagrad's sum for each row of each table. In 16 bits it would soon stop growing, so it stays fp32."""

    def __init__(self, rows: Iterable[int]) -> None:
        super().__init__()
        for index, count in enumerate(rows):
            self.register_buffer(str(index), torch.zeros(count, dtype=torch.float32))

    def __getitem__(self, index: int) -> Tensor:
        state: Tensor = getattr(self, str(index))
        return state

    def __setattr__(self, name: str, value: Any) -> None:
        """As `load_state_dict(assign=True)` does."""
        super().__setattr__(name, value.float() if isinstance(value, Tensor) and value.itemsize < 4 else value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_precision(state: Tensor) -> Tensor:
            converted = fn(state)
            return converted if converted.itemsize >= 4 else state.to(converted.device, torch.float32)

        return super()._apply(keeping_precision, recurse)  # type: ignore[no-any-return, no-untyped-call]
