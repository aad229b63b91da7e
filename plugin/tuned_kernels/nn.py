"""Layers on the tuned kernels. They need no `enable()`, and torch.nn's keep their arguments and state_dict."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.ops.bags import tables
from tuned_kernels.ops.bags.batches import Step
from tuned_kernels.ops.embeddings.layers import embedding_forward
from tuned_kernels.ops.losses.layers import cross_entropy_forward
from tuned_kernels.ops.norms.layers import layer_norm_forward, rms_norm_forward

__all__ = ["CrossEntropyLoss", "Embedding", "EmbeddingTables", "LayerNorm", "RMSNorm"]

# The square of a smaller gradient underflows in fp32, so with a smaller eps Adagrad could divide by zero.
_LEAST_EPS = 2.0**-63

# TorchScript compiles the stock forward, which is unwrapped here since it may be patched by now.


class RMSNorm(torch.nn.RMSNorm):
    forward = rms_norm_forward(inspect.unwrap(torch.nn.RMSNorm.forward))


class LayerNorm(torch.nn.LayerNorm):
    forward = layer_norm_forward(inspect.unwrap(torch.nn.LayerNorm.forward))


class Embedding(torch.nn.Embedding):
    forward = embedding_forward(inspect.unwrap(torch.nn.Embedding.forward), routed=False)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    forward = cross_entropy_forward(inspect.unwrap(torch.nn.CrossEntropyLoss.forward))


class EmbeddingTables(torch.nn.Module):
    """Many tables of bags, of the `(rows, width)` in `shapes`, that share their launches forward and backward.

    With an `optimizer`, "sgd" or "rowwise_adagrad", every backward in training updates the rows that it touches and
    stores no gradient. Gradient accumulation, loss scaling and clipping therefore do not reach the tables.
    """

    fused: "_FusedStep"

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
        self.mode, self._optimizer = mode, optimizer
        shapes = _checked_shapes(shapes)
        self.weights = _Tables(torch.randn(shape) for shape in shapes)
        if optimizer == "rowwise_adagrad":
            self.state = _RowStates(rows for rows, _ in shapes)
        self._add_fused(lr, eps)

    @property
    def optimizer(self) -> str | None:
        return self._optimizer

    lr = property(lambda self: self.fused.lr, lambda self, lr: self.fused.set_rates(lr, self.eps))
    eps = property(lambda self: self.fused.eps, lambda self, eps: self.fused.set_rates(self.lr, eps))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mode":
            checks.choice(name, value, ("sum", "mean"))
        super().__setattr__(name, value)

    def _add_fused(self, lr: float, eps: float) -> None:
        """With no optimizer it is not a submodule, so that the state_dict holds only the tables."""
        (self._modules if self.optimizer else vars(self))["fused"] = _FusedStep(lr, eps)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "lr" in state:  # as the first release pickled it
            self._add_fused(vars(self).pop("lr"), vars(self).pop("eps"))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if not self.optimizer:  # it may serve the tables that SGD trained
            state_dict.pop(f"{prefix}fused._extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def reset_parameters(self) -> None:
        """Draw the tables anew, and make the optimizer begin again with the present lr and eps."""
        _Tables.reset_parameters(self.weights)
        self.fused.reset_parameters()
        if self.optimizer == "rowwise_adagrad":
            self.state.reset_parameters()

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


class _Tables(torch.nn.ParameterList):
    def reset_parameters(self) -> None:
        """Code that fills a meta model module by module calls this on the module that holds the tensors."""
        for table in self:
            torch.nn.init.normal_(table)


class _FusedStep(torch.nn.Module):
    """The optimizer's lr and eps, and the seed of its rounding, which each step of a 16-bit table advances.

    The kernels read them from tensors that change in place, so a CUDA graph follows them. Those are not buffers, which
    casts would round and DDP would broadcast. The state_dict holds the three numbers in one float64 tensor.
    """

    def __init__(self, lr: float, eps: float) -> None:
        super().__init__()
        self.rates, self.seed = torch.empty(2, dtype=torch.float32), torch.tensor(_first_seed())
        self.set_rates(lr, eps)

    def set_rates(self, lr: float, eps: float) -> None:
        checks.magnitude("lr", lr)
        checks.magnitude("eps", eps)
        self.lr, self.eps = lr, eps
        self.rates[0].fill_(float(lr))
        self.rates[1].fill_(max(float(eps), _LEAST_EPS))

    def reset_parameters(self) -> None:
        self.seed.fill_(_first_seed())

    def step_for(self, group: Sequence[Tensor], states: Sequence[Tensor] | None) -> Step:
        place = group[0].device
        return Step(
            group, states, float(self.lr), max(float(self.eps), _LEAST_EPS), self.rates.to(place), self.seed.to(place)
        )

    def move_to(self, place: torch.device) -> None:
        if place == self.seed.device:
            return
        if place.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"the tables were put on {place} without their layer, whose lr a CUDA graph could then not follow. "
                "Call .to(device) on the EmbeddingTables, or run one step, before the capture."
            )
        seed = _first_seed() if self.seed.is_meta else int(self.seed)
        self.rates, self.seed = torch.empty_like(self.rates, device=place), torch.full((), seed, device=place)
        self.set_rates(self.lr, self.eps)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.move_to(fn(torch.empty_like(self.seed)).device)
        return self

    def get_extra_state(self) -> Tensor:
        seed = _first_seed() if self.seed.is_meta else int(self.seed)
        return torch.tensor([self.lr, self.eps, seed], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        lr, eps, seed = state.tolist()
        if self.seed.is_meta:  # the tables are being assigned, and the first step follows them
            self.move_to(torch.device("cpu"))
        self.set_rates(lr, eps)
        self.seed.fill_(int(min(seed, 2**53)))  # it is infinite in a checkpoint that was cast to fp16

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A checkpoint that lacks the three numbers leaves them as they are."""
        if f"{prefix}_extra_state" in state_dict:
            super()._load_from_state_dict(state_dict, prefix, *args)


def _first_seed() -> int:
    """It follows from torch's seed and draws nothing. Seeds that are close give ones that are far apart."""
    return torch.initial_seed() * 0x9E3779B1 % 2**31


class _RowStates(torch.nn.Module):
    """Row-wise Adagrad's sum for each row of each table. In 16 bits it would soon stop growing, so it stays fp32."""

    def __init__(self, rows: Iterable[int]) -> None:
        super().__init__()
        for index, count in enumerate(rows):
            self.register_buffer(str(index), torch.zeros(count, dtype=torch.float32))

    def reset_parameters(self) -> None:
        for state in self.buffers():
            state.zero_()

    def __getitem__(self, index: int) -> Tensor:
        state: Tensor = getattr(self, str(index))
        return state

    def __setattr__(self, name: str, value: Any) -> None:
        """As `load_state_dict(assign=True)` does."""
        super().__setattr__(name, value.float() if isinstance(value, Tensor) and value.itemsize < 4 else value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_precision(state: Tensor) -> Tensor:
            converted = fn(state).zero_() if state.is_meta else fn(state)  # a checkpoint may hold only the tables
            return converted if converted.itemsize >= 4 else state.to(converted.device, torch.float32)

        return super()._apply(keeping_precision, recurse)  # type: ignore[no-any-return, no-untyped-call]
