"""The set-ups in which a fused optimizer would train wrongly, with no sign of it.

They show only in private names of torch's. `tests/ops/test_refusals.py` fails when one of those moves.
"""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tuned_kernels.ops.bags.wrappers import find_wrapper
from tuned_kernels.patching.instances import live_instances
from tuned_kernels.patching.registry import Registry
from tuned_kernels.state import current

_INSTEAD = "or pass optimizer=None for ordinary gradients"

# These patches are apart from those of `enable()`, since no setting may turn a refusal off. They are never undone.
_registry = Registry(lambda message: current().journal.warn(message))
_registry.apply()


class _Instances:
    """The live instances of a class and its subclasses, which keep no list of them.

    The first question searches the heap. From then on the class notes each instance that is made, or has one of
    `methods` called. So a process that never fuses an optimizer has its classes left alone.
    """

    def __init__(self, base: type[Any], *methods: str) -> None:
        self._base, self._methods = base, ("__init__", "__setstate__", *methods)

    def any(self, guilty: Callable[[Any], bool]) -> bool:
        if not any(map(guilty, list(self.found.values()))):
            return False
        gc.collect()  # it may be garbage
        return any(map(guilty, list(self.found.values())))

    @functools.cached_property
    def found(self) -> weakref.WeakValueDictionary[int, Any]:
        for method in self._methods:
            _registry.offer_method(f"tables.{self._base.__name__}.{method}", self._base, method, self._noting)
        return weakref.WeakValueDictionary({id(each): each for each in live_instances(self._base)})

    def _noting(self, _: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(instance: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            self.found[id(instance)] = instance
            return result

        return method


_scalers = _Instances(torch.amp.GradScaler, "scale")
_wrappers = _Instances(DistributedDataParallel)
_replicated: weakref.WeakKeyDictionary[Any, set[Tensor]] = weakref.WeakKeyDictionary()


def refuse_loss_scaling() -> None:
    if _scalers.any(lambda scaler: getattr(scaler, "_scale", None) is not None):  # which its first `scale` sets
        raise RuntimeError(
            "EmbeddingTables with a fused optimizer cannot run with a GradScaler on: backward would update the tables "
            "from scaled gradients, before the scaler could unscale them or skip an overflow. "
            f"Train in bf16 with no scaler, {_INSTEAD}."
        )


def refuse_compiled_autograd() -> None:
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False):
        raise RuntimeError(
            "EmbeddingTables with a fused optimizer cannot run under compiled autograd, which drops the callback that "
            f"updates the tables. Turn torch._dynamo.config.compiled_autograd off, {_INSTEAD}."
        )


def refuse_captured_gradients(tensor: Tensor) -> None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "EmbeddingTables with a fused optimizer cannot be captured through autograd.grad, as in "
            "make_graphed_callables: the graph would never update the tables. "
            f"Capture a step that calls backward(), {_INSTEAD}."
        )


def refuse_copies(layer: torch.nn.Module, tables: Sequence[Tensor]) -> None:
    """The tables must be the only copy of themselves, since the update reaches no other."""
    if getattr(layer.weights, "_is_fsdp_managed_module", False) or not all(table.is_leaf for table in tables):
        raise RuntimeError(
            "EmbeddingTables with a fused optimizer cannot run under FSDP, DataParallel or a parametrization: "
            f"backward would update a temporary copy of the tables. Keep the layer out of the wrapper, {_INSTEAD}."
        )
    if _under_ddp(tables, layer):
        raise RuntimeError(
            "EmbeddingTables with a fused optimizer cannot run replicated under DistributedDataParallel (DDP): "
            "each rank would update its own copy before any gradient is averaged, and the copies would drift apart. "
            f"Give each rank tables of its own outside the wrapper, {_INSTEAD}."
        )
    if wrapper := find_wrapper(layer, tables):
        raise RuntimeError(
            f"EmbeddingTables with a fused optimizer cannot run replicated under {wrapper}: "
            "each rank would update its own copy, with no gradient to average, and the copies would drift apart. "
            f"Give each rank tables of its own outside the wrapper, {_INSTEAD}."
        )
    _ = _scalers.found  # the loss is scaled after this, which shows a scaler that `gc.freeze` has hidden


def _under_ddp(tables: Sequence[Tensor], layer: torch.nn.Module) -> bool:
    running = DistributedDataParallel._active_ddp_module  # which `gc.freeze` cannot have hidden
    return (
        any(hasattr(tensor, "main_grad") for tensor in tables)  # the mark of Megatron's wrapper
        or (running is not None and _replicates(running, tables, layer))
        or _wrappers.any(lambda wrapper: _replicates(wrapper, tables, layer))
    )


def _replicates(wrapper: Any, tables: Sequence[Tensor], layer: torch.nn.Module) -> bool:
    if wrapper not in _replicated:
        if not hasattr(wrapper, "reducer"):  # it is being built, or could not be
            return False
        held = (*wrapper.module.named_parameters(), *wrapper.module.named_buffers())
        _replicated[wrapper] = {tensor for name, tensor in held if name not in wrapper.parameters_to_ignore}
    return not _replicated[wrapper].isdisjoint((*tables, *layer.buffers()))
