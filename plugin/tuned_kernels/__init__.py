"""Tuned Triton kernels for unmodified training scripts, with one choice of configs frozen across ranks.

`enable()` swaps the loss, the norms, rotary embeddings, gated activations and embeddings of PyTorch, Transformers and
Megatron. `ops` has the kernels as functions, and `nn` has layers on them.
"""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuned_kernels import nn, ops
    from tuned_kernels.session import freeze, report, step
    from tuned_kernels.startup import add_arguments, disable, enable, register_patch

__version__ = "0.2.0"
__all__ = ["add_arguments", "disable", "enable", "freeze", "nn", "ops", "register_patch", "report", "step"]


def __getattr__(name: str) -> Any:
    """Names load on first use, so that the launch helper does not pay for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import torch  # noqa: F401  (first, as it may turn the plugin on, which imports the modules below)

    return globals().setdefault(name, _package(name) if name in ("nn", "ops") else _function(name))


def _package(name: str) -> Any:
    from tuned_kernels import requirements

    requirements.require_triton()
    if name == "nn":
        import tuned_kernels.nn
    else:
        import tuned_kernels.ops  # noqa: F401
    return sys.modules[f"{__name__}.{name}"]  # it is no attribute of ours until its import has ended


def _function(name: str) -> Any:
    from tuned_kernels import requirements, startup, without_triton

    if name not in ("freeze", "report", "step"):
        return getattr(startup, name)
    if requirements.triton_problem():
        return getattr(without_triton, name)
    from tuned_kernels import session

    return getattr(session, name)
