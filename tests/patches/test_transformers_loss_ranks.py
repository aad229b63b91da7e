"""`Trainer` on two gloo ranks under DDP and FSDP2, beside stock, across the freeze."""

import copy
import os

import pytest
import torch

from processes import run_ranks

STEPS, MICRO_BATCHES = 4, 2


def observe_collectives():
    """The list to which FSDP's collectives are added, in order."""
    import torch.distributed as dist

    order = []

    def recording(name, collective):
        return lambda *args, **kwargs: (order.append(name), collective(*args, **kwargs))[1]

    for name in ("all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single"):
        if hasattr(dist, name):
            setattr(dist, name, recording(name, getattr(dist, name)))
    return order


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().float()


def sharding_trainer(model, arguments, **options):
    """Accelerate turns FSDP on only among GPUs, though it runs as well on CPUs."""
    from accelerate import DistributedType, PartialState
    from transformers import Trainer

    PartialState().distributed_type = DistributedType.MULTI_GPU
    return Trainer(model, arguments, **options)


def train(rank, join, folder, cases):
    """For each case, a stock run and a tuned one: their losses and weights, and the tuned one's report."""
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    join()
    import census
    import tuned_kernels as tk
    from causal_lms import assert_alike, batch, trainer_of

    samples = [{name: each[0] for name, each in batch(seed=seed).items()} for seed in range(32)]

    def run(model_type, layout, bf16):
        model = census.tiny_model(model_type)
        trainer = trainer_of(
            model,
            folder,
            options={"train_dataset": samples},
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=MICRO_BATCHES,
            optim="sgd",
            learning_rate=0.5,
            logging_steps=1,
            disable_tqdm=True,
            bf16=bf16,
            **({"kind": sharding_trainer, "fsdp": True, "fsdp_config": {"version": 2}} if layout == "fsdp2" else {}),
        )
        trainer.train()
        wrapper = type(trainer.model_wrapped).__name__
        assert wrapper.startswith("FSDP") if layout == "fsdp2" else wrapper == "DistributedDataParallel"
        losses = torch.tensor([each["loss"] for each in trainer.state.log_history if "loss" in each])
        return {"losses": losses} | {name: whole(each) for name, each in model.named_parameters()}

    reports = []
    for model_type, layout, bf16 in cases:
        expected = run(model_type, layout, bf16)
        tk.enable(include="*loss*", warmup_steps=2, table="none")
        assert_alike(run(model_type, layout, bf16), expected, 5e-2 if bf16 else 1e-3)
        reports.append(tk.report())
        tk.disable()
    return reports


@pytest.mark.integration
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_trainer_fuses_the_head_and_follows_stock_across_the_freeze(layout, tmp_path):
    cases = [("llama", layout, False), ("gemma2", layout, True)]
    for reports in zip(*run_ranks(train, 2, tmp_path, cases, on_cpu=True), strict=True):
        assert len({each.table_digest for each in reports}) == 1
        for report in reports:
            assert report.calls["linear_cross_entropy"] == {"triton": STEPS * MICRO_BATCHES, "torch": 0}, report
            assert (report.frozen_at_step, report.misses, report.warnings) == (2, 0, [])


def shard_by_hand(rank, join):
    """Rank 0's batches are small enough to be stored, and rank 1's are fused."""
    torch.set_num_threads(1)
    join()
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import census
    import tuned_kernels as tk
    from causal_lms import assert_alike, batch, loss_calls
    from helpers import route_small_calls

    order, mesh = observe_collectives(), init_device_mesh("cpu", (2,))

    def run(model, reads):
        model = copy.deepcopy(model)
        for unit in (*model.model.layers, model.lm_head, model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        order.clear()
        for seed in range(2):
            outputs = model(**batch(length=32 if rank else 8, seed=seed))
            (outputs.loss + outputs.logits.square().mean() if reads else outputs.loss).backward()
        collectives = list(order)
        return {name: whole(each.grad) for name, each in model.named_parameters()}, collectives

    calls = []
    for reads in (False, True):
        model = census.tiny_model("llama")
        expected, stock_collectives = run(model, reads)
        tk.enable(include="*loss*", fuse_head="always", table="none")
        route_small_calls(head_logits=32 * census.CLASSES, loss_logits=0)
        found, collectives = run(model, reads)
        assert_alike(found, expected)
        assert collectives == stock_collectives != []
        calls.append(loss_calls())
        tk.disable()
    return calls


@pytest.mark.integration
def test_a_head_that_is_its_own_fsdp_unit_has_the_stock_collectives_on_a_rank_that_fuses_and_one_that_stores():
    assert run_ranks(shard_by_hand, 2, on_cpu=True) == [[(2, 0), (2, 0)], [(0, 2), (2, 1)]]
