"""Megatron's activations."""

from collections.abc import Callable


def register(offer: Callable[..., None], has: Callable[[str], bool]) -> None:
    pass
