"""Megatron's loss on two tensor-parallel ranks, with the plugin and without."""

import contextlib
import functools

import numpy as np
import pytest
import torch

import megatron_gpt
from megatron_gpt import LENGTHS, Job
from processes import run_ranks

pytestmark = pytest.mark.xdist_group("megatron_loss")

TP = Job(tensor=2)


def call_directly(rank, dtype=torch.float32, around=contextlib.nullcontext, wrap=lambda loss: loss, **options):
    """As an RL framework does: 11 classes padded to 12, labels outside them, and an edit of the logits afterwards."""
    from megatron.core import tensor_parallel

    torch.manual_seed(0)
    whole, upstream = torch.randn(4, 2, 12).to(dtype), torch.randn(4, 2)
    whole[..., 11] = 0
    target = torch.tensor([[0, 5], [6, 10], [-100, 12], [-1, 2**40]])
    leaf = whole[..., 6 * rank : 6 * rank + 6].contiguous().requires_grad_()
    logits = leaf * 1
    with around():
        loss = wrap(tensor_parallel.vocab_parallel_cross_entropy)(logits, target, **options)
    target.zero_()
    if dtype is torch.bfloat16:  # of fp32 logits, Megatron saves the tensor itself
        logits.zero_()
    return {"loss": loss.detach(), "grad": torch.autograd.grad(loss, leaf, upstream)[0]}


def run_model(parallel_output=True, **config):
    gpt = megatron_gpt.make_gpt(Job(tensor=2, config=config))
    gpt.parallel_output, gpt.output_layer.gather_output = parallel_output, not parallel_output
    tokens, positions, mask = megatron_gpt.batch(4, 0)
    loss = gpt(tokens, positions, mask, labels=tokens.roll(-1, 1))
    return {"loss": loss.detach(), "grad": torch.autograd.grad(loss.square().sum(), gpt.output_layer.weight)[0]}


def train(_):
    steps, _ = megatron_gpt.train(TP)
    return {
        f"{name} in step {index}": torch.tensor(each) for index, step in enumerate(steps) for name, each in step.items()
    }


def in_a_mode_on_one_rank(rank):
    return call_directly(
        rank, torch.bfloat16, torch.overrides.BaseTorchFunctionMode if rank else contextlib.nullcontext
    )


def compiled_on_one_rank(rank):
    import tuned_kernels as tk

    if not (rank and tk.report().enabled):
        return call_directly(rank)
    compile_whole = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    return call_directly(rank, around=lambda: torch.compiler.set_stance("default"), wrap=compile_whole)


# Each with the calls that Triton takes on the two ranks, and those that are counted as left to PyTorch.
CASES = {
    "fp32 logits": (call_directly, [1, 1], [0, 0]),
    "bf16 logits": (lambda rank: call_directly(rank, torch.bfloat16), [1, 1], [0, 0]),
    "float64 logits": (lambda rank: call_directly(rank, torch.float64), [0, 0], [1, 1]),
    "Megatron's label smoothing": (lambda rank: call_directly(rank, label_smoothing=0.1), [0, 0], [1, 1]),
    "one rank falls back": (in_a_mode_on_one_rank, [1, 0], [0, 1]),
    "one rank compiles": (compiled_on_one_rank, [1, 0], [0, 1]),
    "gathered logits": (lambda _: run_model(parallel_output=False), [1, 1], [0, 0]),
    "a back end chosen by flag": (lambda _: run_model(cross_entropy_loss_fusion=True), [0, 0], [0, 0]),
    "training across the freeze": (train, [TP.micro_batches * len(LENGTHS)] * 2, [0, 0]),
}


def run_both_ways(rank, join):
    megatron_gpt.enter(join)
    import tuned_kernels as tk

    megatron_gpt.make_config(TP)
    results = {}
    for name, (case, _, _) in CASES.items():
        stock = case(rank)
        tk.enable(table="none", include=["*loss*"])
        ours = case(rank)
        arrays = [{key: (each.dtype, each.float().numpy()) for key, each in run.items()} for run in (stock, ours)]
        results[name] = (*arrays, tk.report().to_dict())
        tk.disable()
    return results


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(run_both_ways, 2, on_cpu=True)


@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_its_gradient_are_stock_megatrons(ranks, name):
    _, on_triton, on_torch = CASES[name]
    for rank, (stock, ours, report) in enumerate(each[name] for each in ranks):
        assert report["calls"]["cross_entropy"] == {"triton": on_triton[rank], "torch": on_torch[rank]}
        assert list(ours) == list(stock)
        for key, (dtype, values) in stock.items():
            assert ours[key][0] == dtype
            tolerance = 2**-7 if dtype is torch.bfloat16 else 1e-3 if "step" in key else 1e-5
            np.testing.assert_allclose(ours[key][1], values, rtol=tolerance, atol=1e-5, err_msg=key)


def test_both_ranks_freeze_the_losss_kernels(ranks):
    for _, _, report in (each["training across the freeze"] for each in ranks):
        assert (report["frozen_at_step"], report["misses"], len(report["configs"])) == (3, 0, 2)
