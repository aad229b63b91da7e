"""In-place edits of what a swapped layer saves and the stock one does not."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tuned_kernels as tk
from helpers import DEVICE, randn, route_small_calls
from tuned_kernels import session
from tuned_kernels.dispatch import writes

PATCH = "transformers.llama.LlamaRMSNorm"
RUNS = {
    "plainly": lambda block, x: block(x),
    "checkpointed": lambda block, x: checkpoint(block, x, use_reentrant=False),
}
each_run = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


@pytest.fixture(params=["on Triton", "routed"])
def layer(request):
    tk.enable(tune_budget_s=0)
    if request.param == "routed":
        route_small_calls()
    return LlamaRMSNorm(16).to(DEVICE, torch.bfloat16)


def gradient(layer, run, in_place):
    def block(x):
        h = x * 2
        return (h.add_ if in_place else h.add)(layer(h)).square()

    torch.manual_seed(0)
    x = randn(3, 16, dtype=torch.bfloat16)
    run(block, x).sum().backward()
    return x.grad


@each_run
def test_an_edit_that_the_warm_up_has_seen_gives_the_right_gradient_for_good(layer, run):
    expected = gradient(layer, run, in_place=False)
    for _ in range(3):
        assert torch.equal(gradient(layer, run, in_place=True), expected)
        tk.freeze()


@each_run
@pytest.mark.parametrize("layer", ["on Triton"], indirect=True)
def test_an_edit_that_first_comes_after_the_freeze_is_an_error_that_names_the_patch(layer, run):
    gradient(layer, run, in_place=False)
    tk.freeze()
    with pytest.raises(RuntimeError, match=f"(?s)modified by an inplace operation.*set exclude to {PATCH}$"):
        gradient(layer, run, in_place=True)
    tk.enable(exclude=PATCH)
    assert torch.equal(*(gradient(layer, run, in_place) for in_place in (False, True)))


@pytest.mark.parametrize("kept", ["mm", "sum", "zeros"])
def test_a_selective_checkpoint_sees_none_of_the_plugins_own_bookkeeping(layer, kept):
    def block(x):
        for _ in range(2):
            x = layer(x * 2) * (x.sum() + torch.zeros(16, dtype=x.dtype, device=DEVICE))
        return x

    def contexts():
        return create_selective_checkpoint_contexts([getattr(torch.ops.aten, kept).default])

    x = randn(3, 16, dtype=torch.bfloat16)
    found = torch.autograd.grad(checkpoint(block, x, use_reentrant=False, context_fn=contexts).sum(), x)
    assert torch.equal(*found, *torch.autograd.grad(block(x).sum(), x))


def test_an_error_of_the_scripts_own_names_no_patch(layer):
    gradient(layer, RUNS["plainly"], in_place=False)
    tk.freeze()
    with pytest.raises(RuntimeError, match="inplace") as raised:
        randn(3, 5).exp().add_(1).sum().backward()
    assert "tuned-kernels" not in str(raised.value)


def test_the_warm_up_keeps_a_copy_in_place_of_the_input_and_the_freeze_ends_the_copying(layer):
    def keeps_its_input():
        x = randn(3, 16, dtype=torch.bfloat16) * 2
        _y, memory = layer(x), StorageWeakRef(x.untyped_storage())
        del x
        layer(randn(3, 16, dtype=torch.bfloat16))  # the next call lets go of what nobody else has
        return not memory.expired()

    assert not keeps_its_input()
    tk.freeze()
    assert keeps_its_input() == bool(tk.report().calls["rms_norm"]["triton"])  # PyTorch's operator gets a copy


def test_a_call_in_the_warm_up_takes_no_more_work_after_many_layers(monkeypatch):
    tk.enable(tune_budget_s=0)
    route_small_calls()
    layer, looks = LlamaRMSNorm(16).to(DEVICE, torch.bfloat16), []
    monkeypatch.setattr(writes.Checksum, "release_if_unused", lambda self: looks.__setitem__(-1, looks[-1] + 1))
    x = randn(3, 16, dtype=torch.bfloat16)
    for _ in range(80):
        looks.append(0)
        x = layer(x)
    assert 0 < looks[-1] == looks[40]


def step_fused(layer, h):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.Adam(layer.parameters(), lr=0.5, fused=True).step()


UNCOUNTED_WRITES = {
    "a fused optimizer's step": step_fused,
    "to the weight's data": lambda layer, h: layer.weight.data.add_(1),
    "new data for the weight": lambda layer, h: setattr(layer.weight, "data", layer.weight.data + 1),
    "to the input's data": lambda layer, h: h.data.mul_(-2).add_(1),
    "an input that is freed": lambda layer, h: h.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("write", UNCOUNTED_WRITES.values(), ids=UNCOUNTED_WRITES)
def test_a_write_that_autograd_does_not_count_is_seen_in_the_warm_up_too(write):
    def train():
        torch.manual_seed(0)
        layer, grads = GemmaRMSNorm(16).to(DEVICE, torch.bfloat16), []
        for _ in range(3):
            x = randn(3, 16, dtype=torch.bfloat16)
            y = layer(h := x * 2)
            write(layer, h)
            del h
            grads += torch.autograd.grad((layer(y) * x.detach()).sum(), x)
            tk.freeze()
        return torch.stack(grads).float()

    stock = train()
    tk.enable(tune_budget_s=0, warmup_steps=100)
    assert (train() - stock).norm() < 0.03 * stock.norm()
    assert tk.report().calls["rms_norm"] == {"triton": 6, "torch": 0}


def test_a_weight_that_is_first_edited_after_the_freeze_is_an_error_under_a_hook_too():
    tk.enable(tune_budget_s=0)
    tk.freeze()
    layer = GemmaRMSNorm(16).to(DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        y = layer(randn(3, 16))
    torch.nn.init.ones_(layer.weight)
    with pytest.raises(RuntimeError, match=r"set exclude to transformers\.gemma\.GemmaRMSNorm"):
        y.sum().backward()


def test_a_warm_up_that_goes_on_after_a_graph_capture_allows_edits_again(layer):
    with session.frozen_for_capture():
        expected = gradient(layer, RUNS["plainly"], in_place=False)
    assert torch.equal(gradient(layer, RUNS["plainly"], in_place=True), expected)
