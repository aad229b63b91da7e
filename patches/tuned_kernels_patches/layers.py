"""Every built-in patch that swaps a layer, or an optimizer's step."""

import functools

from tuned_kernels.patching.registry import Registry
from tuned_kernels_patches import (
    custom,
    fla,
    live_layers,
    lora,
    megatron,
    owners,
    torch_loss,
    torch_nn,
    torch_optim,
    transformers,
)
from tuned_kernels_patches.transformers import experts
from tuned_kernels_patches.transformers import loss as transformers_loss
from tuned_kernels_patches.transformers.classes import model_classes


def register(registry: Registry) -> None:
    """This imports no framework."""
    live = live_layers.LiveLayers(registry)
    models = transformers.Models(registry, live)
    custom_models = custom.Models(registry)
    for framework in (torch_nn, torch_loss, torch_optim, transformers_loss, experts, lora, megatron, fla):
        framework.register(registry)

    def catch_up() -> None:
        """Bring the models that exist in line, after the patches have been applied or undone."""
        layers = live_layers.every_layer()
        pretrained = [each for each in layers if issubclass(type(each), model_classes())]
        custom_models.search([each for model in pretrained for each in model.modules()], in_transformers=True)
        custom_models.search(layers)
        for model in pretrained:
            models.search(model)
        for layer in layers:
            live.follow_class(layer)

    registry.after_change.append(catch_up)
    registry.more_rows += [live.kept_forwards, models.late_mlps]
    registry.models.append(live.models)
    registry.claims.append(functools.partial(owners.claims, registry))
