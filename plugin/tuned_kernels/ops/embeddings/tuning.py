"""What tuning knows of the embedding's backward: its candidates, its trial and its record."""

import torch
from torch import Tensor
from triton import next_power_of_2

from tuned_kernels.ops.embeddings import op, reference
from tuned_kernels.ops.embeddings.keys import EmbeddingConfig, EmbeddingKey
from tuned_kernels.ops.embeddings.launch import EmbeddingBackward
from tuned_kernels.runtime.device import Device
from tuned_kernels.tuning.families import Family, Tunable
from tuned_kernels.tuning.trials import INPUT_BYTES, Random, Trial


def _candidates(key: EmbeddingKey, device: Device) -> list[EmbeddingConfig]:
    if device.interpreted:
        columns = min(next_power_of_2(key.width), 2**13)
        return [EmbeddingConfig(1, min(2**15 // columns, 256), columns, chunk, 4, 256, 4) for chunk in (8, 12)]

    def config(
        threads: int, chunk: int = 32, unroll: int = 8, sort_block: int = 256, fan_in: int = 16
    ) -> EmbeddingConfig:
        # Four columns for a thread are one fp32 store. Narrow tables fill the program with several chunks instead.
        columns = min(4 * threads, next_power_of_2(key.width))
        warps = max(threads // device.warp_size, 1)
        return EmbeddingConfig(warps, min(4 * threads // columns, threads), columns, chunk, unroll, sort_block, fan_in)

    # A chunk under 24 entries would need partial sums of over a fifth of the gradient's size.
    return [
        config(64),
        config(128, unroll=4),
        config(32, chunk=24),
        config(64, fan_in=8),
        config(64, sort_block=128, fan_in=32),
    ]


def _trial(key: EmbeddingKey, device: Device, tokens: int | None) -> Trial:
    random = Random(device)
    tokens = tokens or (40 if device.interpreted else min(max(INPUT_BYTES // (key.width * 4), 1), 2**14))
    table = torch.zeros((tokens, key.width), dtype=getattr(torch, key.table), device=device.place)
    batches = [
        (random.skewed_ids(key.ids, tokens, tokens), random.normal(key.grad, tokens, key.width)) for _ in range(2)
    ]
    return Trial([(table, *batch, 0, -1) for batch in batches], lambda: (torch.zeros_like(table), *batches[0], 0, -1))


def _moved_bytes(_: Tensor, table: Tensor, ids: Tensor, grad: Tensor, *bounds: int) -> int:
    """It touches at most one row of the table for each token."""
    return grad.nbytes + min(grad.numel(), table.numel()) * table.itemsize


def _rehearse(width: int, weights: torch.dtype, activations: torch.dtype, place: torch.device) -> None:
    ids = torch.zeros(1, dtype=torch.int64, device=place)
    rows = torch.nn.Embedding(1, width, device=place, dtype=weights)(ids).detach()
    for main_grad in (torch.float32, weights):  # as Megatron keeps the table's gradient
        op.embedding_backward_(torch.zeros(1, width, device=place, dtype=main_grad), ids, rows)


FAMILY = Family(
    name="embeddings",
    ops=("embedding", "embedding_backward_"),
    tunables=(
        Tunable(
            key=EmbeddingKey,
            config=EmbeddingConfig,
            examples={"embedding backward": EmbeddingKey(1024, "int64", "bfloat16", "float32", 4, accumulate=True)},
            candidates=_candidates,
            variants=EmbeddingBackward.variants,
            launcher=EmbeddingBackward,
            reference=reference.backward,
            trial=_trial,
            moved_bytes=_moved_bytes,
        ),
    ),
    rehearse=_rehearse,
)
