"""An MLP's gate is fused for what it computes, and its layers are called as the stock code calls them."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2FN

import tuned_kernels as tk
from helpers import DEVICE, randn, route_small_calls
from processes import run_ranks
from tuned_kernels.state import current, restart
from tuned_kernels_patches.recognition import composite
from tuned_kernels_patches.recognition.activations import ACTIVATION

WIDTH, INNER = 8, 24


class Layers(nn.Module):
    def __init__(self, act, **attributes):
        super().__init__()
        self.gate, self.up, self.both = (nn.Linear(WIDTH, width) for width in (INNER, INNER, 2 * INNER))
        self.down, self.drop, self.act = nn.Linear(INNER, WIDTH), nn.Dropout(0.5), copy.deepcopy(act)
        vars(self).update(attributes)


def pair(forward, act="silu", **attributes):
    """An MLP with this forward, and its like with the swapped one."""
    kinds = [type("MLP", (Layers,), {"forward": forward}) for _ in range(2)]
    kinds[1].forward = composite.for_method(ACTIVATION, ACTIVATION.fewest_elements, kinds[1], "test.mlp", forward)
    stock, swapped = (kind(ACT2FN[act] if isinstance(act, str) else act, **attributes).to(DEVICE) for kind in kinds)
    swapped.load_state_dict(stock.state_dict())
    return stock, swapped


def outcome(mlp, x, call=lambda mlp, x: mlp(x)):
    torch.manual_seed(1)
    y = call(mlp, x)
    upstream = torch.ones_like(y).cumsum(-1)
    return y, *torch.autograd.grad(y, [x, *mlp.parameters()], upstream, materialize_grads=True)


def check_fused(stock, swapped, x, **how):
    before = calls()["triton"]
    torch.testing.assert_close(outcome(swapped, x, **how), outcome(stock, x, **how), rtol=1e-4, atol=1e-4)
    assert calls()["triton"] > before, reasons()


def check_left_alone(stock, swapped, x, reason, **how):
    before = calls()["triton"]
    torch.testing.assert_close(outcome(swapped, x, **how), outcome(stock, x, **how), rtol=0, atol=0)
    assert (calls()["triton"], reason in reasons()) == (before, True), reasons()


def calls():
    return tk.report().calls["gated_activation"]


def reasons():
    return " ".join(each["reason"] for each in tk.report().fallbacks)


def llama(self, x):
    return self.down(self.act(self.gate(x)) * self.up(x))


def up_called_first(self, x):
    return self.down(self.up(x) * self.act(self.gate(x)))


def packed(self, x):
    gate, up = self.both(x).chunk(2, -1)
    return self.down(up * self.act(gate))


def gate_in_second_half(self, x):
    up, gate = self.both(x).chunk(2, -1)
    return self.down(self.drop(self.act(gate) * up))


def with_limit(self, x):
    gate = self.gate(x)
    return self.down(self.act(gate if self.limit is None else gate.clamp(max=self.limit)) * self.up(x))


@pytest.fixture
def x():
    return randn(2, 3, WIDTH)


@pytest.mark.parametrize(
    "forward",
    [
        llama,
        up_called_first,
        packed,
        gate_in_second_half,
        lambda self, x: self.down(F.silu(self.up(x)) * self.gate(x)),  # the names mean nothing
        lambda self, x: self.act(self.gate(x)) * self.up(x),
    ],
)
def test_each_wiring_runs_on_the_kernel(forward, x):
    check_fused(*pair(forward), x)


@pytest.mark.parametrize(
    "act", ["swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "relu", nn.GELU("tanh")]
)
def test_each_activation_runs_on_the_kernel(act, x):
    check_fused(*pair(llama, act), x * 3)


def split_at(self, x):
    gate, up = self.both(x).split(self.n, -1)
    return self.down(self.act(gate) * up)


def sliced_at(self, x):
    both = self.both(x)
    return self.down(self.act(both[..., : self.n]) * both[..., self.n :])


@pytest.mark.parametrize(
    ("forward", "n"),
    [
        (split_at, INNER),
        (split_at, (INNER, INNER)),
        (sliced_at, INNER),
        (lambda self, x: self.down(self.act((h := self.both(x))[..., : self.n // 2]) * h[..., self.n // 2 :]), 48),
        (lambda self, x: self.down(self.act((h := self.both(x))[..., :24]) * h[..., 24:]), None),
    ],
)
def test_a_packed_projection_may_be_cut_at_a_column_that_the_code_names(forward, n, x):
    check_fused(*pair(forward, n=n), x)


def test_a_look_alike_that_is_cut_at_a_named_column_is_left_alone_for_its_true_reason(x):
    check_left_alone(*pair(sliced_at, "quick_gelu", n=INNER), x, "its values match none of our formulas")


SHARED = []


@settings(max_examples=10)
@given(rows=st.lists(st.integers(1, 3), min_size=1, max_size=3), scale=st.integers(-3, 0), transposed=st.booleans())
def test_one_swapped_mlp_takes_inputs_of_any_shape(rows, scale, transposed):
    SHARED[:] = SHARED or pair(packed)
    x = randn(*rows, WIDTH) * 10.0**scale
    check_fused(*SHARED, x.transpose(0, -2) if transposed else x)


@pytest.mark.parametrize("forward", [llama, up_called_first])
def test_the_projections_run_once_each_in_the_stock_order_with_their_hooks(forward, x):
    mlps, seen = pair(forward), []
    for mlp in mlps:
        for name in ("gate", "up", "down"):
            getattr(mlp, name).register_forward_hook(lambda _, __, y, name=name: (seen.append(name), F.dropout(y))[1])
    check_fused(*mlps, x)
    assert seen[:3] == seen[3:]


def test_a_call_that_no_kernel_takes_still_runs_each_projection_once(x):
    mlps, seen = [mlp.double() for mlp in pair(llama)], []
    mlps[1].gate.register_forward_hook(lambda *_: seen.append("gate"))
    check_left_alone(*mlps, x.double(), "float64")
    assert seen == ["gate"]


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.down(self.act(self.gate(x).clamp(max=1e6)) * self.up(x)), "clamp"),
        (lambda self, x: llama(self, x) * 2, "computes with the result of down"),
        (lambda self, x: llama(self, x) + x, "computes with the result of down"),
        (lambda self, x: self.down(self.act(self.gate(x) * 1.001) * self.up(x)), "none of our formulas"),
        (lambda self, x: self.down(self.act(g := self.gate(x)) * self.up(x) - F.relu(g - 1e3)), "none of our formulas"),
        (lambda self, x: self.down(F.dropout(self.act(self.gate(x)) * self.up(x))), "dropout"),
        (lambda self, x: self.down(self.drop(self.act(self.gate(x))) * self.up(x)), "drop: it is a torch.nn.Dropout"),
        (lambda self, x: self.down(self.act(self.gate(x))), "has no gate"),
        (lambda self, x: self.down(self.act(self.gate(x)) * self.gate(x)), "for two purposes"),
        (lambda self, x: self.down((self.act(self.gate(x)) * self.up(x)).to(x.dtype)), "more with its input"),
        (lambda self, x: llama(self, x) * 2 if hasattr(self.up, "bias") else llama(self, x), "reads up.bias"),
        (lambda self, x: llama(self, x) * 2 if isinstance(self.up, torch.Size) else llama(self, x), "reads up."),
        (lambda self, x: llama(self, x) * 2 if x.shape[0] > 100 else llama(self, x), "branches on its input's shape"),
    ],
)
def test_a_look_alike_runs_its_own_forward_and_the_report_says_why(forward, reason, x):
    check_left_alone(*pair(forward), x, reason)


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        ("quick_gelu", "none of our formulas"),
        ("gelu_10", "uses gelu"),
        ("relu2", "square"),
        ("prelu", "not a plain activation"),
        (nn.RReLU(), "rrelu"),
        (nn.SiLU(inplace=True), "silu in place"),
        (nn.ReLU(inplace=True), "relu in place"),
    ],
)
def test_an_unknown_activation_runs_as_it_is(act, reason, x):
    check_left_alone(*pair(llama, act), x, reason)


def test_an_attribute_or_a_new_activation_decides_at_each_call(x):
    mlps = pair(with_limit, limit=None)
    for limit, act in [(None, "silu"), (0.1, "silu"), (None, "gelu"), (None, "silu")]:
        for mlp in mlps:
            mlp.limit, mlp.act = limit, ACT2FN[act]
        check_fused(*mlps, x) if limit is None else check_left_alone(*mlps, x, "clamp")


def test_a_replaced_forward_of_the_activations_class_or_function_of_torch_is_followed(x, monkeypatch):
    mlps = pair(llama)
    check_fused(*mlps, x)
    with monkeypatch.context() as patch:
        patch.setattr(type(mlps[0].act), "forward", lambda self, x: x.tanh())
        check_left_alone(*mlps, x, "none of our formulas")
    with monkeypatch.context() as patch:
        patch.setattr(F, "silu", lambda x: x.sigmoid())
        check_left_alone(*mlps, x, "uses silu")
    check_fused(*mlps, x)


def test_a_replaced_entry_of_transformers_table_of_activations_is_followed(x, monkeypatch):
    mlps = pair(lambda self, x: self.down(ACT2FN["silu"](self.gate(x)) * self.up(x)))
    check_fused(*mlps, x)
    monkeypatch.setattr(ACT2FN["silu"].__class__, "forward", lambda self, x: x.tanh())
    check_left_alone(*mlps, x, "none of our formulas")


def doubling(layer, *given):
    return given[-1] * 2 if isinstance(layer, nn.SiLU) else None


@pytest.mark.parametrize(
    ("observe", "reason"),
    [
        (lambda act: act.register_forward_hook(doubling), "act has hooks"),
        (lambda act: act.register_forward_pre_hook(lambda _, given: given[0] * 2), "act has hooks"),
        (lambda act: act.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)), "act has hooks"),
        (lambda act: nn.modules.module.register_module_forward_hook(doubling), "all layers"),
    ],
)
def test_an_activation_is_called_for_as_long_as_it_has_a_hook(observe, reason, x):
    mlps = pair(llama, "swish")
    check_fused(*mlps, x)
    with observe(mlps[0].act), observe(mlps[1].act):
        check_left_alone(*mlps, x, reason)
    check_fused(*mlps, x)


def test_an_activation_with_a_forward_of_its_own_keeps_it(x):
    mlps = pair(llama)
    for mlp in mlps:
        mlp.act.forward = torch.tanh
    check_left_alone(*mlps, x, "forward of its own")


def test_a_hook_may_be_gone_when_a_checkpoint_recomputes(x):
    def call(mlp, x):
        with mlp.act.register_forward_hook(lambda *_: None):
            return checkpoint(mlp, x, use_reentrant=False)

    check_left_alone(*pair(llama), x, "has hooks", call=call)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_under_checkpointing_and_autocast_has_the_stock_dtype_and_dropout(reentrant, x):
    results = []
    for mlp in pair(gate_in_second_half):
        torch.manual_seed(1)
        with torch.autocast(DEVICE, torch.bfloat16):
            y = checkpoint(mlp, x, use_reentrant=reentrant)
        y.sum().backward()
        results.append((y, mlp.both.weight.grad))
    torch.testing.assert_close(*results, rtol=0.03, atol=0.03)
    assert calls() == {"triton": 2, "torch": 0}


def test_counting_flops_keeps_the_kernel_on(x):
    with FlopCounterMode(display=False):
        pair(llama)[1](x)
    assert calls() == {"triton": 1, "torch": 0}


def test_a_result_keeps_the_order_in_memory_that_a_projection_gave_it(x):
    mlps = pair(lambda self, x: self.act(self.gate(x)) * self.up(x))
    for mlp in mlps:
        mlp.gate.register_forward_hook(lambda _, __, y: y.transpose(0, 1).contiguous().transpose(0, 1))
    assert mlps[1](x).stride() == mlps[0](x).stride() != (3 * INNER, INNER, 1)


def test_a_relus_gate_may_be_edited_after_the_call(x):
    def call(mlp, x):
        gates = []
        with mlp.gate.register_forward_hook(lambda _, __, y: gates.append(y)):
            y = mlp(x)
        gates[0].zero_()
        return y

    check_fused(*pair(llama, "relu"), x, call=call)


def test_a_small_call_runs_the_stock_forward_until_the_settings_change(x):
    mlps = pair(llama)
    route_small_calls(activation_elements=2 * x.numel())
    for _ in range(2):
        check_left_alone(*mlps, x, "too small")
    check_fused(*mlps, randn(4, 3, WIDTH))
    assert calls() == {"triton": 1, "torch": 2}
    route_small_calls(activation_elements=1)
    check_fused(*mlps, x)


def experts_gate(self, both):
    gate, up = both.chunk(2, -1)
    return self.act(gate) * up


@pytest.mark.parametrize("forward", [llama, packed, experts_gate])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_warm_up_of_small_calls_meets_the_keys_of_a_later_large_one(forward, autocast, x):
    def call(mlp, x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return mlp(x)

    mlps = pair(forward)
    route_small_calls(activation_elements=2 * x.numel())
    check_left_alone(*mlps, x, "too small", call=call)
    tk.freeze()
    outcome(mlps[1], randn(4, 3, WIDTH), call)
    assert (calls(), tk.report().misses, len(tk.report().configs)) == ({"triton": 1, "torch": 1}, 0, 2)


def test_small_calls_with_no_gradients_meet_the_forwards_key(x):
    _, mlp = pair(llama)
    route_small_calls(activation_elements=2 * x.numel())
    with torch.no_grad():
        assert torch.equal(mlp(x), mlp(x))
        tk.freeze()
        mlp(randn(4, 3, WIDTH))
    assert (calls(), tk.report().misses, len(tk.report().configs)) == ({"triton": 1, "torch": 2}, 0, 1)


def test_a_small_call_after_the_freeze_runs_one_frame_of_ours(x):
    _, mlp = pair(llama)
    route_small_calls(activation_elements=2 * x.numel())
    mlp(x)
    tk.freeze()
    mlp(x)
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_globals["__name__"]))
    try:
        mlp(x)
    finally:
        sys.setprofile(None)
    assert [each for each in frames if each.startswith("tuned_kernels")] == [composite.__name__]


@pytest.mark.parametrize("forward", [llama, gate_in_second_half])
def test_the_freeze_may_fall_between_a_small_call_and_its_recomputation(forward, x):
    def call(mlp, x):
        y = checkpoint(mlp, x, use_reentrant=False)
        tk.freeze()
        return y

    route_small_calls(activation_elements=2 * x.numel())
    check_left_alone(*pair(forward), x, "too small", call=call)
    assert (len(tk.report().configs), calls()["torch"]) == (2, 2)


def tensor_parallel_mlp(rank, join):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    join()
    torch.manual_seed(0)
    mesh, (stock, swapped), x = init_device_mesh("cpu", (2,)), pair(llama), randn(2, 3, WIDTH)
    for local in (True, False):
        plan = {name: ColwiseParallel(use_local_output=local) for name in ("gate", "up")} | {"down": RowwiseParallel()}
        results = [mlp(x) + 0 for mlp in (parallelize_module(copy.deepcopy(swapped), mesh, plan), stock)]
        torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), x)) for y in results))
    counted, keys = calls(), set(current().tuner.slots)
    restart(current().settings)
    route_small_calls(activation_elements=2 * x.numel())
    parallelize_module(swapped, mesh, plan)(x)
    assert (set(current().tuner.slots), calls()["triton"]) == (keys, 0)
    return counted


def test_a_tensor_parallel_mlp_fuses_its_shards_and_meets_their_keys_in_a_small_call():
    assert run_ranks(tensor_parallel_mlp, 2, on_cpu=True) == [{"triton": 2, "torch": 0}] * 2


def test_the_input_may_be_given_by_its_name(x):
    check_fused(*pair(llama), x, call=lambda mlp, x: mlp(x=x))


def test_layers_whose_activations_are_alike_share_their_probes(x, monkeypatch):
    _, first = pair(llama, "gelu_pytorch_tanh")
    first(x)
    monkeypatch.setattr("tuned_kernels_patches.recognition.probing.in_isolation", None)
    type(first)(ACT2FN["gelu_pytorch_tanh"]).to(DEVICE)(x)
    assert calls() == {"triton": 2, "torch": 0}


def test_a_tracer_or_the_compiler_sees_the_stock_forward(x):
    stock, swapped = pair(llama)
    assert torch.equal(torch.fx.symbolic_trace(swapped)(x), stock(x))
    assert torch.equal(torch.jit.trace(swapped, x, check_trace=False)(x), stock(x))
    assert torch.equal(torch.export.export(swapped, (x,)).module()(x), stock(x))
    assert torch.equal(torch.compile(swapped, backend="eager", fullgraph=True)(x), stock(x))
    assert calls()["triton"] == 0
