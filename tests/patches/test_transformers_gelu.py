"""A layer that spells a GELU out runs PyTorch's fused operator, and every other activation is left as it is."""

import importlib
import math
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, PretrainedConfig, PreTrainedModel
from transformers.activations import ACT2CLS, ACT2FN, NewGELUActivation

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, assert_rounded, randn, route_small_calls
from tuned_kernels.dispatch.fallback import DTENSOR, FUSED

pytestmark = pytest.mark.integration

PATCHES = "transformers.activations.*"
SCALE = math.sqrt(2 / math.pi)


class ErfGelu(nn.Module):
    """It saves no tensor of the caller's."""

    def forward(self, x):
        return x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))


class WideningGelu(nn.Module):
    """As NewGELU is under autocast on a GPU."""

    def forward(self, x):
        return 0.5 * x * (1.0 + torch.tanh(SCALE * (x + 0.044715 * torch.pow(x.float(), 3.0))))


class Holder(PreTrainedModel):
    def __init__(self, layer):
        super().__init__(PretrainedConfig())
        self.layer = layer
        self.post_init()


def build(name):
    """A layer of a model, which is how the plugin finds a class that is not one of Transformers'."""
    return Holder(ACT2FN[name] if isinstance(name, str) else name()).layer


def outcomes():
    return {each["reason"]: each["calls"] for each in tk.report().fallbacks if each["op"] == "gelu"}


def with_gradient(layer, x, upstream=None):
    y = layer(x)
    return y, *torch.autograd.grad(y, x, torch.ones_like(y) if upstream is None else upstream.to(y.dtype))


def exact_gelu(x, is_erf=False):
    return 0.5 * x * (1 + (torch.erf(x / math.sqrt(2)) if is_erf else torch.tanh(SCALE * (x + 0.044715 * x**3))))


def tiny_gpt2():
    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, initializer_range=0.2, use_cache=False)
    return GPT2LMHeadModel(config).to(DEVICE).eval()


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_accurate", ErfGelu, WideningGelu])
def test_a_result_and_its_gradient_are_rounded_once_and_have_the_stock_dtype(name):
    stock, upstream = build(name).forward, randn(5, 99, grad=False).bfloat16()
    tk.enable()
    layer = build(name)
    for dtype in FLOATS:
        for autocast in (False, True):
            x = (3 * randn(5, 99)).to(dtype)
            with torch.autocast(DEVICE, torch.float16 if dtype is torch.float16 else torch.bfloat16, autocast):
                ours, expected = with_gradient(layer, x, upstream), with_gradient(stock, x, upstream)
            exact = with_gradient(lambda x: exact_gelu(x, name is ErfGelu), x.double(), upstream.to(ours[0].dtype))
            assert [each.dtype for each in ours] == [each.dtype for each in expected]
            assert ours[0].grad_fn.name() == "GeluBackward0"
            for result, wanted in zip(ours, exact, strict=True):
                assert_rounded(result.detach(), wanted.detach())
    assert outcomes() == {FUSED: 6}


@pytest.mark.parametrize("name", ["gelu_new", ErfGelu, WideningGelu])
def test_an_input_of_any_shape_and_layout_gives_the_stock_layout(name):
    stock = build(name).forward
    tk.enable()
    layer = build(name)

    @settings(max_examples=40)
    @given(st.lists(st.integers(0, 4), max_size=4), st.data())
    def check(shape, data):
        x = randn(*[2 * size for size in shape], dtype=torch.bfloat16)
        x = x[tuple(slice(None, None, data.draw(st.integers(1, 2))) for _ in shape)]
        x = x.permute(data.draw(st.permutations(range(len(shape)))))
        x = x.expand(2, *x.shape) if data.draw(st.booleans()) else x
        y, expected = layer(x), stock(x)
        torch.testing.assert_close(y, expected, rtol=0.02, atol=0.02)
        if 0 not in y.shape:
            assert y.squeeze().stride() == expected.squeeze().stride()

    check()
    assert list(outcomes()) == [FUSED]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", ErfGelu])
