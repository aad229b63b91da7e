"""Logits that are computed only if something reads them, so that the loss can fuse with the output layer.

A model's forward calls its head, perhaps scales or caps the result, and hands that to its loss. We rewrite no forward,
so the head returns a stand-in: a tensor with the logits' shape, dtype and place in the autograd graph, but no memory.
Casts, copies, scalar factors and one `tanh` give further stand-ins. Any other use computes the logits with the stock
operators, and the stand-in holds them from then on.

The loss depends on the stand-in in the graph, even where no gradient takes that way. FSDP's hooks on the head's output
therefore run as they do with stored logits, and the ranks' collectives keep their order whichever way each rank takes.
"""

import contextlib
import dataclasses
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tuned_kernels import ops
from tuned_kernels.dispatch.fallback import FLOATS
from tuned_kernels.ops.losses import head
from tuned_kernels.ops.losses.formula import Formula
from tuned_kernels.runtime import modes
from tuned_kernels.state import current

_aten = torch.ops.aten

# Methods and attributes that need no values, and those for which `_Transform.then` decides.
_METADATA = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_cuda", "layout", "is_floating_point"}
_METADATA |= {"is_contiguous", "stride", "is_nested", "requires_grad", "_base", "__hash__"}
_DEFERRABLE = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh", "float", "to", "clone", "contiguous"}
_NOT_FOR_SUBCLASSES = {"tolist", "numpy", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__"}


class HeadCall:
    """One call of an output layer, whose logits have not been computed. `on_read` is told what first reads them.

    `may_change` says that the weight may be stepped or freed while a stand-in lives, and so must be copied. A call
    that `is_small` is deferred only to learn what the model does to its logits, and its loss reads them.
    """

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Any, may_change: bool, is_small: bool, on_read: Callable[[str], None]
    ) -> None:
        self._device_type = x.device.type
        self._autocasts = torch.is_autocast_enabled(self._device_type)
        self.dtype = torch.get_autocast_dtype(self._device_type) if self._autocasts else x.dtype
        self.shape, self.device = (*x.shape[:-1], len(weight)), x.device
        self.is_small, self.was_read = is_small, False
        self.may_defer = False  # for the length of one method, if the fused loss could take its result
        self._on_read = on_read
        self._handed_out: list[weakref.ref[Tensor]] = []
        # Backward may read all three. The stock head saves only an uncast weight as it is, for the gradient of x.
        self._owns_weight = may_change or weight.dtype is not self.dtype or not x.requires_grad
        weight = self._copy(weight) if self._owns_weight else weight
        self._operands: tuple[Any, ...] | None = (self._copy(x), weight, None if bias is None else self._copy(bias))

    def logits(self) -> Tensor:
        return self.hand_out(_Defer.apply(self, *self.operands()))  # type: ignore[no-untyped-call]

    def operands(self) -> tuple[Any, ...]:
        if self._operands is None:
            raise RuntimeError(
                "tuned-kernels: these logits were never computed, since the setting fuse_head is 'always', and they "
                "cannot be after backward. Read them before backward, or set fuse_head to 'auto'"
            )
        return self._operands

    def hand_out(self, stand_in: Tensor) -> Tensor:
        self._handed_out.append(weakref.ref(stand_in))
        return stand_in

    def is_held(self) -> bool:
        """Whether anyone but autograd still has a stand-in."""
        return any(each() is not None for each in self._handed_out)

    def mark_read(self, reader: str) -> None:
        """From now on the logits can be computed at any time, and the loss's gradient passes through them."""
        if not self.was_read:
            x, weight, bias = self.operands()
            self._operands = (x, weight if self._owns_weight else self._copy(weight), bias)
            self.was_read = True
            if not self.is_small:
                self._on_read(reader)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        self.may_defer = True
        try:
            yield
        finally:
            self.may_defer = False

    def release(self) -> None:
        if not self.was_read:
            self._operands = None

    def autocast(self) -> torch.autocast:
        """As it was at the head's call."""
        dtype = self.dtype if self._autocasts else None
        return torch.autocast(self._device_type, dtype, enabled=self._autocasts, cache_enabled=False)

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype, copy=True)


