"""A write that autograd does not count, and that first comes after the freeze, is right or is an error."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers.loss import loss_utils
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import tuned_kernels as tk
from helpers import DEVICE, ON_GPU, h100, randn, route_small_calls
from tuned_kernels import ops
from tuned_kernels.dispatch import writes
from tuned_kernels.ops.losses import call as losses
from tuned_kernels.ops.losses.formula import Formula
from tuned_kernels.ops.norms import call as norms
from tuned_kernels.state import current
from tuned_kernels.tuning import families

LLAMA, GEMMA = "transformers.llama.LlamaRMSNorm", "transformers.gemma.GemmaRMSNorm"


@pytest.fixture(autouse=True)
def frozen():
    tk.enable(tune_budget_s=0, route="always")
    tk.freeze()


def backward(result):
    try:
        result.float().sum().backward(retain_graph=True)
    finally:  # a kernel that still runs may set an alarm again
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


def check_each_write(patch, result, operand):
    """Each write is an error, until it has been taken back."""
    before = operand.detach().clone()
    for write in WRITES.values():
        write(operand.data)
        with refused(patch):
            backward(result)
        operand.data.copy_(before)
    backward(result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_write_to_the_logits_is_an_error_that_names_the_patch(dtype):
    check_each_write("transformers.loss", causal_loss(logits := randn(4, 32, dtype=dtype) * 1), logits)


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
        slot.use(configs[(turn * (place + 1)) % len(configs)])


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(5, torch.float32), (77, torch.float16), pytest.param(9001, torch.bfloat16, marks=pytest.mark.integration)],
)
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


def test_a_write_to_a_norms_input_is_an_error_that_names_the_patch():
    h = randn(4, 64, dtype=torch.bfloat16) * 1
    check_each_write(LLAMA, LlamaRMSNorm(64).to(DEVICE, torch.bfloat16)(h), h)


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (5, 15, torch.bfloat16),
        (2**19 + 5 if ON_GPU else 2701, 2, torch.float32),
        pytest.param(1237 if ON_GPU else 3, 5120, torch.float16, marks=pytest.mark.integration),
        pytest.param(2, 24576, torch.bfloat16, marks=pytest.mark.integration),
        pytest.param(2, 33000, torch.bfloat16, marks=pytest.mark.integration),
    ],
)
def test_any_tiles_of_a_norm_agree_and_see_a_write_to_any_place(gpu_candidates, rows, width, dtype):
    layer = patched_norm(width, dtype)
    for turn, place in enumerate([(1, 0), (-1, -1), (rows // 2, width // 2)][: None if ON_GPU else 2]):
        h = randn(rows, width, dtype=dtype) * 1
        h.data[0, :2] = torch.tensor([torch.nan, torch.inf])
        mix_candidates(turn)
        backward(y := layer(h))
        next_value(h.data, *place)
        with refused("any"):
            backward(y)


def test_a_write_to_unaligned_rows_changes_no_gradient():
    x = randn(2, 1027, dtype=torch.bfloat16)
    y = patched_norm(1027, torch.bfloat16)(h := x * 1)
    (expected,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    h.data.mul_(2)
    backward(y)
    assert torch.equal(x.grad, expected)


def patched_norm(width, dtype):
    serve, weight = norms.patch_site("rms_norm", "any").call, randn(width, dtype=dtype)
    return lambda x: serve(norms.Formula("rms_norm", "rms", 1e-6), x, weight)


@pytest.mark.parametrize("first_width", [64, 128])
def test_a_write_to_a_strided_input_of_torchs_norm_is_an_error_whatever_came_first(first_width):
    layer = torch.nn.RMSNorm(64).to(DEVICE)
    layer((randn(4, first_width) * 1)[:, :64])
    backward(y := layer(h := (randn(4, 128) * 1)[:, :64]))
    h.data.neg_()
    with refused("torch.rms_norm"):
        backward(y)


def test_a_write_to_a_norms_gate_is_an_error():
    h, gate = (randn(4, 64, dtype=torch.bfloat16) * 1 for _ in range(2))
    backward(y := Qwen3NextRMSNormGated(64).to(DEVICE, torch.bfloat16)(h, gate))
    gate.data.neg_()
    with refused("transformers.qwen3_next.Qwen3NextRMSNormGated"):
        backward(y)


@pytest.mark.parametrize(
    ("width", "hooked"),
    [(80, False), (80, True), (1027, False), pytest.param(33000, False, marks=pytest.mark.integration)],
)
def test_a_write_to_a_weight_of_which_stock_saves_a_copy_changes_no_gradient(gpu_candidates, width, hooked):
    layer, x = GemmaRMSNorm(width).to(DEVICE), randn(2, width, dtype=torch.bfloat16)
    layer.weight.data.normal_()
    (expected,) = torch.autograd.grad(ops.rms_norm(x, layer.weight, eps=layer.eps, zero_centered=True).sum(), x)
    hooks = (lambda saved: saved.clone() if saved.ndim > 1 else saved, lambda saved: saved)
    with torch.autograd.graph.saved_tensors_hooks(*hooks) if hooked else contextlib.nullcontext():
        y = layer(x)
    layer.weight.data.add_(1)
    backward(y)
    assert torch.equal(x.grad, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_write_to_what_the_stock_norm_saves_too_has_its_meaning_there(dtype):
    def gradient():
        torch.manual_seed(0)
        layer, x = LlamaRMSNorm(64).to(DEVICE, dtype), randn(4, 64, dtype=dtype)
        y = layer(h := x * 1)
        layer.weight.data.mul_(3)
        if dtype is torch.float32:
            h.data.neg_()
        backward(y)
        return x.grad.float()

    ours = gradient()
    assert tk.report().calls["rms_norm"] == {"triton": 1, "torch": 0}
    tk.disable()
    assert (ours - gradient()).norm() < 0.03 * ours.norm()


def check_writes_change_nothing(compute, *leaves):
    """Backward gives the same gradients after a write to each operand."""
    result = compute(*(operands := [each * 1 for each in leaves]))
    gradients = functools.partial(torch.autograd.grad, result, leaves, torch.randn_like(result), retain_graph=True)
    expected = gradients()
    for each in operands:
        each.data.mul_(-2).add_(1)
    assert all(map(torch.equal, gradients(), expected))
    writes.check_alarms()


@pytest.fixture
def routed(monkeypatch):
    route_small_calls()
    if not ON_GPU:  # where PyTorch's RMSNorm saves a copy. Its LayerNorm saves the input, as both do on a GPU.
        monkeypatch.setattr(norms, "_rms_norm", lambda x, shape, weight, eps: torch.layer_norm(x, shape, weight))


def test_a_write_to_the_input_of_a_small_norm_changes_no_gradient(routed):
    check_writes_change_nothing(LlamaRMSNorm(64).to(DEVICE, torch.bfloat16), randn(4, 64, dtype=torch.bfloat16))
    assert tk.report().calls["rms_norm"] == {"triton": 0, "torch": 1}


@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_a_write_to_the_weight_of_a_small_norm_changes_no_gradient(routed, kind):
    serve = norms.patch_site(op := f"{kind}_norm", "any").call
    check_writes_change_nothing(functools.partial(serve, norms.Formula(op, kind, 1e-6)), randn(4, 64), randn(64))
    assert tk.report().calls[op] == {"triton": 0, "torch": 1}


def copies(compute, *operands):
    """The shapes of what a call clones, once its kind is known."""
    compute(*operands)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        compute(*operands)
    return [tuple(event.input_shapes[0]) for event in profile.events() if event.name == "aten::clone"]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_a_small_norm_copies_nothing_that_the_stock_one_saves(routed, kind, autocast):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        assert not copies(kind(64).to(DEVICE), randn(4, 64))


def test_a_small_norm_copies_only_its_input_and_only_for_a_backward(routed):
    layer, x = LlamaRMSNorm(64).to(DEVICE, torch.bfloat16), randn(4, 64, dtype=torch.bfloat16)
    assert copies(layer, x) == [(4, 64)]
    with torch.no_grad():
        assert not copies(layer, x)


LAYERS = {"transformers.loss": lambda: causal_loss, GEMMA: lambda: GemmaRMSNorm(64).to(DEVICE)}
each_layer = pytest.mark.parametrize("patch", LAYERS)
HOOKS = {
    "offloading": (lambda saved: saved.to("cpu", copy=True), lambda saved: saved.to(DEVICE)),
    "compressing": (lambda saved: (saved.bfloat16(), saved.dtype), lambda saved: saved[0].to(saved[1])),
}


@each_layer
@pytest.mark.parametrize("hooks", HOOKS.values(), ids=HOOKS)
def test_a_hook_that_keeps_a_copy_sets_no_alarm(patch, hooks):
    layer, x, grads = LAYERS[patch](), randn(4, 64, dtype=torch.float16), []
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
        result = LAYERS[patch]()(h := randn(4, 64, dtype=torch.float16) * 1)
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
        backward(
            checkpoint(
                block, randn(4, 64, dtype=torch.float16), factor, use_reentrant=reentrant, preserve_rng_state=False
            )
        )

    train(1)
    with refused(patch):
        train(2)


@pytest.mark.gpu
@each_layer
def test_a_graph_sets_the_alarm_only_if_it_holds_a_write(patch):
    layer, x, factor = LAYERS[patch](), randn(4, 64, dtype=torch.float16), torch.ones((), device=DEVICE)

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
