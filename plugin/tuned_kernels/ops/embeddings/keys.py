"""The key and config of the embedding's backward."""

from tuned_kernels.tuning.families import Config, Key


class EmbeddingKey(Key, frozen=True, tag="embedding_backward"):
    """`ids`, `grad` and `table` are dtypes."""

    width: int
    ids: str
    grad: str
    table: str
    table_vector: int  # elements that one aligned store puts into any row of the table
    accumulate: bool  # else the table is known to hold zeros


class EmbeddingConfig(Config, frozen=True, tag="embedding"):
    warps: int
    tile_chunks: int
    tile_columns: int
    chunk: int  # a run longer than this is split over programs
    unroll: int
    sort_block: int  # a batch up to this size needs no merge
    fan_in: int
