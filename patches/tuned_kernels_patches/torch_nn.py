"""torch.nn's RMSNorm, LayerNorm, Embedding and EmbeddingBag, and every subclass that calls their forward."""

import functools
from collections.abc import Callable
from typing import Any

from tuned_kernels.ops.bags.layers import embedding_bag_forward
from tuned_kernels.ops.embeddings.layers import embedding_forward
from tuned_kernels.ops.norms.layers import layer_norm_forward, rms_norm_forward
from tuned_kernels.patching.registry import Declined, Registry

Make = Callable[[Any], Any]


def register(registry: Registry) -> None:
    def swap(name: str, target: str, make: Make) -> None:
        registry.register(name, f"torch.nn.modules.{target}.forward", functools.partial(if_stock, make))

    swap("torch.rms_norm", "normalization:RMSNorm", functools.partial(rms_norm_forward, patch="torch.rms_norm"))
    swap("torch.layer_norm", "normalization:LayerNorm", functools.partial(layer_norm_forward, patch="torch.layer_norm"))
    swap("torch.embedding", "sparse:Embedding", embedding_forward)
    swap("torch.embedding_bag", "sparse:EmbeddingBag", embedding_bag_forward)


def if_stock(make: Make, forward: Any) -> Any:
    """Our forward does what torch's does, and would bypass another library's."""
    home = getattr(forward, "__globals__", {}).get("__name__") or type(forward).__module__
    if not home.startswith("torch.nn.modules."):
        raise Declined(f"it keeps the forward that {home} gave it")
    return make(forward)
