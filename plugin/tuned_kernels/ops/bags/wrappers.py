"""Find a data-parallel wrapper that leaves no mark on the tables: FSDP's `replicate`, or another library's.

Copies cannot be told from tables of each rank's own by their values, which may start out equal. So the signs are those
of the wrapper. `tests/ops/test_refusals.py` fails when one of the private names that show them moves.
"""

import gc
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from tuned_kernels.patching.instances import live_instances

# For each layer, the situations in which a search found nothing. A search of the heap is too slow for every step.
_searched: weakref.WeakKeyDictionary[Module, set[tuple[Any, ...]]] = weakref.WeakKeyDictionary()


def find_wrapper(layer: Module, tables: Sequence[Tensor]) -> str | None:
    """Describe the wrapper, if there is one. It searches again when the tables or the layers that call them change."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    running = _running_layers()
    situation = (*map(id, tables), *map(type, running))
    if situation in _searched.setdefault(layer, set()):
        return None
    gc.collect()  # a wrapper may be garbage
    for wrapper in (*running, *live_instances(Module)):
        if _manages(wrapper, layer.weights):
            return f"FSDP or the FSDP-based replicate ({type(wrapper).__name__})"
        if _wraps(wrapper, layer):
            return f"{type(wrapper).__name__}, which holds them in its `module`, as data-parallel wrappers do"
    if any(_awaits_gradient(table) for table in tables if table.requires_grad):
        return "a wrapper or an optimizer that has hooked their gradients, as data-parallel ones do"
    _searched[layer].add(situation)
    return None


def _running_layers() -> list[Module]:
    """Return the layers whose forward this call is inside. `gc.freeze` cannot hide these."""
    layers = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "_call_impl" and isinstance(layer := frame.f_locals.get("self"), Module):
            layers.append(layer)
    return layers


def _manages(wrapper: Any, weights: Any) -> bool:
    if not hasattr(type(wrapper), "_get_fsdp_state"):
        return False
    state = wrapper._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return any(each._module_info.module is weights for group in groups if group for each in group.fsdp_params)


def _wraps(wrapper: Module, layer: Module) -> bool:
    """torch's own DDP is judged elsewhere, since it can be told to leave the tables alone."""
    children = vars(wrapper).get("_modules", ())
    if isinstance(wrapper, DistributedDataParallel) or "module" not in children or children["module"] is None:
        return False
    return any(each is layer for each in children["module"].modules())


def _awaits_gradient(table: Tensor) -> bool:
    """A node's Python hooks share one dict, which only the handle of a new one gives away."""
    with torch.autograd.graph.get_gradient_edge(table).node.register_hook(lambda *_: None) as handle:
        return bool(table._post_accumulate_grad_hooks) or len(handle.hooks_dict_ref() or ()) > 1
