"""In-place edits of a tensor that our backward needs, and that the stock code's does not.

Llama's norm in bf16 saves an fp32 copy of its input, so `h += norm(h)` works with it. We save the input itself. In the
warm-up a patch therefore saves a private copy, and watches the original. After the freeze it copies only what it has
seen edited, since a copy in every step would cost everyone. An edit that first comes later is an error that names it.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch.site import Bound
from tuned_kernels.runtime.modes import saved_tensor_hooks
from tuned_kernels.runtime.torch_internals import watch_writes
from tuned_kernels.state import current

_AUTOGRAD_ERROR = re.compile(r"modified by an inplace operation: \[[\w.]+ \[(?:\d+, )*(\d+)\]\]")


def allowing_edits(
    patch: str, bound: Bound, operands: Sequence[Tensor | None], saved_by_stock: Collection[int] = ()
) -> Bound:
    """Wrap the bound call of a patch, for calls like the one with these operands.

    `saved_by_stock` has the places of the operands that nobody may edit anyway, if they are contiguous.
    """
    present = {place: each for place, each in enumerate(operands) if each is not None}
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in present.values())):
        return bound
    state = current()
    tuner, edited = state.tuner, state.edited[patch]
    state.saved_widths[patch].update(each.shape[-1] for each in present.values() if each.ndim)
    edited.update(place for place, each in present.items() if each.is_inference())  # which autograd cannot save

    def call(*given: Tensor | None) -> Any:
        if tuner.frozen and not edited and not saved_tensor_hooks(False):
            return bound(*given)
        exposed = {
            place: each
            for place, each in enumerate(given)
            if each is not None and not (place in saved_by_stock and each.is_contiguous() and not each.is_inference())
        }
        copied = {place: each.clone() for place, each in exposed.items() if not tuner.frozen or place in edited}
        # Autograd sees no edit under a saved-tensor hook. There, weights are the hook's or the checkpoint's concern.
        watched = {
            place: watch_writes(each)
            for place, each in exposed.items()
            if place not in edited and (place in copied or (saved_tensor_hooks(False) and each.ndim > 1))
        }
        result = bound(*(copied.get(place, each) for place, each in enumerate(given)))
        if watched and result is not None:
            check = functools.partial(_check, patch, edited, watched, set(copied))
            (result[0] if isinstance(result, tuple) else result).grad_fn.register_prehook(check)
        return result

    return call


def _check(patch: str, edited: set[int], watched: dict[int, Callable[[], bool]], copied: set[int], _: Any) -> None:
    for place, was_written in watched.items():
        if was_written():
            edited.add(place)
            if place not in copied:
                raise RuntimeError(
                    f"a tensor that backward needs was modified by an inplace operation. {_advice([patch])}"
                )


def naming_patches(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Add the patches that may be the cause to autograd's own error. That costs a forward nothing."""

    @functools.wraps(run_backward)
    def backward(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except RuntimeError as error:
            state, found = current(), _AUTOGRAD_ERROR.search(str(error))
            if found and state.tuner.frozen:
                patches = [patch for patch, widths in state.saved_widths.items() if int(found[1]) in widths]
                error.args = (f"{error}\n{_advice(patches)}",) if patches else error.args
            raise

    return backward


def _advice(patches: list[str]) -> str:
    return (
        "tuned-kernels: a swapped layer saves its input and weight for backward, and allows an edit of them only if it "
        f"saw one before the freeze. If this job runs without the plugin, set exclude to {','.join(patches)}"
    )
