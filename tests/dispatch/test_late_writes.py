"""A write that autograd does not count, and that first comes after the freeze, is right or is an error."""

import contextlib
import functools
import operator

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers import Phi3Config
from transformers.loss import loss_utils
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.glm import modeling_glm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3MLP
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import census
import tuned_kernels as tk
from causal_lms import batch
from helpers import DEVICE, ON_GPU, h100, randn, route_small_calls
from tuned_kernels import ops
from tuned_kernels.dispatch import in_place, writes
from tuned_kernels.ops.losses import call as losses
from tuned_kernels.ops.losses.formula import Formula
from tuned_kernels.ops.norms import call as norms
from tuned_kernels.state import current
from tuned_kernels.tuning import families
from tuned_kernels_patches.transformers.deferred_logits import HeadCall

LLAMA, GEMMA = "transformers.llama.LlamaRMSNorm", "transformers.gemma.GemmaRMSNorm"


@pytest.fixture(autouse=True)
def frozen():
    tk.enable(tune_budget_s=0, route="always")
    tk.freeze()


def backward(result):
    try:
        result.float().sum().backward(retain_graph=True)
    finally:
        wait_for_alarms()


def wait_for_alarms():
    """A kernel that still runs may set an alarm again."""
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


def test_a_write_to_strided_labels_changes_no_gradient():
    x, labels = randn(2, 3, 64), torch.arange(8, device=DEVICE).view(2, 4)
    loss = torch.nn.CrossEntropyLoss()(x.mT, labels[:, 1:])
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    labels.data.zero_()
    backward(loss)
    assert torch.equal(x.grad, expected)
    assert tk.report().calls["cross_entropy"] == {"triton": 1, "torch": 0}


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
    wait_for_alarms()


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


def test_a_write_to_a_shard_of_a_norms_input_is_an_error():
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, layer = init_device_mesh(DEVICE, (1,)), LlamaRMSNorm(64).to(DEVICE, torch.bfloat16)
        layer.weight = torch.nn.Parameter(DTensor.from_local(layer.weight.data, mesh, [Replicate()]))
        h = randn(4, 64, dtype=torch.bfloat16) * 1
        backward(y := layer(DTensor.from_local(h, mesh, [Shard(0)])).to_local())
        h.data.neg_()
        with refused(LLAMA):
            backward(y)
    finally:
        dist.destroy_process_group()


def test_a_write_to_tables_that_the_stock_rotary_copies_changes_no_gradient():
    q, cos, sin = randn(2, 2, 3, 16), *(randn(2, 3, 16, grad=False) for _ in range(2))
    y = sum(modeling_glm.apply_rotary_pos_emb(q, q * 2, cos, sin))
    (expected,) = torch.autograd.grad(y.sum(), q, retain_graph=True)
    cos.data.zero_()
    sin.data.zero_()
    backward(y)
    assert torch.equal(q.grad, expected)
    assert tk.report().calls["rotary"] == {"triton": 1, "torch": 0}


@pytest.mark.parametrize("kind", [LlamaMLP, Phi3MLP])
def test_a_write_to_the_gate_of_a_relu_changes_no_gradient(kind):
    config = Phi3Config(hidden_size=32, intermediate_size=24, hidden_act="relu", mlp_bias=False)
    mlp, x, projected = kind(config).to(DEVICE), randn(4, 32), []
    next(mlp.children()).register_forward_hook(lambda _, __, y: projected.append(y))
    y = mlp(x)
    (expected,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    projected[0].data[:, :24].neg_()
    backward(y)
    assert torch.equal(x.grad, expected)
    assert tk.report().calls["gated_activation"] == {"triton": 1, "torch": 0}


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize(
    "model_type",
    ["llama", "phi3", *(pytest.param(x, marks=pytest.mark.integration) for x in ("qwen3", "gemma3_text", "qwen3_moe"))],
)
def test_rotary_and_the_gates_of_common_models_copy_nothing(model_type, autocast, monkeypatch):
    model, copied, on_copies = census.tiny_model(model_type), [], in_place.on_copies

    def noting_copies(bound, *arguments):
        def call(*given):
            copied.extend(map(operator.is_not, got := on_copies(lambda *got: got, *arguments)(*given), given))
            return bound(*got)

        return call

    monkeypatch.setattr(in_place, "on_copies", noting_copies)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        model.to(torch.float32 if autocast else torch.bfloat16)(batch()["input_ids"])
    assert set(copied) == {False}
    assert all(tk.report().calls[op]["triton"] for op in ("rotary", "gated_activation"))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("case", ["a cast weight", "a bias", "a frozen body"])
def test_a_write_to_what_the_stock_head_does_not_save_changes_no_gradient(case, create_graph):
    def gradients(factor):
        torch.manual_seed(0)
        x, weight, bias = randn(6, 16, grad=case != "a frozen body"), randn(24, 16), randn(24)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=case == "a cast weight"):
            logits = HeadCall(x, weight, bias, may_change=False, is_small=False, on_read=print).logits()
            loss = loss_utils.ForCausalLMLoss(logits, torch.arange(6, device=DEVICE), 24)
        (bias if case == "a bias" else weight).data.mul_(factor)
        return torch.autograd.grad(loss, [each for each in (x, weight) if each.requires_grad], None, True, create_graph)

    assert all(map(torch.equal, gradients(3), gradients(1)))
    assert tk.report().calls["linear_cross_entropy"]["triton"] == 2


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
@pytest.mark.parametrize("unpack", [lambda saved: saved, torch.clone], ids=["keeps the tensor", "copies it late"])
def test_a_write_under_a_hook_changes_no_gradient(patch, unpack):
    def hooked(h):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            return LAYERS[patch]()(h)

    check_writes_change_nothing(hooked, randn(4, 64, dtype=torch.float16))


