"""Megatron's GPT, trained on real ranks with the plugin and without."""

import dataclasses
import os
import tempfile
import time

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import megatron_gpt
from megatron_gpt import LENGTHS, Job
from processes import run_ranks

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("megatron_training")]

LATE = "tensor, untied, one rank late"
OVERLAP = {"overlap_grad_reduce": True}
UNLOCKED = {"sequence_parallel": True, "layernorm_zero_centered_gamma": True, "persist_layer_norm": True}
JOBS = {
    2: {
        LATE: Job(tensor=2),
        "tensor, tied, deterministic": Job(tensor=2, tied=True, config={"deterministic_mode": True}),
        "pipeline, untied": Job(pipeline=2, positions="learned_absolute"),
        "pipeline, tied": Job(pipeline=2, tied=True, config={"normalization": "LayerNorm"}),
        "data, untied, overlapped": Job(ddp=OVERLAP, positions="learned_absolute", spec={"qk_l2_norm": True}),
        "data, tied, distributed optimizer": Job(tied=True, ddp=OVERLAP | {"use_distributed_optimizer": True}),
        "sequence": Job(tensor=2, config=UNLOCKED),
        "sequence, LayerNorm, tied": Job(
            tensor=2, tied=True, positions="learned_absolute", config=UNLOCKED | {"normalization": "LayerNorm"}
        ),
    },
    4: {
        "tensor and pipeline, untied": Job(tensor=2, pipeline=2, micro_batches=3),
        "tensor and pipeline, tied": Job(tensor=2, pipeline=2, tied=True),
    },
}
GPU_JOBS = {
    "untied": Job(ddp=OVERLAP, positions="learned_absolute"),
    "tied": Job(tied=True, ddp=OVERLAP, config={"normalization": "LayerNorm"}),
}


def train_both_ways(rank, join, jobs):
    megatron_gpt.enter(join)
    import tuned_kernels as tk
    from helpers import limit_candidates, rig_timings

    limit_candidates()
    rig_timings(favourite=1 + rank)

    def dawdle(*_):
        time.sleep(2 * ((name, rank, tk.report().enabled, tk.report().steps) == (LATE, 1, True, 2)))

    register_optimizer_step_pre_hook(dawdle)
    results = {}
    for name, job in jobs.items():
        allowed = {key: value for key, value in job.config.items() if key not in UNLOCKED}
        stock, _ = megatron_gpt.train(dataclasses.replace(job, config=allowed))
        with tempfile.TemporaryDirectory() as own_cache:
            os.environ["XDG_CACHE_HOME"] = own_cache
            tk.enable(sync_timeout_s=0.5 if name == LATE else 60)
            ours, parameters = megatron_gpt.train(job)
        results[name] = {"stock": stock, "ours": ours, "parameters": parameters, "report": tk.report().to_dict()}
        tk.disable()
    return results


@pytest.fixture(scope="module")
def trained():
    """For each job, each rank's result."""
    runs = {size: run_ranks(train_both_ways, size, jobs, on_cpu=True) for size, jobs in JOBS.items()}
    return {name: [rank[name] for rank in runs[size]] for size in JOBS for name in JOBS[size]}


def assert_follows_stock(result):
    for stock, ours in zip(result["stock"], result["ours"], strict=True):
        assert list(ours) == list(stock)
        for name in stock:
            np.testing.assert_allclose(ours[name], stock[name], rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("world_size", "name"), [(size, name) for size in JOBS for name in JOBS[size]])
def test_losses_and_gradients_are_the_stock_models_across_the_freeze(trained, world_size, name):
    job, ranks = JOBS[world_size][name], trained[name]
    for result in ranks:
        assert_follows_stock(result)
        report = result["report"]
        assert (report["frozen_at_step"], report["table_digest"]) == (3, ranks[0]["report"]["table_digest"])
        assert (report["misses"], report["fallbacks"]) == (0, [])
        norm = "layer_norm" if job.config.get("normalization") == "LayerNorm" else "rms_norm"
        assert report["calls"][norm]["triton"] >= 4 * job.micro_batches * len(LENGTHS)
    tables = 1 + (job.positions == "learned_absolute")
    assert ranks[0]["report"]["calls"]["embedding_backward_"]["triton"] == tables * job.micro_batches * len(LENGTHS)
    assert ranks[0]["report"]["calls"]["embedding"]["triton"] == 0  # which would be a dense gradient


@pytest.mark.parametrize("name", [name for name, job in JOBS[2].items() if job.tensor == 2])
def test_tensor_parallel_replicas_of_a_norm_keep_the_same_bits(trained, name):
    first, second = (rank["parameters"] for rank in trained[name])
    norms = [parameter for parameter in first if "norm" in parameter]
    assert len(norms) >= 5
    for parameter in norms:
        np.testing.assert_array_equal(first[parameter], second[parameter], err_msg=parameter)


def test_a_rank_that_is_late_to_the_freeze_runs_the_tuned_configs_too(trained):
    first, second = (rank["report"] for rank in trained[LATE])
    assert "no keys came from rank 1" in first["warnings"][0]
    assert first["tunings"] > 0
    assert sorted(map(str, first["configs"])) == sorted(map(str, second["configs"]))


def test_megatrons_deterministic_mode_times_nothing(trained):
    assert [rank["report"]["tunings"] for rank in trained["tensor, tied, deterministic"]] == [0, 0]


@pytest.mark.gpu
def test_on_a_gpu_the_hooks_on_megatrons_side_stream_see_the_whole_gradient():
    (results,) = run_ranks(train_both_ways, 1, GPU_JOBS)
    for result in results.values():
        assert_follows_stock(result)
        assert result["report"]["calls"]["embedding_backward_"]["triton"] >= 2 * len(LENGTHS)


def exchange_checkpoints(rank, join, folder):
    megatron_gpt.enter(join)
    from megatron.core import dist_checkpointing, parallel_state

    import tuned_kernels as tk

    def sharded(gpt):
        return gpt.sharded_state_dict(metadata={"dp_cp_group": parallel_state.get_data_parallel_group(True)})

    layouts, restored = [], []
    for saved_with_plugin in (True, False):
        place = folder / str(saved_with_plugin)
        place.mkdir(exist_ok=True)
        (tk.enable if saved_with_plugin else tk.disable)()
        saved = megatron_gpt.make_gpt(Job(tensor=2, positions="learned_absolute"))
        layouts.append({name: repr(each.without_data()) for name, each in sharded(saved).items()})
        dist_checkpointing.save(sharded(saved), place)
        (tk.disable if saved_with_plugin else tk.enable)()
        loaded = megatron_gpt.make_gpt(Job(tensor=2, positions="learned_absolute"))
        for parameter in loaded.parameters():
            parameter.data.zero_()
        loaded.load_state_dict(dist_checkpointing.load(sharded(loaded), place))
        assert type(loaded.decoder.final_layernorm) is not type(saved.decoder.final_layernorm)
        restored.append(all(map(torch.equal, saved.parameters(), loaded.parameters())))
    return layouts, restored


def test_a_checkpoint_saved_with_the_plugin_loads_without_it_and_the_other_way_round(tmp_path):
    for layouts, restored in run_ranks(exchange_checkpoints, 2, tmp_path, on_cpu=True):
        assert layouts[0] == layouts[1]
        assert restored == [True, True]
    assert not any(b"tuned_kernels" in file.read_bytes() for file in tmp_path.glob("True/*"))
