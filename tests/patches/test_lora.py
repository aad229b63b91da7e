"""A LoRA layer with one plain adapter runs in fewer operators, and gives stock's bits."""

import contextlib
import copy
import inspect
import textwrap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from peft.tuners.lora import layer as peft_layer
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tuned_kernels as tk
from helpers import DEVICE, randn, tiny_qwen3
from tuned_kernels.dispatch.fallback import COMPILED, FUSED

pytestmark = pytest.mark.integration

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
KIND = torch.device(DEVICE).type


def config(**options):
    return LoraConfig(**{"r": 4, "target_modules": ["0"], "init_lora_weights": False, **options})


def adapted(base=BF16, adapter=FP32, **options):
    torch.manual_seed(0)
    layer = inject_adapter_in_model(config(**options), torch.nn.Sequential(torch.nn.Linear(16, 24, device=DEVICE)))[0]
    layer.to(adapter).base_layer.to(base)
    return layer


def autocast(dtype):
    return torch.autocast(KIND, dtype) if dtype else contextlib.nullcontext()


def trained(layer):
    return [each for each in layer.parameters() if each.requires_grad]


def step(layer, narrow=BF16, call=lambda layer, x: layer(x), shape=(3, 5), upstream=1.0):
    """The result, the gradients, and the next random numbers."""
    torch.manual_seed(1)
    x = randn(*shape, 16, dtype=layer.base_layer.weight.dtype)
    with autocast(narrow):
        y = call(layer, x * 1)
    grad = (torch.randn(y.shape, device=DEVICE) * upstream).to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *trained(layer)], grad, materialize_grads=True), randn(4, grad=False)]


def outcomes():
    return {each["reason"]: each["calls"] for each in tk.report().fallbacks if each["op"] == "lora"}


def enable():
    tk.enable(include=["peft.lora"])


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=ours.numel() > 0 and 1 not in ours.shape)


def assert_as_stock(run):
    expected = run()
    enable()
    assert_same(run(), expected)


def nodes_of(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and each not in nodes]
    return [each.name() for each in nodes]


# The dtypes of the base layer, the adapter and autocast.
DTYPES = [(BF16, FP32, BF16), (FP16, FP32, FP16), (FP32, FP32, BF16), (FP16, FP32, BF16), (BF16, FP16, BF16)]
DTYPES += [(BF16, BF16, BF16), (BF16, BF16, None), (FP16, FP16, None), (FP32, FP32, None), (BF16, FP32, None)]


@pytest.mark.parametrize("alpha", [2, 5])
@pytest.mark.parametrize(("base", "adapter", "narrow"), DTYPES)
def test_results_and_gradients_are_as_close_to_float64_as_stocks(base, adapter, narrow, alpha):
    layer = adapted(base, adapter, lora_alpha=alpha)
    x, grad = randn(3, 5, 16, dtype=base), randn(3, 5, 24, dtype=BF16, grad=False)

    def run(layer, x, narrow):
        with autocast(narrow):
            y = layer(x)
        return [y, *torch.autograd.grad(y, [x, *trained(layer)], grad.to(y.dtype))]

    exact, stock = run(copy.deepcopy(layer).double(), x.double(), None), run(layer, x, narrow)
    enable()
    rounding = max(torch.finfo(each).eps for each in (base, adapter, narrow or base))
    for ours, theirs, wanted in zip(run(layer, x, narrow), stock, exact, strict=True):
        assert (ours.dtype, ours.stride(), ours._is_view()) == (theirs.dtype, theirs.stride(), theirs._is_view())
        assert (ours - wanted).norm() <= min(1.01 * (theirs - wanted).norm(), 4 * rounding * wanted.norm())
    assert outcomes() == {FUSED: 1}


def test_any_plain_call_has_stocks_bits_and_random_numbers():
    stock = peft_layer.Linear.forward
    enable()

    @settings(max_examples=80)
    @given(
        dtypes=st.sampled_from(DTYPES),
        shape=st.lists(st.integers(0, 5), min_size=1, max_size=3),
        scaling=st.sampled_from([1.0, 2.0, 16.0, 0.0, -1.5, 0.3, 3]),
        dropout=st.sampled_from([torch.nn.Identity(), torch.nn.Dropout(0.0), torch.nn.Dropout(0.5)]),
        training=st.booleans(),
        frozen=st.sampled_from(["base_layer", "lora_A", "lora_B"]),
    )
    def check(dtypes, shape, scaling, dropout, training, frozen):
        layer = adapted(*dtypes[:2])
        layer.scaling["default"], layer.lora_dropout["default"] = scaling, dropout.train(training)
        getattr(layer, frozen).requires_grad_(False)
        found, expected = step(layer, dtypes[2], shape=shape), step(layer, dtypes[2], stock, shape)
        assert_same(found, expected)

    check()
    assert list(outcomes()) == [FUSED]


