"""A write that autograd does not count, and that first comes after the freeze, is right or is an error."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers.loss import loss_utils

import tuned_kernels as tk
from helpers import DEVICE, ON_GPU, h100, randn
from tuned_kernels.dispatch import writes
from tuned_kernels.ops.losses import call as losses
from tuned_kernels.ops.losses.formula import Formula
from tuned_kernels.state import current
from tuned_kernels.tuning import families


@pytest.fixture(autouse=True)
def frozen():
    tk.enable(tune_budget_s=0, route="always")
    tk.freeze()


def backward(result):
    result.float().sum().backward(retain_graph=True)
    if ON_GPU:
        torch.cuda.synchronize()
    writes.check_alarms()


def refused(patch):
    return pytest.raises(RuntimeError, match=f"a write that autograd does not count.*set exclude to {patch}$")


def causal_loss(logits):
    labels = torch.arange(logits.shape[0], device=DEVICE) % logits.shape[1]
    return loss_utils.ForCausalLMLoss(logits[None], labels[None], logits.shape[1])


def next_value(tensor, *index):
    tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16)[index] += 1


WRITES = {
    "doubled": lambda data: data.mul_(2),
    "negated": lambda data: data.neg_(),
    "columns reversed": lambda data: data.copy_(data.flip(-1)),
    "halves swapped": lambda data: data.copy_(data.roll(data.shape[-1] // 2, -1)),
    "rows swapped": lambda data: data[:2].copy_(data[:2].flip(0)),
    "one bit": lambda data: next_value(data, 1, 21),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@each_write
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_write_to_the_logits_is_an_error_that_names_the_patch(write, dtype):
    loss = causal_loss(logits := randn(4, 64, dtype=dtype) * 1)
    backward(loss)
    write(logits.data)
    with refused("transformers.loss"):
        backward(loss)


@pytest.mark.skipif(ON_GPU, reason="NumPy shares no memory with a GPU")
def test_a_write_through_numpy_is_an_error_before_backward_returns():
    loss = torch.nn.CrossEntropyLoss()(logits := randn(4, 64) * 1, torch.arange(4))
    logits.detach().numpy()[:, 9] = -1e4
    with refused("torch.cross_entropy_loss"):
        loss.backward()


def test_an_alarm_that_the_device_sets_after_backward_has_returned_stops_the_optimizer(monkeypatch):
    weight = randn(4, 64)
    loss = causal_loss(logits := weight * 1)
    logits.data.mul_(2)
    with monkeypatch.context() as host_is_ahead:
        host_is_ahead.setattr(writes.Alarm, "check", lambda self: None)
        loss.backward()
    before = weight.tolist()
    with refused("transformers.loss"):
        torch.optim.SGD([weight], lr=1).step()
    assert weight.tolist() == before


@pytest.fixture
def gpu_candidates(monkeypatch):
    candidates = families.candidates
    if not ON_GPU:
        monkeypatch.setattr(families, "candidates", lambda key, device: candidates(key, h100()))


def mix_candidates(turn):
    """Forward and backward get other candidates in each turn."""
    for place, slot in enumerate(current().tuner.slots.values()):
        configs = families.candidates(slot.key, slot.device)
        slot.use(configs[(turn + place * (turn // 2)) % len(configs)])


@pytest.mark.parametrize(("classes", "dtype"), [(5, torch.float32), (77, torch.float16), (9001, torch.bfloat16)])
def test_any_tiles_agree_on_unaligned_logits_and_see_a_write_to_any_column(gpu_candidates, classes, dtype):
    for turn, column in enumerate((0, classes // 2, classes - 1)):
        logits = (randn(3, classes + 2, dtype=dtype) * 1)[:, 1:-1]
        logits.data[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        mix_candidates(turn)
        backward(loss := causal_loss(logits))
        next_value(logits.data, 1, column)
        with refused("transformers.loss"):
            backward(loss)


def test_a_write_that_changes_no_gradient_of_the_loss_is_allowed():
    loss = causal_loss(logits := (randn(4, 65) * 1)[:, 1:])
    logits.data[-1] = 0  # its label is ignored
    backward(loss)
    logits.data = logits.data.clone()  # the same values, aligned in another way
    backward(loss)
    assert tk.report().calls["cross_entropy"] == {"triton": 1, "torch": 0}


def test_a_write_to_the_labels_is_an_error_only_where_the_stock_loss_saves_a_copy_of_them():
    labels = torch.arange(4, device=DEVICE)
    like_torch = torch.nn.CrossEntropyLoss()(randn(4, 64), labels)
    like_megatron = losses.patch_site("megatron.loss").call(Formula(None, "none"), randn(4, 64), labels)
    backward(like_megatron)
    labels.data[:2] = torch.tensor([-100, 7])
    backward(like_torch)
    with refused("megatron.loss"):
        backward(like_megatron)


LAYERS = {"transformers.loss": lambda: causal_loss}
each_layer = pytest.mark.parametrize("patch", LAYERS)
HOOKS = {
    "offloading": (lambda saved: saved.to("cpu", copy=True), lambda saved: saved.to(DEVICE)),
    "compressing": (lambda saved: (saved.bfloat16(), saved.dtype), lambda saved: saved[0].to(saved[1])),
}


@each_layer
@pytest.mark.parametrize("hooks", HOOKS.values(), ids=HOOKS)
def test_a_hook_that_keeps_a_copy_sets_no_alarm(patch, hooks):
    layer, x, grads = LAYERS[patch](), randn(4, 64), []
    for context in (contextlib.nullcontext(), torch.autograd.graph.saved_tensors_hooks(*hooks)):
        with context:
            result = layer(x * 1)
        backward(result)
        grads.append(x.grad)
        x.grad = None
    assert (grads[1] - grads[0]).norm() < 0.03 * grads[0].norm()


@each_layer
def test_a_write_is_an_error_under_a_hook_that_keeps_the_tensor_itself(patch):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        result = LAYERS[patch]()(h := randn(4, 64) * 1)
    backward(result)
    h.data.mul_(2)
    with refused(patch):
        backward(result)


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_may_have_other_bits_but_no_write(patch, reentrant):
    layer = LAYERS[patch]()

    def block(x, factor):
        result = layer(h := x + torch.rand_like(x))
        h.data.mul_(factor)
        return result.square()

    def train(factor):
        backward(checkpoint(block, randn(4, 64), factor, use_reentrant=reentrant, preserve_rng_state=False))

    train(1)
    with refused(patch):
        train(2)


@pytest.mark.gpu
@each_layer
def test_a_graph_sets_the_alarm_only_if_it_holds_a_write(patch):
    layer, x, factor = LAYERS[patch](), randn(4, 64), torch.ones((), device=DEVICE)

    def train():
        result = layer(h := x * 1)
        h.data.mul_(factor)
        torch.autograd.grad(result.sum(), x)

    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        train()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        train()

    def replay():
        x.data.normal_()
        graph.replay()
        torch.cuda.synchronize()
        writes.check_alarms()

    replay()
    replay()
    factor.fill_(2)
    with refused(patch):
        replay()
