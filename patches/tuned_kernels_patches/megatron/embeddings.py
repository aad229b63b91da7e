"""Megatron's word, position and token-type tables."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.site import Bound
from tuned_kernels.ops.embeddings import op as embeddings
from tuned_kernels.ops.embeddings.layers import Forward, embedding_forward
from tuned_kernels.state import current
from tuned_kernels_patches.megatron import main_grad

_PLAIN_LOOK_UP = {"padding_idx": None, "max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}


class _Table(Tensor):
    """A weight whose look-ups are ours. Any other use of it is an ordinary one, with an ordinary gradient."""

    look_up: Callable[[Tensor], Tensor | None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = None
        if function is F.embedding and kwargs == _PLAIN_LOOK_UP:
            result = args[1].look_up(args[0])
        elif function is Tensor.__getitem__ and isinstance(args[1], Tensor):  # as deterministic mode writes it
            table, rows = args
            result = table.look_up(rows.where(rows >= 0, rows + len(table)))  # a negative index counts from the end
        if result is None:
            result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        return result.as_subclass(Tensor) if isinstance(result, cls) else result


def vocab_parallel(original: Forward) -> Forward:
    """Megatron's forward runs on a twin of the layer with a `_Table`, so the masks and collectives stay its own."""

    @functools.wraps(original)
    def forward(self: Any, input_: Tensor) -> Any:
        weight = self.weight
        if reason := _fallback_reason(self, input_):
            fallback.leave_to_torch("embedding", reason)
            return original(self, input_)
        current().tuner.deterministic |= self.deterministic_mode

        def look_up(rows: Tensor) -> Any:
            if main_grad.suits(input_, weight) and (rows.shape, rows.dtype) == (input_.shape, input_.dtype):
                # For a shard Megatron saves a copy, so its caller may write to `input_` before the backward.
                ids = rows if len(weight) == self.num_embeddings else input_.clone()
                return main_grad.look_up(weight, rows, ids, self.vocab_start_index)
            return embeddings.serve((embeddings.NO_PADDING, None, True), rows, weight)

        table: Any = weight.as_subclass(_Table)
        table.look_up = look_up
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), weight=table)
        return original(twin, input_)

    return forward


def _fallback_reason(layer: Any, ids: Tensor) -> str | None:
    if is_dynamo_compiling():
        return fallback.COMPILED
    if getattr(layer, "gtp_remat_size", 1) > 1:
        return "Megatron gathers the table from several ranks for each look-up"
    return fallback.call_reason(ids, layer.weight)


def _bind_serial(constants: tuple[int, int | None, bool], ids: Tensor, weight: Tensor) -> Bound | str:
    dense = embeddings.bind(constants, ids, weight)
    if isinstance(dense, str) or constants[0] != embeddings.NO_PADDING:
        return dense
    return lambda ids, weight: (
        main_grad.look_up(weight, ids, ids, 0) if main_grad.suits(ids, weight) else dense(ids, weight)
    )


class Embedding(torch.nn.Embedding):
    forward = embedding_forward(inspect.unwrap(torch.nn.Embedding.forward), _bind_serial)


def building_serial_tables(original: Callable[..., None]) -> Callable[..., None]:
    """`LanguageModelEmbedding.__init__`, whose position and token-type tables are torch.nn's."""

    @functools.wraps(original)
    def __init__(self: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for table in self.children():
            if type(table) is torch.nn.Embedding:
                table.__class__ = Embedding

    return __init__
