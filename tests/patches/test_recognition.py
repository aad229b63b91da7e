"""A norm is swapped for what it computes, and nothing else is."""

import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import all_reduce, is_initialized
from torch.utils.checkpoint import checkpoint

import tuned_kernels as tk
from helpers import DEVICE, assert_rounded, exact_norm, randn
from tuned_kernels.patching.registry import Declined
from tuned_kernels_patches.recognition import engine
from tuned_kernels_patches.recognition.norms import NORMS

WIDTH = 16


class Base(torch.nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 2, WIDTH))
        vars(self).update({"eps": 1e-2} | attributes)


def pair(forward, **attributes):
    """A layer with this forward, and its like with the swapped one."""
    stock, swapped = (type("Norm", (Base,), {"forward": forward}) for _ in range(2))
    swapped.forward = engine.for_forward(NORMS, swapped, "test.norm", forward)
    return stock(**attributes).to(DEVICE), swapped(**attributes).to(DEVICE)


def unit(x, eps, axis=-1):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + eps)


def plain(self, x):
    return self.weight * unit(x, self.eps)


def kernel_calls():
    return sum(calls["triton"] for calls in tk.report().calls.values())


def reasons():
    return " ".join(each["reason"] for each in tk.report().fallbacks)


def result(layer, *arguments, **options):
    y = layer(*arguments, **options)
    leaves = [each for each in (*arguments, layer.weight) if getattr(each, "requires_grad", False)]
    return y, *torch.autograd.grad(y, leaves, torch.ones_like(y).cumsum(-1), materialize_grads=True)


def groups(self, x):
    return self.weight * unit(x.view(*x.shape[:-1], 2, -1), self.eps).view(x.shape)


@pytest.mark.parametrize(
    ("op", "forward"),
    [
        ("rms_norm", plain),
        ("rms_norm", lambda self, x: (1 + self.weight) * unit(x, self.eps)),
        ("rms_norm", lambda self, x: self.weight * unit(x, 0.25)),  # eps is there, and is not used
        ("rms_norm", groups),
        ("layer_norm", lambda self, x: self.weight * unit(x - x.mean(-1, keepdim=True), self.eps)),
        ("layer_norm", lambda self, x: F.layer_norm(x, x.shape[-1:], self.weight + 1, None, self.eps)),
        ("gated_rms_norm", lambda self, x, gate: self.weight * unit(x, self.eps) * F.silu(gate)),
        ("gated_rms_norm", lambda self, x, gate: self.weight * unit(x * gate.sigmoid(), self.eps)),
    ],
)
def test_each_formula_runs_on_its_kernel(op, forward):
    stock, swapped = pair(forward)
    arguments = [randn(2, 3, WIDTH) for _ in range(forward.__code__.co_argcount - 1)]
    exact = result(stock.double(), *(each.detach().double().requires_grad_() for each in arguments))
    for ours, theirs in zip(result(swapped, *arguments), exact, strict=True):
        assert_rounded(ours, theirs)
    assert tk.report().calls[op] == {"triton": 1, "torch": 0}


@settings(max_examples=15)
@given(eps=st.floats(1e-12, 10), rows=st.lists(st.integers(1, 3), min_size=1, max_size=3), scale=st.integers(-6, 2))
def test_any_eps_is_found(eps, rows, scale):
    _, layer = pair(plain, eps=eps)
    x, before = randn(*rows, WIDTH) * 10.0**scale, kernel_calls()
    assert_rounded(layer(x), exact_norm("rms_norm", x.double(), layer.weight.double(), eps=eps))
    assert kernel_calls() == before + 1


def by_shape(self, x):
    return plain(self, x) * (2 if x.shape[0] > 100 else 1)


def by_value(self, x):
    return plain(self, x) * (2 if x.sum() > 1e30 else 1)