@dataclasses.dataclass
class _Transform:
    """What has been done to a head's output `z`. It comes to `factor * z`, or `factor * tanh(inner * z)`."""

    call: HeadCall
    dtype: torch.dtype
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    factor: float = 1.0
    inner: float | None = None
    values: Tensor | None = None  # once they have been read

    def then(self, operator: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> "_Transform | None":
        """The transform of the operator's result, if the fused loss can take that."""
        changes: dict[str, Any]
        if operator in (_aten.mul.Tensor, _aten.div.Tensor) and _is_positive(arguments[0]):
            changes = {"factor": self.factor * (arguments[0] if operator is _aten.mul.Tensor else 1 / arguments[0])}
        elif operator is _aten.tanh.default and self.inner is None:
            changes = {"factor": 1.0, "inner": self.factor}
        elif operator in (_aten.clone.default, _aten._to_copy.default) and self._only_casts(options):
            changes = {"dtype": options.get("dtype") or self.dtype}
        else:
            return None
        steps = (*self.steps, lambda logits: operator(logits, *arguments, **options))
        return dataclasses.replace(self, steps=steps, **changes)

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with self.call.autocast():
            logits = F.linear(x, weight, bias)
            for step in self.steps:
                logits = step(logits)
        return logits

    def within(self, formula: Formula) -> Formula:
        if self.inner is None:
            return formula._replace(logit_scale=self.factor)
        return formula._replace(logit_scale=self.inner * self.factor, softcap=self.factor)

    def _only_casts(self, options: Mapping[str, Any]) -> bool:
        allowed = {"dtype": FLOATS, "device": (self.call.device,), "layout": (torch.strided,)}
        return all(not value or value in allowed.get(name, ()) for name, value in options.items())


def _is_positive(number: Any) -> bool:
    return type(number) in (int, float) and 0 < number < math.inf


class DeferredLogits(Tensor):
    _transform: _Transform
    _is_filled = False

    @staticmethod
    def __new__(cls, transform: _Transform) -> "DeferredLogits":
        self = Tensor._make_wrapper_subclass(
            cls, transform.call.shape, dtype=transform.dtype, device=transform.call.device
        )
        torch._C._set_throw_on_mutable_data_ptr(self)  # or compiled code that goes round PyTorch gets a null pointer
        self._transform = transform
        return self

    def fused_loss(self, formula: Formula, target: Tensor, on_edit: Callable[[], None]) -> Tensor | None:
        """None if the logits must be stored. `on_edit` is called in backward if they have since been written to."""
        call = self._transform.call
        # A checkpoint around the loss would recompute it from stored logits.
        if call.was_read or modes.saved_tensor_hook_home():
            return None
        (x, weight, bias), fused = call.operands(), self._transform.within(formula)
        if not current().tuner.frozen:  # a later batch may be on the other side of the size limit
            with torch.autocast(x.device.type, enabled=False):
                head.meet_keys(x, weight, fused)
                head.meet_keys(x.new_empty(0, dtype=self._transform.dtype), weight, formula)
        if call.is_small:
            return None
        with call.autocast():
            loss = ops.linear_cross_entropy(x, weight, target, bias=bias, **fused._asdict())
        return _LossThroughLogits.apply(loss, self, formula, target, on_edit)  # type: ignore[no-any-return, no-untyped-call]

    def _fill(self, reader: str) -> None:
        if self._is_filled:
            return
        transform = self._transform
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False), torch.no_grad():
            transform.call.mark_read(reader)
            if transform.values is None:
                transform.values = transform.compute(*transform.call.operands())
            self.data = transform.values
        self._is_filled = True

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """This sees the uses that reach no operator, such as a hook or `data_ptr`."""
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        with torch._C.DisableTorchFunctionSubclass():
            is_plumbing = _is_plumbing(name, args)
            # The fused loss goes round the graph of these steps, so it must be the plain one that autograd records.
            is_deferrable = name in _DEFERRABLE and (torch.is_grad_enabled() or is_plumbing)
            call = args[0]._transform.call if is_deferrable and args and isinstance(args[0], cls) else None
            if not (is_deferrable or name in _METADATA or is_plumbing):
                _fill_all((args, kwargs), name)
            if name in _NOT_FOR_SUBCLASSES:
                args = (args[0].as_subclass(Tensor), *args[1:])
            with call.deferring() if call else contextlib.nullcontext():
                result = func(*args, **kwargs)
        return result._transform.call.hand_out(result) if isinstance(result, cls) else result

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """This runs below autograd, which so records the stock graph."""
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls) and not args[0]._transform.call.was_read:
            transform = args[0]._transform
            # Autograd saves a result by detaching it, and the two must share their values.
            if func is _aten.detach.default:
                return cls(transform)
            if transform.call.may_defer and (after := transform.then(func, args[1:], kwargs)):
                return cls(after)
        _fill_all((args, kwargs), func.overloadpacket.__name__)
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs)


def _fill_all(arguments: Any, reader: str) -> None:
    for each in tree_leaves(arguments):
        if isinstance(each, DeferredLogits):
            each._fill(reader)


def _is_plumbing(name: str, args: Sequence[Any]) -> bool:
    """Whether FSDP is hooking the logits, or DDP looking for their node or copying them. Neither reads them."""
    if name == "register_hook":
        return is_fsdp_hook(args[1])
    if name != "grad_fn" and (name != "clone" or torch.is_grad_enabled()):
        return False
    frame: Any = sys._getframe()
    while frame.f_globals["__name__"].startswith((__name__, "torch._compile", "torch._dynamo")):
        frame = frame.f_back
    return bool(frame.f_globals["__name__"] == "torch.nn.parallel.distributed")


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", None)).startswith("torch.distributed.fsdp._fully_shard.")


class _Defer(torch.autograd.Function):
    """`F.linear`, whose result is a stand-in. It gets a gradient only if that has been read."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        return DeferredLogits(_Transform(call, call.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        ctx.call.release()
        if grad is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        _, for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            None,
            grad @ weight.to(grad.dtype) if for_x else None,
            rows.T @ x.flatten(0, -2) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class _LossThroughLogits(torch.autograd.Function):
    """The fused loss. If the logits are read after it, its gradient goes through them instead, where a hook sees it."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: DeferredLogits, formula: Formula, target: Tensor, on_edit: Callable[[], None]
    ) -> Tensor:
        ctx.transform, ctx.formula, ctx.on_edit = logits._transform, formula, on_edit
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(target, *logits._transform.call.operands())
        with torch._C.DisableTorchFunctionSubclass():
            ctx.alias, ctx.version = logits.detach(), logits._version
        return loss.clone()  # `Trainer` scales it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None or not ctx.transform.call.was_read:
            return grad, None, None, None, None
        with torch._C.DisableTorchFunctionSubclass():
            if ctx.alias._version != ctx.version:
                ctx.on_edit()
        target, *operands = ctx.saved_tensors
        differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = ctx.transform.compute(*operands)  # afresh, since those that were read may have been edited
            loss = ops.cross_entropy(logits, target, **ctx.formula._asdict())
        return None, torch.autograd.grad(loss, logits, grad, create_graph=differentiated)[0], None, None, None
