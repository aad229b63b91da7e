"""The freeze beside Megatron's CUDA graphs, and beside its recording of tunings."""

import contextlib
import importlib.util
from pathlib import Path
from unittest import mock

import pytest
import torch

import tuned_kernels as tk
from autotuned import Library
from freezing_ranks import meet, outcome, start
from helpers import DEVICE
from processes import run_ranks

KINDS = ("layers", "transformer engine", "iteration")


def record(rank, join, folder):
    from megatron.core import tuning

    tk.enable(table="none", strict=True)
    tuning.install({"mode": "record", "record_path": str(folder / "record"), "modules": ("autotuned",)})
    library = Library(lambda count: 32 if count < 50 else 64)
    library(10), meet()
    tk.freeze()
    blocks = [library(10), library(100)]
    return blocks, library.timed, sorted("64" in each for each in tuning.choice_log().values()), tk.report().warnings


def test_megatron_records_tritons_own_winners_also_after_the_freeze(tmp_path):
    [core] = importlib.util.find_spec("megatron.core").submodule_search_locations
    if not Path(core, "tuning").exists():
        pytest.skip("this megatron-core has no core/tuning")
    [(blocks, timed, recorded, [warning])] = run_ranks(record, 1, tmp_path, on_cpu=True)
    assert (blocks, timed, recorded) == ([32, 64], [10] * 3 + [100] * 3, [False, True])
    assert "Megatron is recording" in warning


class Captured(Exception):
    """Ends one of Megatron's captures where it would first need a GPU."""


def capture_in_each_way(rank, join):
    start(join, favourite=1)
    return {kind: capture(rank, kind) for kind in KINDS}


def capture(rank, kind):
    """Megatron's own entry points. What each rank would launch at the start of the capture stands for its graph."""
    tk.disable(), tk.enable()
    from megatron.core import full_cuda_graph
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.transformer import cuda_graphs

    library, optimizers = Library(lambda count: (32, 64)[rank]), Library(lambda count: (64, 32)[rank], key=[])
    held = []

    def hold(*_, **__):
        held.append((library(10), outcome()["places"]))

    def hold_and_stop():
        hold()
        raise Captured

    def schedule(forward_only):
        schedules.create_cudagraphs()

    def step(**_):
        library(10), meet()

    step()
    if kind == "layers":
        schedule(forward_only=True)
        assert tk.report().frozen_at_step is None
        records = cuda_graphs._CudagraphGlobalRecord
        with mock.patch.multiple(records, cudagraph_record=["a layer"] * rank, create_cudagraphs=hold):
            schedule(forward_only=False)  # rank 0 is a stage with no layer to capture
    elif kind == "transformer engine":
        helper = object.__new__(cuda_graphs.TECudaGraphHelper)
        helper._start_capturing = hold_and_stop
        engine = dict.fromkeys(["transformer_engine.pytorch.graph"], mock.Mock())
        with mock.patch.dict("sys.modules", engine), contextlib.suppress(Captured):
            helper.create_cudagraphs()
    else:
        with mock.patch.object(torch.cuda, "Stream"):
            wrapper = full_cuda_graph.FullCudaGraphWrapper(step, cuda_graph_warmup_steps=0)
        begin = mock.patch.object(torch.cuda, "CUDAGraph", hold_and_stop)
        with begin, contextlib.suppress(Captured):
            wrapper(model=None, data_iterator=None, num_microbatches=1, seq_length=1, forward_only=False)
    for _ in range(3):
        optimizers(10), tk.step()
    return held, optimizers(10), tk.report().frozen_at_step, tk.report().warnings


def test_the_ranks_agree_before_megatron_captures_and_the_warm_up_then_goes_on():
    assert run_ranks(capture_in_each_way, 2, on_cpu=True) == [dict.fromkeys(KINDS, ([(32, [1])], 64, 3, []))] * 2


def capture_on_a_gpu(rank, join):
    start(join, favourite=1)
    from megatron.core import full_cuda_graph, parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0, use_cudagraphable_rng=True, force_reset_rng=True)
    library, launched = Library(lambda count: (32, 64)[rank]), []
    x, out = torch.zeros(64, device=DEVICE), torch.zeros(64, device=DEVICE)

    def step(**_):
        library.launch(x, out.zero_())
        launched.append((library.latest[1], torch.cuda.is_current_stream_capturing()))
        return tk.ops.rms_norm(out[None])

    wrapper = full_cuda_graph.FullCudaGraphWrapper(step, cuda_graph_warmup_steps=1)
    for number in range(4):
        x.fill_(number)
        y = wrapper(model=None, data_iterator=None, num_microbatches=1, seq_length=1, forward_only=False)
        assert out.tolist() == [number + 1] * 64
        torch.testing.assert_close(y, torch.ones_like(y))
        tk.step()
    return launched, outcome()["places"], tk.report().warnings


@pytest.mark.gpu
def test_real_graphs_of_a_whole_iteration_hold_rank_0s_configs():
    assert run_ranks(capture_on_a_gpu, 2) == [([(own, False), (32, True)], [1], []) for own in (32, 64)]
