"""Megatron's eager rotary. Packed sequences and context parallelism pick their angles and call the same function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import CallSite
from tuned_kernels.ops.rope.call import bind
from tuned_kernels.ops.rope.formula import OP, Formula
from tuned_kernels.patching.registry import Declined

# The options of all releases. `multi_latent_attention` is the older name of `mla_rotary_interleaved`.
_OPTIONS = {
    "rotary_interleaved",
    "multi_latent_attention",
    "mla_rotary_interleaved",
    "mla_output_remove_interleaving",
    "mscale",
    "inverse",
}


def register(offer: Callable[..., None], has: Callable[[str], bool]) -> None:
    offer("rotary", "models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd", rotating)


def rotating(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    parameters = inspect.signature(original).parameters
    names = list(parameters)[2:]
    if list(parameters)[:2] != ["t", "freqs"] or not _OPTIONS.issuperset(names):
        raise Declined(f"it has arguments whose meaning is not known: {', '.join(parameters)}")
    defaults = {name: parameters[name].default for name in names}
    serve = CallSite(OP, bind).call

    @functools.wraps(original)
    def apply_rotary(t: Tensor, freqs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        options = {**defaults, **given}
        is_valid = len(given) == len(args) + len(kwargs) and len(options) == len(names)
        formula = _formula(options) if is_valid else "the arguments do not fit Megatron's function"
        if isinstance(formula, str):
            leave_to_torch(OP, formula)
        elif results := serve(formula, t, None, *_tables(freqs, options.get("mscale", 1.0), t.dtype)):
            return results[0]  # type: ignore[no-any-return]
        return original(t, freqs, *args, **kwargs)

    return apply_rotary


def _formula(options: dict[str, Any]) -> Formula | str:
    """The result is contiguous, as that of Megatron's last `cat` is."""
    latent, reverse = options.get("multi_latent_attention"), bool(options.get("inverse"))
    if "mla_rotary_interleaved" in options:
        if latent is not None:
            return "multi_latent_attention is deprecated, and Megatron's own function says so"
        latent = options["mla_rotary_interleaved"]
    if options.get("rotary_interleaved"):
        if latent:
            return "both kinds of interleaving are on"
        return Formula("interleaved", "interleaved", "interleaved", reverse, contiguous=True)
    if latent and options.get("mla_output_remove_interleaving"):
        return Formula("interleaved", "interleaved", "halves", reverse, contiguous=True)
    return Formula("interleaved" if latent else "halves", "halves", "halves", reverse, contiguous=True)


def _tables(freqs: Tensor, scale: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rounded as Megatron rounds them. Each layer saves its own, so wider ones would cost memory."""
    cos, sin = freqs.cos(), freqs.sin()
    if isinstance(scale, Tensor) or scale != 1:
        cos, sin = cos * scale, sin * scale
    return cos.to(dtype), sin.to(dtype)