def test_infinities_and_nans_give_what_they_do_in_stock_and_no_gradient_overflows_sooner(name, dtype):
    largest = torch.finfo(dtype).max
    sizes = torch.tensor([0, 50, 300, largest**0.4, largest**0.6, largest / 4, math.inf, math.nan], device=DEVICE)
    x = torch.cat([sizes, -sizes]).repeat(9).to(dtype).requires_grad_()  # the CPU has other code for the last few
    expected, expected_grad = with_gradient(build(name), x)
    tk.enable()
    y, grad = with_gradient(build(name), x)
    torch.testing.assert_close(y, expected, equal_nan=True)
    finite = expected_grad.isfinite()
    torch.testing.assert_close(grad[finite], expected_grad[finite])
    assert (grad[x.isnan()].isnan().all(), outcomes()) == (True, {FUSED: 1})


@pytest.mark.parametrize("name", [ErfGelu, WideningGelu])
@pytest.mark.parametrize("edit", [torch.Tensor.zero_, lambda x: x.data.zero_()], ids=["counted", "uncounted"])
def test_an_input_that_stock_does_not_save_may_be_edited_for_the_first_time_after_the_freeze(name, edit):
    tk.enable(table="none")
    layer, x = build(name), randn(3, 8, dtype=torch.bfloat16)
    _, expected = with_gradient(layer, x * 1)
    tk.freeze()
    y = layer(hidden := x * 1)
    edit(hidden)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)
    assert outcomes() == {FUSED: 2}


def test_an_input_that_stock_saves_is_saved_with_no_copy_and_nothing_else_is():
    tk.enable()
    layer, x, saved = build("gelu_new"), randn(3, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.data_ptr()), lambda _: x):
        layer(x)
    assert saved == [x.data_ptr()]


def test_only_the_activations_that_spell_a_gelu_out_get_a_patch():
    kinds = {each[0] if isinstance(each, tuple) else each for each in dict.values(ACT2CLS)}
    stock = {kind: kind.forward for kind in kinds}
    tk.enable()
    patched = {kind.__name__ for kind in kinds if kind.forward is not stock[kind]}
    assert patched == {"NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"}
    tk.enable(exclude=["*activation*"])
    assert all(kind.forward is stock[kind] for kind in kinds)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda _, x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3))), "match none"),
        (lambda _, x: 0.5 * x * (1 + torch.erf(x.clamp(max=1e9) / 2**0.5)), "clamp"),
        (lambda _, x: 0.5 * x * (1 + torch.erf(x / 2**0.5)) if x.shape[-1] > 8 else x * 2, "shape"),
        (lambda _, x: (0.5 * x * (1 + torch.erf(x / 2**0.5))).contiguous(), "in memory"),
    ],
)
def test_a_layer_that_computes_something_else_runs_as_it_is(forward, reason):
    tk.enable()
    layer, x = build(type("Gelu", (nn.Module,), {"forward": forward})), randn(8, 3).T
    assert torch.equal(layer(x), forward(layer, x))
    assert [reason in each for each in outcomes()] == [True], outcomes()


def test_a_changed_constant_of_the_layer_is_noticed():
    stock = build("gelu_accurate").forward.__func__
    tk.enable()
    layer, x = build("gelu_accurate"), randn(3, 8)
    layer(x)
    layer.precomputed_constant = 1.0
    assert torch.equal(layer(x), stock(layer, x))
    assert (outcomes()[FUSED], len(outcomes())) == (1, 2)


def test_a_dtensor_runs_the_stock_code():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    x = randn(4, 8, grad=False).cpu()
    expected = ACT2FN["gelu_new"](x)
    tk.enable()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        y = ACT2FN["gelu_new"](DTensor.from_local(x, init_device_mesh("cpu", (1,)), [Shard(1)]))
    finally:
        torch.distributed.destroy_process_group()
    assert (torch.equal(y.to_local(), expected), y.placements) == (True, (Shard(1),))
    assert list(outcomes()) == [DTENSOR if DEVICE == "cpu" else "NewGELUActivation: the tensors are on cpu"]


