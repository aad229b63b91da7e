"""Private names of torch that several modules need. `tests/runtime/test_internals.py` fails when one moves."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

any_autocast = torch._C._is_any_autocast_enabled
RUN_BACKWARD = "torch.autograd.graph:_engine_run_backward"  # under both `backward` and `grad`
# Dynamo calls this before it compiles a function again: (cache, frame, backend, skip_logging=False) -> reasons.
DYNAMO_RECOMPILE = "torch._dynamo.guards:get_and_maybe_log_recompilation_reasons"
SCRIPT_CLOSURE = "torch._jit_internal:get_closure"  # where TorchScript looks up the names that a function uses


def tensor_guard(examples: Sequence[tuple[torch.Tensor, int]]) -> Callable[..., bool]:
    """Dynamo's check, in C++, that tensors are like these in all but their strides and their leading sizes.

    With each example comes the number of its last dimensions whose sizes count. The check includes the dispatch keys,
    those of the thread too. The examples must be dense: the check would abort on a nested tensor's sizes.
    """
    sizes: Any = [
        [size if each.ndim - axis <= fixed else None for axis, size in enumerate(each.shape)]
        for each, fixed in examples
    ]
    strides: Any = [[None] * len(each) for each in sizes]
    guards = torch._C._dynamo.guards.TensorGuards(
        *(each for each, _ in examples),
        dynamic_dims_sizes=sizes,
        dynamic_dims_strides=strides,
    )
    return guards.check


def exact_guard(examples: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """The same check, of every size and stride too. Both fail on one tensor that is given twice."""
    guards = torch._C._dynamo.guards.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check


def holds_its_values(tensor: torch.Tensor) -> bool:
    """False of a negated view, of autograd's tensors of zeros, and of the gradients of `is_grads_batched`."""
    return torch._C._has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


def watch_writes(tensor: torch.Tensor) -> Callable[[], bool]:
    """Whether the tensor, or a view of it, has been written to since. The answer keeps none of its memory alive."""
    alias, version = tensor.detach(), tensor._version
    alias.data = alias.new_empty(0)  # which leaves it only the version counter
    return lambda: alias._version != version


def is_only_owner(tensor: torch.Tensor) -> bool:
    """Whether no other tensor shares its memory. The storage's Python object is the second owner that is counted."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)


def operator(name: str) -> Callable[..., torch.Tensor]:
    """`torch.NAME`, whatever a script has put there."""
    return getattr(torch._C._VariableFunctions, name)  # type: ignore[no-any-return]


def is_operator(function: Any) -> bool:
    return function is getattr(torch._C._VariableFunctions, getattr(function, "__name__", ""), None)


def is_in_flight(tensor: Any) -> bool:
    """Whether this is the result of a collective that may still be running, as tensor parallelism hands them on."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    return collectives is not None and type(tensor) is collectives.AsyncCollectiveTensor


def arrived(tensor: Any) -> Any:
    """A plain tensor in place of one that is in flight, with the same history and no copy."""
    return _Arrive.apply(tensor) if is_in_flight(tensor) else tensor  # type: ignore[no-untyped-call]


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        return tensor.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


def cuda_accessors() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The current device's index, and a device's current stream as a number: a tenth of the public calls' time."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def allocator(place: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`torch.empty_strided(sizes, strides, dtype)`, past the dispatcher as in Inductor's code: half the time.

    `place` must be the current device, as it is in a launcher's `run`, and `sizes` a plain tuple. No dispatch mode sees
    the tensor, and deterministic mode does not fill it.
    """
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{place.type}")  # type: ignore[no-any-return]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves what `modes.interception` has ruled out.

    Its nodes lose theirs too, which only chooses between `backward` and `vjp`.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def mark_written(*tensors: torch.Tensor) -> None:
    """Tell autograd of in-place writes, as torch's own operators do. Inference tensors are passed over."""
    torch.autograd.graph.increment_version(tensors)


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def holder(**attributes: Any) -> Any:
    """For the closure of a layer's method. Where compiled code builds that layer, Dynamo takes only functions there."""

    def held() -> None: ...

    vars(held).update(attributes)
    return held


def never_traced(function: Callable[..., Result]) -> Callable[..., Result]:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return torch._disable_dynamo(lambda *args: function(*args))  # it cannot mark a bound method


@functools.cache
def autocasts_to_fp32(operator: str, device_type: str) -> bool:
    """Whether autocast runs a norm operator in fp32. That differs between devices, and between torch versions."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", f"Autocast{device_type.upper()}")


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call back at the end of the outermost backward. Reentrant checkpointing runs one inside a node of another."""

    def at_end() -> None:
        outer_node = torch._C._current_autograd_node()
        if outer_node is None:
            callback()
        else:
            outer_node.register_hook(lambda *_: after_backward(callback))

    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def saves_tensors(node: Any) -> bool:
    """Whether an autograd node is of a kind that keeps tensors for its backward."""
    return any(name.startswith("_raw_saved_") for name in dir(node))


def has_gradient_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def will_accumulate(node: Any) -> bool:
    """Inside a backward: whether a leaf's node will run, as it does not under `autograd.grad`."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # how it answers for a leaf whose gradient `autograd.grad` is asked for
        return False


def optimizer_step_depth() -> int:
    """From inside a step hook: how many optimizer steps are running. The stack cannot be left wrong by an error."""
    depth = 0
    frame: Any = sys._getframe()
    while frame is not None:
        depth += frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
        frame = frame.f_back
    return depth


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def hold_gpu(cycles: int) -> None:
    """Keep the current stream busy, so that what is queued behind runs with no gap for the host."""
    torch.cuda._sleep(cycles)
