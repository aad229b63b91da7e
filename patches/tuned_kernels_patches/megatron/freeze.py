"""Where Megatron meets the freeze: its CUDA graphs, and its recording of Triton's tunings.

A graph keeps the configs that it was captured with, so the ranks must agree on them before Megatron captures any.
Every rank reaches each of these captures at the same point of the job.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from tuned_kernels import session
from tuned_kernels.state import current

Make = Callable[[Any], Any]


def register(offer: Callable[[str, str, Make], None], has: Callable[[str], bool]) -> None:
    offer("cuda_graphs", "transformer.cuda_graphs:create_cudagraphs", _agreeing_if(_captures_layers))
    offer(
        "cuda_graphs.transformer_engine",
        "transformer.cuda_graphs:TECudaGraphHelper.create_cudagraphs",
        _agreeing_if(lambda *_, **__: True),
    )
    offer("cuda_graphs.iteration", "full_cuda_graph:FullCudaGraphWrapper.__call__", _agreeing_if(_captures_iteration))
    if has("optimizer.optimizer_cuda_graph"):
        offer(
            "cuda_graphs.optimizer",
            "optimizer.optimizer_cuda_graph:OptimizerCudaGraphWrapper.__call__",
            _agreeing_if(lambda wrapper, *_, **__: wrapper.curr_iter() == wrapper.cuda_graph_warmup_steps),
        )
    session.stand_aside_while("Megatron", _is_recording)


def _agreeing_if(captures: Callable[..., bool]) -> Make:
    """`captures` takes the arguments of the patched function, and says whether this call will capture."""

    def make(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def capture(*args: Any, **kwargs: Any) -> Any:
            with session.frozen_for_capture() if captures(*args, **kwargs) else contextlib.nullcontext():
                return original(*args, **kwargs)

        return capture

    return make


def _captures_layers() -> bool:
    """Each schedule ends in `create_cudagraphs`, which captures the layers that have been recorded, if any have.

    A pipeline stage with no such layer must take part too. Only its schedule knows that this was a training step.
    """
    if sys.modules["megatron.core.transformer.cuda_graphs"]._CudagraphGlobalRecord.cudagraph_record:
        return True
    return current().freeze is None and not sys._getframe(2).f_locals.get("forward_only", True)


def _captures_iteration(wrapper: Any, *_: Any, **kwargs: Any) -> bool:
    stage = "validation" if kwargs.get("forward_only") else "training"
    return bool(wrapper.curr_iter(stage) == wrapper.cuda_graph_warmup_steps)


def _is_recording() -> bool:
    interception = sys.modules.get("megatron.core.tuning.interception")
    return interception is not None and getattr(interception.active_policy(), "mode", None) == "record"