@each_layer
@pytest.mark.parametrize("direction", ["Forward", "Backward"])
def test_a_write_changes_no_gradient_where_a_kernel_cannot_be_built(patch, direction):
    layer, x = LAYERS[patch](), randn(4, 64, dtype=torch.float16)
    layer(x)
    (slot,) = (each for each in current().tuner.slots.values() if direction in type(each.key).__name__)
    slot.use(None)
    check_writes_change_nothing(layer, x)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def gradient_within(context):
    def differentiate(result, x):
        with context():
            return torch.autograd.grad(result, x, torch.ones_like(result), retain_graph=True)[0]

    return differentiate


def compiled_autograd(backend):
    torch._dynamo.reset()
    return torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True))


FALLBACKS = {
    "differentiated": lambda y, x: torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0],
    "batched": lambda y, x: torch.autograd.grad(y, x, torch.ones_like(y)[None], True, is_grads_batched=True)[0][0],
    "under vmap": lambda y, x: torch.vmap(lambda v: torch.autograd.grad(y, x, v, True)[0])(torch.ones_like(y)[None])[0],
    "under a mode": gradient_within(Watching),
    "compiled": gradient_within(functools.partial(compiled_autograd, "aot_eager")),
}


@each_layer
@pytest.mark.parametrize("way", FALLBACKS)
def test_a_backward_that_falls_back_to_pytorch_is_verified_too(patch, way):
    x = randn(4, 64, dtype=torch.float16)
    result = LAYERS[patch]()(h := x * 1)
    expected = gradient_within(contextlib.nullcontext)(result, x)
    assert (FALLBACKS[way](result, x) - expected).norm() < 0.01 * expected.norm()
    assert tk.report().calls["cross_entropy" if patch == "transformers.loss" else "rms_norm"]["torch"]
    h.data.mul_(2)
    with refused(patch):
        try:
            FALLBACKS[way](result, x)
        finally:
            wait_for_alarms()


def test_a_double_backward_has_the_forwards_weight_and_an_input_of_its_own():
    def second_gradients(factor):
        torch.manual_seed(0)
        x, weight = randn(4, 64), randn(64)
        y = norms.patch_site("rms_norm", "any").call(norms.Formula("rms_norm", "rms", 1e-6), h := x * 1, weight)
        weight.data.mul_(factor)
        (first,) = torch.autograd.grad(y, x, torch.randn_like(y), create_graph=True)
        h.data.mul_(factor)
        return first, *torch.autograd.grad(first.square().sum(), (x, weight))

    assert all(map(torch.equal, second_gradients(3), second_gradients(1)))


def test_logits_that_get_other_data_keep_their_gradient():
    x = randn(4, 65)
    loss = torch.nn.CrossEntropyLoss()(logits := x * 1, torch.arange(4, device=DEVICE))
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    logits.data = torch.randn(4 * 65 + 1, device=DEVICE)[1:].view(4, 65)  # each row starts elsewhere in its vector
    backward(loss)
    assert torch.equal(x.grad, expected)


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
