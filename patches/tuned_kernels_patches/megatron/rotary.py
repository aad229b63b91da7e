"""Megatron's eager rotary. Packed sequences and context parallelism pick their angles and call the same function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch import checks
from tuned_kernels.dispatch.site import Bound, CallSite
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
    signature = inspect.signature(original)
    names = list(signature.parameters)
    if names[:2] != ["t", "freqs"] or not _OPTIONS.issuperset(names[2:]):
        raise Declined(f"it has arguments whose meaning is not known: {', '.join(names)}")
    serve = CallSite(OP, functools.partial(_bind, signature)).call

    @functools.wraps(original)
    def apply_rotary(t: Tensor, freqs: Tensor, *args: Any, **kwargs: Any) -> Any:
        y = serve((args, tuple(kwargs.items())), t, freqs)
        return original(t, freqs, *args, **kwargs) if y is None else y

    return apply_rotary


def _bind(signature: inspect.Signature, arguments: tuple[Any, Any], t: Tensor, freqs: Tensor) -> Bound | str:
    given = signature.bind(t, freqs, *arguments[0], **dict(arguments[1]))
    given.apply_defaults()
    scale, formula = given.arguments.get("mscale", 1.0), _formula(given.arguments)
    if isinstance(formula, str):
        return formula
    if not isinstance(scale, int | float):
        return "mscale is not a number"
    table = checks.floating("freqs", freqs).new_empty(freqs.shape[-1:], dtype=checks.floating("t", t).dtype)
    turn = bind(formula, t, None, table, table.requires_grad_(freqs.requires_grad))
    if isinstance(turn, str):
        return turn

    def call(t: Tensor, freqs: Tensor) -> Any:
        cos, sin = torch.cos(freqs), torch.sin(freqs)
        if scale != 1:
            cos, sin = cos * scale, sin * scale
        # Rounded as Megatron rounds them. Each layer saves its own tables, so wider ones would cost memory.
        results = turn(t, None, cos.to(t.dtype), sin.to(t.dtype))
        return None if results is None else results[0]

    return call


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
