"""Transformers' `grouped_mm` experts, with our kernels around its own grouped products and the layer's own gate.

An expert-parallel layer is given sentinel ids for the experts of other ranks. Their rows sort last, where the products
leave their results uninitialised. Our kernels never read those, and `_project` keeps them from any code that could.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuned_kernels.dispatch import fallback
from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound, CallSite
from tuned_kernels.ops.experts import call, reference
from tuned_kernels.ops.experts.keys import OP
from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels.runtime.modes import interception, saved_tensor_hooks
from tuned_kernels_patches.recognition.snapshots import observer
from tuned_kernels_patches.transformers import experts_probe
from tuned_kernels_patches.transformers.experts_probe import Flags

_PATCH = "transformers.experts"
_HOME = "transformers.integrations.moe"
_FUNCTION = "grouped_mm_experts_forward"
_PARAMETERS = ["self", "hidden_states", "top_k_index", "top_k_weights"]
_HELPERS = ("_grouped_linear", "_grouped_mm", "_unsort", "_weighted_sum")  # the last two are in newer releases only
_HOMES_OF_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")


def register(registry: Registry) -> None:
    registry.offer_once_imported(_PATCH, f"{_HOME}:{_FUNCTION}", functools.partial(_swap, registry))


def _swap(registry: Registry, stock: Any) -> Callable[..., Any]:
    if not _is_stock(stock, _FUNCTION) or list(inspect.signature(stock).parameters) != _PARAMETERS:
        raise Declined("it has been replaced, or takes other arguments than those that we know")
    experts = _Experts(stock)

    @functools.wraps(stock)
    def forward(self: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        result = None
        if is_dynamo_compiling():
            leave_to_torch(OP, fallback.COMPILED)
        elif registry.is_in_force(_PATCH, forward):
            result = experts.call(self, hidden_states, top_k_index, top_k_weights)
        return stock(self, hidden_states, top_k_index, top_k_weights) if result is None else result

    return forward


def _is_stock(function: Any, name: str) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and (function.__globals__.get("__name__"), code.co_name) == (_HOME, name)


def _keeps_rows_apart(layer: Any, flags: Flags) -> bool:
    """Whether nothing between the products can carry an uninitialised row into another row or into a parameter."""
    if flags.has_bias or (flags.has_gate and not _is_default_gate(layer._apply_gate)):
        return False
    activation = layer._modules.get("act_fn")
    return type(activation).__module__ in _HOMES_OF_ACTIVATIONS and not activation._parameters


def _is_default_gate(gate: Any) -> bool:
    """It may be behind the plugin's own patch, but behind no other."""
    is_ours = getattr(gate, "__globals__", {}).get("__name__", "").startswith("tuned_kernels_patches.")
    return _is_stock(getattr(gate, "__wrapped__", None) if is_ours else gate, "_default_apply_gate")


