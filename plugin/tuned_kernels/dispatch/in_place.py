"""In-place edits of a tensor that our backward needs, and that the stock code's does not.

Llama's norm in bf16 saves an fp32 copy of its input, so `h += norm(h)` works with it. We save the input itself. In the
warm-up a patch therefore saves a private copy, and watches the original. After the freeze it copies only what it has
seen edited, since a copy in every step would cost everyone. An edit that first comes later is an error that names it.
`writes` does the same for the edits that autograd does not count. Where no kernel could notice those, a patch copies in
every step.
"""

import functools
import re
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.dispatch.writes import Checksum, advice
from tuned_kernels.runtime.modes import saved_tensor_hooks
from tuned_kernels.runtime.torch_internals import watch_writes
from tuned_kernels.state import current

_MODIFIED = "modified by an inplace operation"
_AUTOGRAD_ERROR = re.compile(_MODIFIED + r": \[[\w.]+ \[(?:\d+, )*(\d+)\]\]")


class EditSafe:
    """A bound call whose operands are copied, or checked for edits, where that is needed."""

    def __init__(self, patch: str, bound: Callable[..., Any], saved_by_stock: Collection[int]) -> None:
        self._state = current()
        self.bound, self.edits = bound, self._state.edits[patch]
        self._patch, self._saved_by_stock = patch, saved_by_stock

    def __call__(self, *operands: Tensor | None) -> Any:
        """A call site skips this, and goes straight to `bound`, unless `edits.copying` or there is a hook."""
        edits, warming_up = self.edits, not self._state.tuner.frozen
        edits.copying = warming_up or bool(edits.operands)
        for reference in list(self._state.checksums) if warming_up else ():
            if earlier := reference():
                earlier.release_if_unused()
        given, versions, checksums = list(operands), {}, {}
        for index, each in enumerate(operands):
            if each is None or (index in self._saved_by_stock and each.is_contiguous()):
                continue
            if warming_up or index in edits.operands:
                given[index] = each.clone()
            # Under a saved-tensor hook autograd checks no version, so we must.
            if index not in edits.operands and (warming_up or saved_tensor_hooks(False)):
                versions[index] = watch_writes(each)
                if warming_up and type(each) in (Tensor, torch.nn.Parameter) and not _is_capturing(each):
                    checksums[index] = Checksum(each)
                    self._state.checksums.append(weakref.ref(checksums[index]))
        result = self.bound(*given)
        if versions and result is not None:
            node = next(each.grad_fn for each in (result if isinstance(result, tuple) else (result,)) if each.grad_fn)
            node.register_prehook(functools.partial(self._check, versions, checksums, warming_up))
        return result

    def _check(
        self, versions: dict[int, Callable[[], bool]], checksums: dict[int, Checksum], copied: bool, _: Any
    ) -> None:
        for index, checksum in checksums.items():
            differs = checksum.differs()
            self.edits.flags[index, differs.device] = differs | self.edits.flags.get((index, differs.device), False)
        if written := [index for index, was_written in versions.items() if was_written()]:
            self.edits.add(written)
            if not copied:
                raise RuntimeError(f"a tensor that backward needs was {_MODIFIED}. {advice([self._patch])}")


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def allowing_edits(
    patch: str,
    bound: Callable[..., Any],
    operands: Sequence[Tensor | None],
    saved_by_stock: Collection[int] = (),
) -> Callable[..., Any]:
    """Wrap the bound call of a patch, for calls like the one with these operands.

    `saved_by_stock` has the indices of the operands that nobody may edit anyway, if they are contiguous.
    """
    if not _has_backward(operands):
        return bound
    present = {index: each for index, each in enumerate(operands) if each is not None}
    edits = current().edits[patch]
    edits.widths.update(each.shape[-1] for each in present.values() if each.ndim)
    unsaveable = {index for index, each in present.items() if each.is_inference()}
    edits.add(unsaveable)
    return EditSafe(patch, bound, {*saved_by_stock} - unsaveable)


def on_copies(
    bound: Callable[..., Any], operands: Sequence[Tensor], needed: Sequence[int], saved_by_stock: Collection[int]
) -> Callable[..., Any]:
    """Wrap a bound call whose kernels verify nothing, so that it saves no tensor that the stock code does not.

    `needed` has the indices of the operands that our backward reads. Stock code that saves a contiguous tensor as it
    is may save a copy of a strided one.
    """

    def call(*given: Tensor) -> Any:
        for index in needed:
            if index not in saved_by_stock or not given[index].is_contiguous():
                given = (*given[:index], given[index].clone(memory_format=torch.contiguous_format), *given[index + 1 :])
        return bound(*given)

    return call if _has_backward(operands) else bound


def _has_backward(operands: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)


def naming_patches(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Add the patches that may be the cause to autograd's own error. That costs a forward nothing."""

    @functools.wraps(run_backward)
    def backward(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except RuntimeError as error:
            state, found = current(), _AUTOGRAD_ERROR.search(str(error))
            if found and state.tuner.frozen:
                patches = [patch for patch, edits in state.edits.items() if int(found[1]) in edits.widths]
                error.args = (f"{error}\n{advice(patches)}",) if patches else error.args
            raise

    return backward
