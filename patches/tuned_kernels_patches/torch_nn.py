"""torch.nn's RMSNorm, LayerNorm, Embedding and EmbeddingBag, and every subclass that calls their forward."""

from tuned_kernels import register_patch
from tuned_kernels.ops import bags, layers
from tuned_kernels.ops.forwards import trying_first


def register() -> None:
    register_patch("torch.rms_norm", "torch.nn.modules.normalization:RMSNorm.forward", layers.rms_norm_forward)
    register_patch("torch.layer_norm", "torch.nn.modules.normalization:LayerNorm.forward", layers.layer_norm_forward)
    register_patch("torch.embedding", "torch.nn.modules.sparse:Embedding.forward", trying_first(layers.embedding))
    register_patch("torch.embedding_bag", "torch.nn.modules.sparse:EmbeddingBag.forward", bags.trying_first)
