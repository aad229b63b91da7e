"""Whether something is following PyTorch's operators, and would miss a kernel that is launched behind its back."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

function_modes = torch._C._len_torch_function_stack
dispatch_modes = torch._C._len_torch_dispatch_stack
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # call it with False
# A context for the plugin's own bookkeeping. A selective checkpoint numbers the operators that it sees, and hands the
# recomputation what the forward's operator of that number gave.
unseen_by_dispatch_modes = torch._C._DisableTorchDispatch

# The modules of torch's own modes that have no use for our operators: a default device, selective checkpointing, and
# the counters of matrix products and of collectives.
_HARMLESS = (
    "torch.utils._device",
    "torch.utils.checkpoint",
    "torch.utils.flop_counter",
    "torch.distributed.tensor.debug",
)
# For each live checkpoint, by its id: the reason of each call that was intercepted, by its place in the checkpoint.
intercepted: dict[int, dict[int, str | None]] = {}


def any_mode() -> bool:
    """A quick test, which is false in a usual call. Transforms and the JIT's tracer show in a `guard` instead."""
    return bool(function_modes() or dispatch_modes() or intercepted) or forward_ad._current_level >= 0


def interception(own_reason: str | None = None) -> str | None:
    """The fallback reason, if there is one. A caller may add one of its own, such as a hook that it has found.

    A checkpoint's recomputation must save the tensors that its forward saved, though a mode that was on in the forward
    is off in the backward. So it gets the answer that the forward got.
    """
    reason = own_reason or _interception()
    if (reason or intercepted) and (place := _place_in_checkpoint()):
        checkpoint, saved, recomputing = place
        if recomputing:
            return intercepted.get(id(checkpoint), {}).get(saved)
        if reason or id(checkpoint) in intercepted:  # of the calls at one place, only the last can have saved anything
            if id(checkpoint) not in intercepted:
                weakref.finalize(checkpoint, intercepted.pop, id(checkpoint), None)
            intercepted.setdefault(id(checkpoint), {})[saved] = reason
    return reason


def saved_tensor_hook_home() -> str | None:
    """The module of the innermost saved-tensor hook, if there is one. Those of the `tune` command do not count."""
    hooks = saved_tensor_hooks(False)
    home = hooks and str(getattr(hooks[0], "__module__", None))
    return home if home and not home.startswith("tuned_kernels.") else None


def hook_may_change_tensors() -> bool:
    """Whether a saved-tensor hook is on that may copy or convert what it is given. A checkpoint's does not."""
    return saved_tensor_hook_home() not in (None, "torch.utils.checkpoint")


@contextlib.contextmanager
def unseen_by_any_mode() -> Iterator[None]:
    """For a launch on plain tensors that changes no result, and that no mode or transform need therefore follow."""
    with unseen_by_dispatch_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def _interception() -> str | None:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode autograd is active"
    if torch._C._is_tracing():
        return "the call is being traced"
    for mode in (*_get_current_dispatch_mode_stack(), *_get_current_function_mode_stack()):
        if type(mode).__module__ not in _HARMLESS:
            return f"the call is being traced or watched by a {type(mode).__name__}"
    return None


def _place_in_checkpoint() -> tuple[Any, int, bool] | None:
    """The innermost non-reentrant checkpoint, how many tensors it has saved so far, and whether it is recomputing."""
    pack, _ = saved_tensor_hooks(False) or (None, None)
    if pack is None or getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(pack)
    held = {name: cell.cell_contents for name, cell in zip(pack.__code__.co_freevars, pack.__closure__, strict=True)}
    if "frame" in held:
        return held["frame"], len(held["frame"].weak_holders), False
    checkpoint = held["target_frame_ref"]()
    return checkpoint, checkpoint.recomp_counter[held["gid"]], True
