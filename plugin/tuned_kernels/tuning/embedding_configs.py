"""The configs worth timing for the embedding backward, best guess first."""

from triton import next_power_of_2

from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import EmbeddingConfig, EmbeddingKey


def embedding_configs(key: EmbeddingKey, device: Device) -> list[EmbeddingConfig]:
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