def by_dtype(self, x):
    return self.weight * unit(x, self.eps if x.dtype == torch.float32 else 0.5)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps), "none of our formulas"),
        (lambda self, x: self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-8), "none of our formulas"),
        (lambda self, x: self.weight * unit(x, self.eps, 1), "none of our formulas"),
        (lambda self, x: self.weight * unit(x, self.eps, 3), "fails on a probe|Dimension out of range"),
        (lambda self, x: self.weight * x / (x.var(-1, keepdim=True) + self.eps).sqrt(), "none of our formulas"),
        (lambda self, x: self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps).detach(), "detach"),
        (lambda self, x: plain(self, x).clamp(-1e4, 1e4), "clamp"),
        (lambda self, x: F.dropout(plain(self, x), 0.0), "dropout"),
        (lambda self, x: plain(self, x).squeeze(1), "squeeze"),  # which does nothing until a sample has one token
        (by_shape, "branches on its input's shape"),
        (by_value, "gt"),
        (by_dtype, "depend on the dtype"),
    ],
)
def test_a_look_alike_runs_its_own_forward_and_the_report_says_why(forward, reason):
    stock, swapped = pair(forward)
    x = randn(2, 3, WIDTH, dtype=torch.bfloat16)
    if "|" in reason:
        with pytest.raises(IndexError, match=reason):
            swapped(x)
    else:
        torch.testing.assert_close(result(swapped, x), result(stock, x), rtol=0, atol=0)
    assert (kernel_calls(), reason.partition("|")[0] in reasons()) == (0, True), reasons()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.weight * unit(x, 1e-4 if torch.is_autocast_enabled(DEVICE) else 1e-6),
        lambda self, x: plain(self, x) * (2 if torch.is_autocast_enabled(DEVICE) else 1),
    ],
    ids=["eps", "scale"],
)
def test_a_formula_that_autocast_changes_runs_its_own_forward_there(forward):
    (stock, swapped), x = pair(forward), randn(2, WIDTH) / 100
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(swapped(x), stock(x))
    assert (kernel_calls(), "depend on autocast" in reasons()) == (0, True)


def communicates(self, x):
    dist.all_reduce(x)


def communicates_later(self, x):
    if is_initialized():
        all_reduce(x)


def counts(self, x):
    self.calls += 1


def prints(self, x):
    print(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (communicates, "communicates"),
        (communicates_later, "communicates"),
        (counts, "changes its module"),
        (prints, "uses print"),
        (lambda self, x: unit(x, 1 if torch.is_inference_mode_enabled() else 0.1), "grad mode"),
        (lambda self, x: unit(x, 0.1).to(x.dtype if torch.is_grad_enabled() else torch.bfloat16), "grad mode"),
    ],
)
def test_a_forward_with_an_effect_is_declined_without_being_run(forward, reason):
    with pytest.raises(Declined, match=reason):
        pair(forward)


def test_the_probe_stops_before_a_random_draw_or_a_write_to_a_buffer():
    def tracks(self, x):
        self.seen.add_(1)
        return plain(self, x)

    x = randn(2, WIDTH)
    layer = pair(tracks, seen=torch.zeros(WIDTH, device=DEVICE))[1]
    layer(x)
    assert layer.seen.tolist() == [1] * WIDTH
    results = []
    for layer in pair(lambda self, x: plain(self, x) + torch.randn_like(x)):
        torch.manual_seed(1)
        results.append(layer(x))
    assert torch.equal(*results)


def test_a_flag_decides_for_each_instance_and_at_each_call():
    stock, swapped = pair(lambda self, x: plain(self, x) if self.flag else plain(self, x) * 2, flag=True)
    x = randn(2, WIDTH)
    for flag, eps, calls in [(True, 0.1, 1), (False, 0.1, 1), (True, 0.5, 2), (True, 0.1, 3)]:
        for layer in (stock, swapped):
            layer.flag, layer.eps = flag, eps
        torch.testing.assert_close(swapped(x), stock(x))
        assert kernel_calls() == calls


def with_any_bias(self, x):
    y = self.weight * unit(x - x.mean(-1, keepdim=True), self.eps)
    return y if getattr(self, "bias", None) is None else y + self.bias


@pytest.mark.parametrize("order", list(itertools.permutations(["parameter", "registered None", "None", "absent"], 2)))
def test_instances_that_differ_only_in_a_parameter_each_get_their_own_formula(order):
    x, classes = randn(3, WIDTH), [type(each) for each in pair(with_any_bias)]
    for bias in (*order, *order):
        stock, swapped = layers = [each() for each in classes]
        for layer in layers:
            if bias == "None":
                layer.bias = None
            elif bias != "absent":
                layer.register_parameter("bias", torch.nn.Parameter(torch.ones(WIDTH)) if bias == "parameter" else None)
        torch.testing.assert_close(result(swapped.to(DEVICE), x), result(stock.to(DEVICE), x), rtol=1e-4, atol=1e-4)
    assert kernel_calls() == 4


