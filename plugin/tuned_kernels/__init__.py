"""Tuned Triton norms and embedding backward for unmodified training scripts, frozen across ranks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuned_kernels import nn, ops
    from tuned_kernels.flags import add_arguments
    from tuned_kernels.session import disable, enable, freeze, register_patch, report, step

__all__ = ["add_arguments", "disable", "enable", "freeze", "nn", "ops", "register_patch", "report", "step"]


def __getattr__(name: str) -> Any:
    """Names load on first use, so that the launch helper does not pay for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("torch")  # first, as it may turn the plugin on, which imports the modules below
    if name in ("nn", "ops"):
        return importlib.import_module(f"{__name__}.{name}")
    home = "flags" if name == "add_arguments" else "session"
    return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{home}"), name))