@pytest.mark.parametrize(("scaling", "upstream"), [(2.0**-10, 1e4), (2.0**10, 1e-7)])
def test_fp16_gradients_are_scaled_before_their_products_can_overflow_or_underflow(scaling, upstream):
    layer = adapted(FP16)
    layer.scaling["default"] = scaling
    layer.lora_B["default"].weight.data.mul_(8)
    expected = step(layer, FP16, upstream=upstream)
    enable()
    found = step(layer, FP16, upstream=upstream)
    assert_same(found[1:], expected[1:])
    assert all(each.isfinite().all() and each.any() for each in found) and outcomes() == {FUSED: 1}


@pytest.mark.parametrize(("checkpointed", "spared"), [(False, 4), (True, 5)])
def test_the_graph_has_fewer_nodes_and_a_checkpoint_needs_no_copy_in_its_forward(checkpointed, spared):
    layer, x = adapted(), randn(3, 5, 16, dtype=BF16)

    def nodes():
        with autocast(BF16):
            return nodes_of(checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x))

    stock = nodes()
    enable()
    assert (len(stock) - len(nodes()), "CloneBackward0" in nodes()) == (spared, not checkpointed)


def edits(layer, x):
    x = x * 1
    y = layer(x)
    x.add_(1)
    x.data.mul_(2)
    return y.mul_(2).sin()


def with_hooks_that_keep_tensors(layer, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each):
        return edits(layer, x)


def checkpointed(function, reentrant=False):
    return lambda layer, x: checkpoint(function, layer, x, use_reentrant=reentrant)


@pytest.mark.parametrize(
    "call",
    [edits, with_hooks_that_keep_tensors, checkpointed(edits), checkpointed(checkpointed(edits))],
    ids=["plain", "hooks", "checkpoint", "nested checkpoints"],
)
def test_the_input_and_the_result_may_be_edited_after_the_call(call):
    layer = adapted()
    assert_as_stock(lambda: step(layer, call=call))
    assert list(outcomes()) == [FUSED]


def test_a_checkpoint_may_use_an_input_from_inference_mode():
    layer = adapted()
    with torch.inference_mode():
        frozen = randn(3, 5, 16, dtype=BF16, grad=False)
    assert_as_stock(lambda: step(layer, call=checkpointed(lambda layer, _: layer(frozen))))
    assert list(outcomes()) == [FUSED]


def test_the_base_layer_is_called_with_the_input_and_its_result_is_not_written_to():
    layer, x, seen = adapted(), randn(3, 5, 16, dtype=BF16), []
    layer.base_layer.register_forward_hook(lambda _, given, result: seen.extend([*given, result, result.clone()]))
    enable()
    with autocast(BF16):
        layer(x)
    assert seen[0] is x and torch.equal(seen[1], seen[2]) and outcomes() == {FUSED: 1}


def test_second_derivatives_are_stocks():
    layer, x = adapted(FP32), randn(3, 5, 16)

    def run():
        (grad,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *trained(layer)])

    expected = run()
    enable()
    torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)
    assert outcomes() == {FUSED: 1}


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_may_run_the_stock_code_in_only_one_of_its_passes(watched):
    layer, x = adapted(lora_alpha=5), randn(3, 5, 16, dtype=BF16)

    def hooked(phase):
        hook = layer.lora_A["default"].register_forward_hook
        return hook(lambda *_: None) if phase == watched else contextlib.nullcontext()

    def run():
        with hooked("forward"), autocast(BF16):
            y = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)
        with hooked("backward"):
            return torch.autograd.grad(y.sum(), [x, *trained(layer)])

    assert_as_stock(run)
    assert outcomes() == {FUSED: 1, "a layer of the adapter has hooks": 1}


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_has_stocks_loss_and_gradients(reentrant, dropout):
    model = tiny_qwen3().to(BF16)
    model.set_attn_implementation("eager")  # whose backward is deterministic
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = get_peft_model(model, config(target_modules="all-linear", lora_dropout=dropout)).train()
    ids = torch.randint(50, (2, 8), device=DEVICE)

    def run():
        torch.manual_seed(1)
        model.zero_grad()
        with autocast(BF16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        return [loss, *(each.grad for each in trained(model))]

    assert_as_stock(run)
    assert list(outcomes()) == [FUSED] and outcomes()[FUSED] >= 13  # the recomputation may stop in the last layer


def test_changes_between_calls_are_followed():
    def run():
        model = get_peft_model(torch.nn.Sequential(adapted(FP32).base_layer), config(lora_dropout=0.5))
        model.add_adapter("other", config(r=2))
        tuner, layer = model.base_model, model.base_model.model[0]
        changes = [model.train, model.eval, lambda: layer.scale_layer(3), lambda: model.set_adapter("other")]
        changes += [tuner.disable_adapter_layers, tuner.enable_adapter_layers, layer.merge, layer.unmerge]
        changes += [lambda: tuner.set_adapter(["default", "other"]), lambda: layer.set_adapter("absent")]
        results = []
        for change in changes:
            change()
            results += step(layer)
        return results

    assert_as_stock(run)
    assert sorted(outcomes().values()) == [2, 2, 6] and outcomes()[FUSED] == 6


def doubled(function):
    return lambda *args: function(*args) * 2


def under_a_mode(layer, x):
    with FlopCounterMode(display=False):
        return layer(x)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("options", "call", "reason"),
    [
        ({"use_dora": True}, lambda layer, x: layer(x), "variant"),
        ({"lora_bias": True}, lambda layer, x: layer(x), "bias"),
        ({}, lambda layer, x: layer(x, adapter_names=["default", "__base__", "default"]), "more arguments"),
        ({}, lambda layer, x: layer(x.transpose(0, 1)), "not contiguous"),
        ({}, lambda layer, x: layer(x[0, 0]), "vector"),
        ({}, lambda layer, x: layer(x.as_subclass(Marked)).as_subclass(torch.Tensor), "not a plain tensor"),
        ({}, under_a_mode, "mode"),
    ],
)
def test_other_adapters_and_calls_run_the_stock_code(options, call, reason):
    layer = adapted(**options)
    assert_as_stock(lambda: step(layer, call=call))
    assert [reason in each for each in outcomes()] == [True]