def test_a_repeated_call_follows_the_grad_mode_a_frozen_weight_and_new_settings():
    (stock, swapped), x = pair(plain), randn(3, WIDTH).detach()
    for _ in range(2):
        with torch.no_grad():
            assert not swapped(x).requires_grad
        torch.testing.assert_close(result(swapped, x), result(stock, x))
        assert not swapped.requires_grad_(False)(x).requires_grad
        swapped.requires_grad_(True)
    assert kernel_calls() == 6
    tk.enable(include=())
    swapped(x)
    assert kernel_calls() == 1


def test_an_argument_decides_for_each_call():
    def forward(self, x, gate=None, twice=False, extra=None):
        y = plain(self, x) if gate is None else plain(self, x) * F.silu(gate)
        return y * 2 if twice else y if extra is None else y + extra

    (stock, swapped), x, other = pair(forward), randn(2, WIDTH), randn(2, WIDTH)
    for options, calls in [({}, 1), ({"twice": True}, 1), ({"gate": other}, 2), ({"extra": other}, 2), ({}, 3)]:
        torch.testing.assert_close(swapped(x, **options), stock(x, **options))
        assert kernel_calls() == calls


def test_a_subclass_that_overrides_a_helper_is_probed_for_itself():
    _, layer = pair(lambda self, x: self.weight * self.scaled(x))
    kinds = [
        type("Sub", (type(layer),), {"scaled": scaled})
        for scaled in (lambda self, x: unit(x, self.eps), lambda self, x: x * 2)
    ]
    x = randn(2, WIDTH)
    torch.testing.assert_close([kind().to(DEVICE)(x) for kind in kinds], [plain(layer, x), layer.weight * x * 2])
    assert kernel_calls() == 1


def test_a_subclass_with_a_list_among_its_attributes_runs_the_stock_forward():
    layers = pair(lambda self, x: self.weight * unit(x, self.eps, self.axes))
    stock, swapped = (type("Sub", (type(layer),), {"axes": [-2, -1]})().to(DEVICE) for layer in layers)
    x = randn(2, WIDTH)
    assert torch.equal(swapped(x), stock(x))
    assert "uses a list" in reasons()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_under_checkpointing_and_autocast_leaves_the_random_state_alone(reentrant):
    x, gradients = randn(2, WIDTH, dtype=torch.bfloat16), []
    state = torch.get_rng_state()
    for layer in pair(plain):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = checkpoint(layer, x, use_reentrant=reentrant)
        y.sum().backward()
        gradients.append((y.dtype, layer.weight.grad))
    assert gradients[0][0] == gradients[1][0]
    torch.testing.assert_close(gradients[0][1], gradients[1][1], rtol=0.02, atol=0.02)
    assert (kernel_calls(), torch.equal(state, torch.get_rng_state())) == (2, True)


def test_a_first_call_on_the_meta_device_or_in_inference_mode_spoils_no_later_one():
    stock, swapped = pair(plain)
    with torch.device("meta"):
        assert copy.deepcopy(swapped).to("meta")(torch.ones(2, WIDTH)).is_meta
    with torch.inference_mode():
        swapped(torch.ones(2, WIDTH, device=DEVICE))
    x = randn(2, WIDTH)
    torch.testing.assert_close(result(swapped, x), result(stock, x), rtol=1e-4, atol=1e-4)
    assert kernel_calls() == 2


def test_a_tracer_sees_the_stock_forward():
    stock, swapped = pair(plain)
    x = randn(2, WIDTH)
    assert torch.equal(torch.fx.symbolic_trace(swapped)(x), stock(x))
    assert torch.equal(torch.jit.trace(swapped, x, check_trace=False)(x), stock(x))
    assert torch.equal(torch.export.export(swapped, (x,)).module()(x), stock(x))


def test_threads_that_make_their_first_calls_at_once_all_get_the_kernel():
    (stock, swapped), x, start = pair(plain), randn(2, WIDTH), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (start.wait(), swapped(x))[1], range(4)))
    torch.testing.assert_close(results, [stock(x)] * 4)
    assert kernel_calls() == 4