@pytest.mark.parametrize("enabled_first", [False, True])
def test_a_hub_kernel_stays(enabled_first):
    if enabled_first:
        tk.enable()
    layer, x = build("gelu_new"), randn(3, 8)
    layer.forward = MethodType(lambda _, x: x, layer)  # as `kernelize` does, once it has fetched a kernel
    tk.enable()
    assert (layer(x) is x, outcomes()) == (True, {})


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gpt2_has_the_stock_loss_and_gradients_at_a_size_that_no_kernel_would_take(checkpointed):
    model, ids = tiny_gpt2().train(), torch.randint(50, (2, 9), device=DEVICE)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def step():
        torch.manual_seed(1)
        return (loss := model(ids, labels=ids).loss), torch.autograd.grad(loss, list(model.parameters()))

    expected = step()
    tk.enable(include=[PATCHES])
    route_small_calls()
    torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-5)
    assert outcomes() == {FUSED: 4 if checkpointed else 2}
    rows = [(each["layer"], each["op"], each["owner"], each["reason"]) for each in tk.report(model).layers]
    assert ("transformer.h.1.mlp.act", "gelu", "PyTorch", FUSED) in rows


def test_gpt2_generates_the_stock_tokens():
    model, ids = tiny_gpt2(), torch.randint(50, (1, 3), device=DEVICE)
    options = {"max_new_tokens": 4, "pad_token_id": 0, "use_cache": True}
    expected = model.generate(ids, **options)
    tk.enable(include=[PATCHES])
    assert torch.equal(model.generate(ids, **options), expected)
    assert outcomes() == {FUSED: 8}


def test_the_line_at_the_freeze_says_that_the_calls_are_fused_and_the_job_is_not_called_idle(caplog):
    tk.enable(table="none")
    build("gelu_new")(randn(3, 8))
    tk.freeze()
    assert ("left to PyTorch: gelu (fused)" in caplog.text, tk.report().warnings) == (True, [])


@pytest.mark.parametrize(("excluded", "owner"), [([], "not seen"), ([PATCHES], "PyTorch")])
def test_a_layer_that_has_not_called_the_patch_is_listed_as_a_gelu(excluded, owner):
    tk.enable(exclude=excluded)
    assert [(each["op"], each["owner"]) for each in tk.report(Holder(ACT2FN["gelu_new"])).layers] == [("gelu", owner)]


class LookingUpMLP(nn.Module):
    """Its probe calls the activation's class, and so its patch."""

    def __init__(self, config):
        super().__init__()
        self.gate, self.up, self.name = nn.Linear(8, 16), nn.Linear(8, 16), config.hidden_act

    def forward(self, x):
        return ACT2FN[self.name](self.gate(x)) * self.up(x)


def llama_mlp(config):
    return importlib.import_module("transformers.models.llama.modeling_llama").LlamaMLP(config)


@pytest.mark.parametrize("make", [llama_mlp, LookingUpMLP])
@pytest.mark.parametrize("first", [[], [PATCHES], ["*MLP.activation*"]], ids=["both", "the MLP", "the GELU"])
def test_a_gated_mlp_keeps_its_kernel_whichever_patch_comes_first_and_its_probes_count_nothing(make, first):
    config = SimpleNamespace(hidden_size=8, intermediate_size=16, hidden_act="gelu_new", mlp_bias=False)
    model, x, stock = Holder(make(config)).to(DEVICE), randn(2, 3, 8), NewGELUActivation.forward
    expected, gated, fused = with_gradient(model.layer, x), 0, 0
    for excluded in (first, [], [PATCHES], [], ["*MLP.activation*"], []):
        tk.enable(exclude=excluded)
        assert (NewGELUActivation.forward is stock) == (excluded == [PATCHES])
        torch.testing.assert_close(with_gradient(model.layer, x), expected)
        gated, fused = (gated, fused + 1) if excluded == ["*MLP.activation*"] else (gated + 1, fused)
        assert tk.report().calls["gated_activation"] == {"triton": gated, "torch": 0}, tk.report().fallbacks
        assert outcomes() == ({FUSED: fused} if fused else {})


def test_a_gated_mlp_whose_call_is_small_gets_the_fused_operator():
    tk.enable()
    route_small_calls()
    config = SimpleNamespace(hidden_size=8, intermediate_size=16, hidden_act="gelu_new", mlp_bias=False)
    mlp, x = llama_mlp(config).to(DEVICE), randn(2, 3, 8)
    assert torch.equal(mlp(x), mlp.down_proj(F.gelu(mlp.gate_proj(x), approximate="tanh") * mlp.up_proj(x)))
    assert outcomes() == {FUSED: 1}