class _Experts:
    """The calls of one stock function that our kernels can take."""

    def __init__(self, stock: Any) -> None:
        self._stock, self._module = stock, stock.__globals__
        self._helpers = [name for name in _HELPERS if name in self._module]
        self._read_helpers = operator.itemgetter(*self._helpers)
        self._stock_helpers = None
        names = {flag: name for flag, name in experts_probe.ATTRIBUTES.items() if name in stock.__code__.co_names}
        self._read_flags = operator.attrgetter(*names.values())
        self._flags = functools.lru_cache(256)(lambda values: Flags(**dict(zip(names, values, strict=True))))
        self._probe = functools.cache(self._probe_reason)
        self._site = CallSite(OP, self._bind)

    def call(self, layer: Any, tokens: Any, ids: Any, weights: Any) -> Any:
        """The result; or None, counted with its reason, if the stock function must run."""
        try:
            flags, expert_count = self._flags(self._read_flags(layer)), layer.num_experts
            masks = flags.is_parallel and not _keeps_rows_apart(layer, flags)
        except (AttributeError, TypeError):
            return leave_to_torch(OP, "the layer lacks the plain attributes of Transformers' experts")
        if (reason := self._transient_reason(layer, flags, masks)) and interception(reason):
            return leave_to_torch(OP, reason)
        sorted_tokens = self._site.call((flags, expert_count), tokens, ids, weights)
        if sorted_tokens is None:
            return None
        rows, places, ends, row_experts = sorted_tokens
        del sorted_tokens  # which would hold the first rows while the last are combined
        rows = self._project(layer, flags, masks, rows, ends, row_experts)
        return call.combine(rows, places, weights, tokens.dtype)

    def _transient_reason(self, layer: Any, flags: Flags, masks: bool) -> str | None:
        """A fallback reason that may be gone when a checkpoint recomputes."""
        if (helpers := self._read_helpers(self._module)) != self._stock_helpers:
            if not all(map(_is_stock, helpers, self._helpers)):
                return "a function that the stock experts call has been replaced"
            self._stock_helpers = helpers
        if flags.is_parallel and not masks and (observed := observer(layer._modules["act_fn"])):
            return f"its act_fn {observed}, and must not see the rows of other ranks' experts"
        return None

    def _bind(self, constants: tuple[Flags, int], tokens: Tensor, ids: Any, weights: Any) -> Bound | str:
        flags, expert_count = constants
        if flags.is_parallel and flags.has_post_expert_norm:
            return "its post-expert norm also gives a result for the rows of other ranks' experts"
        if reason := fallback.support_reason(tokens.device) or self._probe(flags):
            return reason
        bound = call.bind_sort(expert_count, tokens, ids, weights)
        if isinstance(bound, str) or tokens.requires_grad or not torch.is_grad_enabled():
            return bound

        def outside_checkpoints(*operands: Tensor) -> Any:
            # A checkpoint tells calls apart by the tensors saved so far, and this one may save none before its gate's.
            if saved_tensor_hooks(False):
                return leave_to_torch(OP, "its input needs no gradient, inside a checkpoint or a saved-tensor hook")
            return bound(*operands)

        return outside_checkpoints

    def _probe_reason(self, flags: Flags) -> str | None:
        def ours(layer: Any, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            rows, places, ends, row_experts = reference.sort(None, tokens, ids, layer.num_experts)
            rows = self._project(layer, flags, flags.is_parallel, rows, ends, row_experts)
            return reference.weighted_sum(rows, places, weights, tokens.dtype)

        return experts_probe.difference(self._stock, ours, flags)

    def _project(
        self, layer: Any, flags: Flags, masks: bool, rows: Tensor, ends: Tensor, row_experts: Tensor
    ) -> Tensor:
        """Run each expert on its rows. With `masks`, the gate sees zeros in the rows that have no expert.

        Each weight is read once, since a read may compute it, as under PEFT.
        """
        linear: Callable[..., Tensor] = self._module["_grouped_linear"]
        if masks:
            foreign, row_experts = (row_experts >= layer.num_experts)[:, None], row_experts.clamp(max=len(ends) - 1)
        name = "gate_up_proj" if flags.has_gate else "up_proj"
        weight, bias = getattr(layer, name), getattr(layer, f"{name}_bias")[row_experts] if flags.has_bias else None
        rows = linear(rows, weight, ends, bias=bias, is_transposed=flags.is_transposed)
        if masks:
            rows = torch.where(foreign, 0, rows)
        rows = layer._apply_gate(rows) if flags.has_gate else layer.act_fn(rows)
        if masks:  # for the sake of the gradient that comes back to the gate
            rows = torch.where(foreign, 0, rows)
        weight, bias = layer.down_proj, layer.down_proj_bias[row_experts] if flags.has_bias else None
        rows = linear(rows, weight, ends, bias=bias, is_transposed=flags.is_transposed)
        if flags.has_post_expert_norm:
            rows = layer._apply_post_expert_norm(rows, row_experts)
            rows = rows.clone() if torch.is_grad_enabled() else rows  # a hook may keep the norm's result, and edit it
        return rows
