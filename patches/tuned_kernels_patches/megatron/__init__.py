"""Megatron's seams, and where each release keeps them."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tuned_kernels import session
from tuned_kernels.patching.imports import when_imported
from tuned_kernels.patching.registry import Declined, Registry


def register(registry: Registry) -> None:
    when_imported("megatron.core", functools.partial(_register_core, registry))
    train_step = ("megatron.train_step", "megatron.training.training:train_step", _stepping)
    when_imported("megatron.training", lambda _: registry.offer(*train_step))


def _register_core(registry: Registry, core: ModuleType) -> None:
    # Not earlier, so that a job without Megatron does not pay for their import.
    from tuned_kernels_patches.megatron import activations, embeddings, freeze, loss, norms, rotary

    def has(module: str) -> bool:
        """Without importing it."""
        return Path(core.__path__[0], *module.split(".")).with_suffix(".py").exists()

    def offer(name: str, target: str, make: Callable[[Any], Any]) -> None:
        registry.offer(f"megatron.{name}", f"megatron.core.{target}", make)

    torch_norm = "ops.norm.torch_norm" if has("ops.norm.torch_norm") else "transformer.torch_norm"
    offer("norm", f"{torch_norm}:WrappedTorchNorm.__new__", norms.building)
    offer("l2_norm", f"{torch_norm}:L2Norm.forward", norms.l2_norm)

    fused = "ops.norm.fused_layer_norm" if has("ops.norm.fused_layer_norm") else "fusions.fused_layer_norm"
    offer("fused_layer_norm", f"{fused}:FusedLayerNorm.forward", norms.fused_layer_norm)
    offer("fused_layer_norm.no_apex", f"{fused}:FusedLayerNorm.__init__", norms.building_without_apex)

    invariance = "transformer.custom_layers.batch_invariant_kernels:enable_batch_invariant_mode"
    offer("batch_invariant", invariance, norms.enabling_batch_invariance)

    offer("embedding", "tensor_parallel.layers:VocabParallelEmbedding.forward", embeddings.vocab_parallel)
    rotary.register(offer, has)
    activations.register(offer, has)
    offer(
        "position_embedding",
        "models.common.embeddings.language_model_embedding:LanguageModelEmbedding.__init__",
        embeddings.building_serial_tables,
    )
    loss.register(offer, has)
    offer("transformer_engine", "extensions.transformer_engine:TENorm", _left_alone)
    freeze.register(offer, has)


def _left_alone(_: Any) -> None:
    raise Declined("Transformer Engine's modules keep their own norms, most of them fused into its linear layers")


def _stepping(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def train_step(*args: Any, **kwargs: Any) -> Any:
        with session.whole_step():
            return original(*args, **kwargs)

    return train_step