def with_a_plain_tensor(layer, _):
    parameters = layer.lora_B["default"]._parameters
    parameters["weight"] = parameters["weight"].detach().requires_grad_()


def replacing(owner, name):
    return lambda layer, patch: patch.setattr(owner or layer, name, doubled(getattr(owner or layer, name)))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layer, _: layer.lora_B["default"].register_forward_hook(lambda *given: given[2] * 2), "hooks"),
        (lambda layer, _: layer.lora_dropout["default"].register_forward_hook(lambda *given: given[2] * 2), "hooks"),
        (lambda layer, _: layer.lora_dropout.update({"default": torch.nn.Tanh()}), "not a plain linear layer"),
        (
            lambda layer, _: parametrize.register_parametrization(layer.lora_A.default, "weight", torch.nn.Tanh()),
            "not a",
        ),
        (lambda layer, _: setattr(layer, "__class__", type("Own", (type(layer),), {})), "subclass"),
        (with_a_plain_tensor, "not a plain parameter"),
        (replacing(None, "_cast_input_dtype"), "another method"),
        (replacing(peft_layer.Linear, "_cast_input_dtype"), "another method"),
        (replacing(functional, "linear"), "has been replaced"),
        (replacing(torch.nn.Linear, "forward"), "has been replaced"),
        (replacing(torch.nn.Identity, "forward"), "has been replaced"),
    ],
)
def test_a_layer_that_is_changed_after_its_first_call_runs_the_stock_code(change, reason, monkeypatch):
    layer, stock = adapted(), peft_layer.Linear.forward
    enable()
    step(layer)
    change(layer, monkeypatch)
    assert_same(step(layer), step(layer, call=stock))
    assert [reason in each for each in outcomes() if each != FUSED] == [True] and outcomes()[FUSED] == 1


def test_the_compiler_traces_the_stock_code_in_one_graph():
    layer = adapted()
    expected = step(layer)
    enable()
    assert_same(step(layer, call=torch.compile(lambda layer, x: layer(x), backend="eager", fullgraph=True)), expected)
    assert list(outcomes()) == [COMPILED]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("* scaling", "* scaling * (1 if self.training else 2)", "uses training"),
        ("* scaling", "* scaling * getattr(self, 'gain', 1)", "uses gain"),
        ("* scaling", "/ scaling", "values or gradients differ"),
        ("lora_A(dropout(x))", "dropout(lora_A(x))", "values or gradients differ"),
        ("result.to(torch_result_dtype)", "result", "values or gradients differ"),
    ],
)
def test_the_forward_of_another_release_is_left_alone(old, new, reason, monkeypatch):
    source, defined = textwrap.dedent(inspect.getsource(peft_layer.Linear.forward)), {}
    exec(source.replace(old, new), vars(peft_layer), defined)
    monkeypatch.setattr(peft_layer.Linear, "forward", defined["forward"])
    layer = adapted()
    assert_as_stock(lambda: step(layer))
    (patch,) = [each for each in tk.report().patches if each["name"] == "peft.lora"]
    assert reason in " ".join([patch["reason"], *outcomes()]) and FUSED not in outcomes()
    tk.disable()  # before the stock forward is put back


@pytest.mark.parametrize("enabled_first", [False, True])
def test_a_lora_layer_is_not_taken_for_an_mlp(enabled_first):
    if enabled_first:
        tk.enable()
    model = get_peft_model(tiny_qwen3(), LoraConfig(target_modules="all-linear"))
    if not enabled_first:
        tk.enable()
    patches = [each for each in tk.report(model).patches if each["target"].startswith("peft.tuners.lora.")]
    assert [(each["name"], each["state"]) for each in patches] == [("peft.lora", "applied")]
