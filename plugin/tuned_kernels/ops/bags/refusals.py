"""The set-ups in which a fused optimizer would train wrongly, with no sign of it."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tuned_kernels.runtime import torch_internals

_INSTEAD = "or pass optimizer=None for ordinary gradients"


class _Instances:
    """The live instances of a class and its subclasses, which keep no list of them.

    The first question searches the heap, and misses what `gc.freeze` has hidden. From then on the class notes each new
    instance, so a process that never fuses an optimizer has its classes left alone.
    """

    def __init__(self, base: type) -> None:
        self._base = base
        self._found: weakref.WeakValueDictionary[int, Any] | None = None

    def any(self, guilty: Callable[[Any], bool]) -> bool:
        found = self._search() if self._found is None else self._found
        if not any(map(guilty, list(found.values()))):
            return False
        gc.collect()  # it may be garbage
        return any(map(guilty, list(found.values())))

    def _search(self) -> weakref.WeakValueDictionary[int, Any]:
        found = self._found = weakref.WeakValueDictionary()

        def noting(original: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(original)
            def method(self: Any, *args: Any, **kwargs: Any) -> None:
                original(self, *args, **kwargs)
                found[id(self)] = self

            return method

        for name in ("__init__", "__setstate__"):
            setattr(self._base, name, noting(getattr(self._base, name)))
        found.update({id(each): each for each in gc.get_objects() if issubclass(type(each), self._base)})
        return found


_scalers = _Instances(torch.amp.GradScaler)
_wrappers = _Instances(DistributedDataParallel)
_replicated: weakref.WeakKeyDictionary[Any, set[Tensor]] = weakref.WeakKeyDictionary()


def refuse_loss_scaling() -> None:
    if _scalers.any(torch_internals.has_scaled):
        raise RuntimeError(
            "EmbeddingTables with a fused optimizer cannot run with a GradScaler on: backward would update the tables "
            "from scaled gradients, before the scaler could unscale them or skip an overflow. "
            f"Train in bf16 with no scaler, {_INSTEAD}."
        )


def refuse_copies(layer: torch.nn.Module, tables: Sequence[Tensor]) -> None:
    """The tables must be the only copy of themselves, since the update reaches no other."""
    if torch_internals.is_under_fsdp(layer.weights) or not all(table.is_leaf for table in tables):
        raise RuntimeError(
            "EmbeddingTables with a fused optimizer cannot run under FSDP, DataParallel or a parametrization: "
            f"backward would update a temporary copy of the tables. Keep the layer out of the wrapper, {_INSTEAD}."
        )
    if _under_ddp((*tables, *layer.buffers())):
        raise RuntimeError(
            "EmbeddingTables with a fused optimizer cannot run replicated under DistributedDataParallel (DDP): "
            "each rank would update its own copy before any gradient is averaged, and the copies would drift apart. "
            f"Give each rank tables of its own outside the wrapper, {_INSTEAD}."
        )


def _under_ddp(tensors: Sequence[Tensor]) -> bool:
    if any(hasattr(tensor, "main_grad") for tensor in tensors):  # the mark of Megatron's wrapper
        return True
    running = torch_internals.running_ddp()  # which `gc.freeze` cannot have hidden
    if running is not None and _replicates(running, tensors):
        return True
    return _wrappers.any(lambda wrapper: _replicates(wrapper, tensors))


def _replicates(wrapper: Any, tensors: Iterable[Tensor]) -> bool:
    if wrapper not in _replicated:
        if not hasattr(wrapper, "reducer"):  # it is being built, or could not be
            return False
        held = (*wrapper.module.named_parameters(), *wrapper.module.named_buffers())
        _replicated[wrapper] = {tensor for name, tensor in held if name not in wrapper.parameters_to_ignore}
    return not _replicated[wrapper].isdisjoint(tensors)
