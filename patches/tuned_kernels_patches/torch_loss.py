"""torch.nn's CrossEntropyLoss."""

from tuned_kernels.patching.registry import Registry


def register(registry: Registry) -> None:
    pass
