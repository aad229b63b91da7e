"""Decide for each training call of a model whether its head fuses with the loss, and if not, say why."""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as modules

from tuned_kernels.dispatch.fallback import SMALL, leave_to_torch
from tuned_kernels.ops.losses import head
from tuned_kernels.patching.registry import Declined, Registry
from tuned_kernels.reporting.journal import summarize
from tuned_kernels.runtime import modes
from tuned_kernels.state import current
from tuned_kernels_patches.transformers.deferred_logits import HeadCall, is_fsdp_hook

_OP = "linear_cross_entropy"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_COMPILED = "the model is compiled, and torch.compile fuses the plain formula"


class FusedHeads:
    """The patches around a model's call. `is_our_loss` says whether a loss function can take deferred logits."""

    def __init__(self, registry: Registry, is_our_loss: Callable[[Any], bool]) -> None:
        self._is_our_loss = is_our_loss
        self._read: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()  # and by what
        self._deferring: set[int] = set()  # the ids of the heads that have our forward now
        self._deferred_before: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        registry.after_change += [self._read.clear, self._deferred_before.clear]
        offer = registry.offer_once_imported
        offer("transformers.loss.trainer", "transformers.trainer:Trainer.compute_loss", self._in_trainer)
        offer("transformers.loss.model", "transformers.modeling_utils:PreTrainedModel.__call__", self._in_any_loop)
        # PEFT calls the forward of the model that it wraps, and not the model.
        offer("transformers.loss.peft", "peft.peft_model:PeftModel.__call__", self._in_any_loop)

    def _in_trainer(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """Without `return_outputs` the stock method keeps only the loss, so the logits end where it does."""
        if (home := getattr(stock, "__globals__", {}).get("__name__")) != "transformers.trainer":
            raise Declined(f"it keeps the method that {home} gave it, which may read the logits")

        @functools.wraps(stock)
        def compute_loss(
            self_: Any, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
        ) -> Any:
            compute = functools.partial(stock, self_, model, inputs, return_outputs, *args, **kwargs)
            if is_dynamo_compiling() or not _is_wanted("auto", model, inputs):
                return compute()
            if return_outputs or self_.compute_loss_func is not None or self_.label_smoother is not None:
                leave_to_torch(_OP, "Trainer hands the logits on: return_outputs, compute_loss_func or label smoothing")
                return compute()
            with self._defer(model, outlives=False):
                return compute()

        return compute_loss

    def _in_any_loop(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        if current().settings.fuse_head != "always":
            raise Declined("it fuses the head in a loop of one's own, which only fuse_head: always asks for")

        @functools.wraps(stock)
        def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not _is_wanted("always", model, kwargs):
                return stock(model, *args, **kwargs)
            with self._defer(model, outlives=True):
                return stock(model, *args, **kwargs)

        return call

    @contextlib.contextmanager
    def _defer(self, model: Any, outlives: bool) -> Iterator[None]:
        """Inside this the head defers its logits, if it can. `outlives` says that the caller is given them."""
        layer = self._head_of(model)
        if isinstance(layer, str):
            leave_to_torch(_OP, layer)
        if layer is None or isinstance(layer, str):
            yield
            return
        calls: list[HeadCall] = []
        # FSDP may free the gathered weight as soon as the head returns.
        may_change = outlives or getattr(layer, "_is_fsdp_managed_module", False)

        def forward(input: Tensor) -> Tensor:
            weight, bias = layer.weight, layer.bias
            reason = _COMPILED if is_dynamo_compiling() else _call_reason(input, weight, bias)
            if reason:
                leave_to_torch(_OP, reason)
                # The freeze must tune the fused loss even if the warm-up has only small batches, so defer the first.
                if reason != SMALL or layer in self._deferred_before or current().tuner.frozen:
                    return F.linear(input, weight, bias)
            self._deferred_before.add(layer)
            on_read = functools.partial(self._on_read, layer)
            calls.append(HeadCall(input, weight, bias, may_change, reason == SMALL, on_read))
            return calls[-1].logits()

        # On the instance, and only for this call: a patch of the class would slow every other linear layer.
        vars(layer)["forward"] = forward
        self._deferring.add(id(layer))
        try:
            yield
        except BaseException:  # whose traceback holds the stand-ins; a retry with a smaller batch must still fuse
            for call in calls:
                call.release()
            raise
        finally:
            self._deferring.discard(id(layer))
            del vars(layer)["forward"]
        for call in calls:
            if not outlives and call.is_held():
                call.mark_read("a reference that outlives the call")

    def _on_read(self, layer: torch.nn.Module, reader: str) -> None:
        self._read[layer] = f"something other than the loss uses the logits ({reader})"
        leave_to_torch(_OP, self._read[layer])

    def _head_of(self, model: Any) -> Any:
        """The output layer; the reason why its logits are stored; or None if there is no layer left to defer."""
        if reason := modes.interception():
            return reason
        layers = _unwrapped(model)
        model = layers[-1]
        if any(each._compiled_call_impl or "_orig_mod" in each._modules for each in layers):
            return _COMPILED
        if not isinstance(model, sys.modules["transformers.modeling_utils"].PreTrainedModel):
            return f"the model is, or is inside, a {type(model).__name__}, which may read the logits"
        try:
            layer = model.get_output_embeddings()
        except Exception as error:  # a stock step never asks
            return f"the model does not name its head ({summarize(error)})"
        if layer is None or id(layer) in self._deferring:
            return None
        if "loss_function" not in getattr(getattr(inspect.unwrap(type(model).forward), "__code__", 0), "co_names", ()):
            return f"the forward of {type(model).__name__} does not call loss_function itself"
        if not self._is_our_loss(model.loss_function):
            return "the model's loss_function is not the one that we swap"
        if not _is_plain_linear(layer):
            return f"the head, a {type(layer).__module__}.{type(layer).__name__}, does not run the forward of nn.Linear"
        if any(map(_has_hooks, (*layers, layer))) or any(getattr(modules, f"_global{name}") for name in _HOOKS):
            return "the head or the model has a hook, which may read the logits"
        return self._read.get(layer, layer)


def _is_wanted(setting: str, model: Any, inputs: Any) -> bool:
    is_training = torch.is_grad_enabled() and getattr(model, "training", False)
    return bool(is_training and current().settings.fuse_head == setting and inputs.get("labels") is not None)


def _unwrapped(model: Any) -> list[Any]:
    """The model, and what it wraps, for as long as the wrappers are known to pass the logits on unread."""
    if type(model) is torch.nn.parallel.DistributedDataParallel:
        return [model, *_unwrapped(model.module)]
    if getattr(inspect.unwrap(type(model).forward), "__module__", None) == "peft.peft_model":
        return [model, *_unwrapped(model.get_base_model())]
    return [model]


def _is_plain_linear(layer: Any) -> bool:
    forward = getattr(type(layer), "forward", None)
    is_stock = getattr(forward, "__globals__", None) is vars(torch.nn.modules.linear)
    is_stock = is_stock and forward is torch.nn.Linear.forward and F.linear is torch._C._nn.linear
    return is_stock and "forward" not in vars(layer)


def _has_hooks(layer: torch.nn.Module) -> bool:
    return not all(is_fsdp_hook(hook) for name in _HOOKS for hook in getattr(layer, name).values())


def _call_reason(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if (reason := head.reason_to_store(x, weight, bias)) not in (None, SMALL):
        return reason
    operands = [each for each in (x, weight, bias) if each is not None]
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in operands)):
        return "the logits need no gradient"
    if modes.saved_tensor_hook_home():
        return "the head runs under a saved-tensor hook, such as a checkpoint's"
    agree = torch.is_autocast_enabled(x.device.type) or all(each.dtype == x.dtype for each in operands)
    fits = x.ndim > 1 and x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    if not (agree and fits and all(each.device == x.device for each in operands)):
        return "the head's input does not match its weight in dtype, shape or device"
    return reason
