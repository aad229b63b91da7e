"""Run a Megatron script on gloo ranks with no GPU: `torchrun ... on_cpu.py SCRIPT [ARGUMENTS]`.

For trying things out and for the tests. It answers Megatron's calls to CUDA, and leaves all arithmetic as it is.
"""

import contextlib
import functools
import os
import runpy
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

_FACTORIES = ("tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn")


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Stream:
    __init__ = wait_stream = synchronize = _nothing


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _cuda_type(tensor: torch.Tensor, *args: Any, stock: Any = torch.Tensor.type) -> Any:
    return stock(tensor, *args) if args else stock(tensor).replace("torch.", "torch.cuda.")


def stand_in_for_cuda() -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    torch.compiler.set_stance("force_eager")  # compiling Megatron's small fusions for the CPU takes minutes
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.tensor_parallel import random

    vars(torch.cuda).update(
        current_device=lambda: "cpu",
        current_stream=lambda *_: _Stream(),
        Stream=_Stream,
        stream=contextlib.nullcontext,
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda *_: SimpleNamespace(major=9, minor=0),
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
        device_count=lambda: 1,
    )
    for name in ("synchronize", "set_rng_state", "set_device", "manual_seed"):
        setattr(torch.cuda, name, lambda *_, **__: None)  # not `_nothing`: torch.compile wants each to be distinct
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.Tensor.type = _cuda_type
    torch.nn.Module.cuda = lambda self, *_, **__: self
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    random._set_cuda_rng_state = _nothing
    random._get_cuda_rng_state = torch.cuda.get_rng_state
    random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    # Newer releases cache the frequencies by CUDA device.
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: self._get_emb_and_scale(length, offset)


def stand_in_for_training() -> None:
    from megatron.training import initialize, training

    training.initialize_megatron = functools.partial(
        initialize.initialize_megatron, allow_no_cuda=True, skip_dependency_compilation=True
    )
    training.set_jit_fusion_options = training.warmup_training_kernels = training.report_memory = _nothing
    sys.argv += ["--distributed-backend", "gloo", "--use-cpu-initialization", "--clip-grad", "0"]


if __name__ == "__main__":
    del sys.argv[0]
    stand_in_for_cuda()
    stand_in_for_training()
    runpy.run_path(sys.argv[0], run_name="__main__")
