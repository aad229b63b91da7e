"""A repeated call takes the bound call of its guard, and still follows all that decides its result."""

import copy
import functools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import tuned_kernels as tk
from helpers import DEVICE, assert_rounded, randn, route_small_calls
from tuned_kernels import session
from tuned_kernels.dispatch.site import CallSite
from tuned_kernels_patches.recognition import engine
from tuned_kernels_patches.recognition.norms import NORMS

WIDTH = 16
LARGE = 8  # rows


LIMITS = {"norm_elements": LARGE * WIDTH // 2}


@pytest.fixture(autouse=True, params=["in the warm-up", "frozen"])
def routed(request):
    tk.enable(include=())
    route_small_calls(**LIMITS)
    if request.param == "frozen":
        tk.freeze()


@pytest.fixture
def bindings(monkeypatch):
    """Its `call_count` is the number of calls that no guard has taken."""
    spy = mock.create_autospec(CallSite._call_new, side_effect=CallSite._call_new)
    monkeypatch.setattr(CallSite, "_call_new", spy)
    return spy


def plain(self, x):
    return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


def classes(forward, **shared):
    """A class with this forward, and its like with the swapped one."""

    def __init__(self, width=WIDTH):
        nn.Module.__init__(self)
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-2

    stock, swapped = (type("Norm", (nn.Module,), {"__init__": __init__, "forward": forward, **shared}) for _ in "12")
    swapped.forward = engine.for_forward(NORMS, swapped, "test.norm", forward)
    return stock, swapped


def layers(pair, width=WIDTH, **attributes):
    stock, swapped = (each(width).to(DEVICE) for each in pair)
    swapped.load_state_dict({name: each.uniform_(0.5, 2) for name, each in stock.state_dict().items()})
    for layer in (stock, swapped):
        vars(layer).update(attributes)
    return stock, swapped


def result(layer, x):
    y = layer(x)
    leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
    return y, *(torch.autograd.grad(y, leaves, torch.ones_like(y).cumsum(-1)) if y.requires_grad else ())


def assert_alike_twice(stock, swapped, x):
    for _ in range(2):
        torch.testing.assert_close(result(swapped, x), result(stock, x), rtol=1e-3, atol=1e-3)


def routes():
    """The calls that were small, and those that went to Triton."""
    report = tk.report()
    small = sum(each["calls"] for each in report.fallbacks if "too small" in each["reason"])
    return small, sum(calls["triton"] for calls in report.calls.values())


PAIRS = {
    "recognised": lambda: classes(plain),
    "RMSNorm": lambda: (nn.RMSNorm, tk.nn.RMSNorm),
    "LayerNorm": lambda: (nn.LayerNorm, tk.nn.LayerNorm),
}
each_pair = pytest.mark.parametrize("make", PAIRS.values(), ids=PAIRS)


@each_pair
def test_a_repeated_small_call_is_not_bound_again_and_a_large_one_goes_to_triton(make, bindings):
    pair = layers(make())
    assert_alike_twice(*pair, randn(3, WIDTH))
    bindings.reset_mock()
    assert_alike_twice(*pair, randn(LARGE - 1, WIDTH))
    assert (routes(), bindings.call_count) == ((4, 0), 0)
    assert_alike_twice(*pair, randn(LARGE, WIDTH))
    assert routes() == (4, 2)
    tk.enable(route="always", include=())
    assert_alike_twice(*pair, randn(3, WIDTH))
    assert routes() == (4, 4)


@each_pair
@pytest.mark.parametrize(
    ("tokens", "heads", "on_triton"), [(3, 1, False), (3, 2, False), (4, 1, True), (2, 4, True), (1, 7, False)]
)
def test_heads_of_few_tokens_are_routed_up_to_twice_the_size(make, tokens, heads, on_triton):
    route_small_calls(**LIMITS, norm_tokens=4)
    assert_alike_twice(*layers(make()), randn(1, tokens, heads, WIDTH))
    assert routes() == ((0, 2) if on_triton else (2, 0))


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
def test_a_layer_with_no_weight_is_bound_for_its_own_width_only(kind, bindings):
    stock, swapped = (each(WIDTH, elementwise_affine=False) for each in PAIRS[kind]())
    assert_alike_twice(stock, swapped, randn(3, WIDTH))
    bindings.reset_mock()
    assert_alike_twice(stock, swapped, randn(2, WIDTH))
    assert (routes(), bindings.call_count) == ((4, 0), 0)
    assert_alike_twice(*layers(PAIRS[kind]()), randn(2, WIDTH))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        type(swapped)(WIDTH + 1, elementwise_affine=False)(randn(2, WIDTH))


def test_a_layer_that_no_kernel_takes_is_decided_once(bindings):
    assert_alike_twice(*(layer.double() for layer in layers(PAIRS["LayerNorm"]())), randn(3, WIDTH).double())
    assert bindings.call_count == 1


CHANGES = {
    "eps": lambda layer: setattr(layer, "eps", layer.eps * 30 if layer.eps else 0.1),
    "frozen": lambda layer: layer.requires_grad_(not layer.weight.requires_grad),
    "weight": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.detach() + 0.25)),
    "no bias": lambda layer: setattr(layer, "bias", None),
    "double": nn.Module.double,
    "float": nn.Module.float,
    "eval": nn.Module.eval,
}


@each_pair
@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.sampled_from([(3,), (0,), (), (2, 2), (LARGE,)]))))
def test_any_sequence_of_changes_is_followed(make, changes):
    pair = layers(make())
    assert_alike_twice(*pair, randn(3, WIDTH))
    for change, rows in changes[:4]:
        for layer in pair:
            CHANGES[change](layer)
        assert_alike_twice(*pair, randn(*rows, WIDTH).to(pair[0].weight.dtype))


@each_pair
def test_autocast_and_a_transposed_input_keep_the_stock_dtype_and_order(make):
    stock, swapped = (layer.bfloat16() for layer in layers(make()))
    x = randn(2, 3, WIDTH, dtype=torch.bfloat16)
    for autocast, given_x in [(False, x), (True, x), (False, x.transpose(0, 1))] * 2:
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            results = [layer(given_x) for layer in (stock, swapped)]
        assert len({(y.dtype, y.stride()) for y in results}) == 1


def test_a_weight_or_an_input_that_broadcasts_runs_the_stock_forward():
    pair = classes(plain)
    assert_alike_twice(*layers(pair), randn(3, WIDTH))
    assert_alike_twice(*layers(pair, width=1), randn(3, WIDTH))
    assert_alike_twice(*layers(pair), randn(3, 1))
    assert routes() == (2, 0)


def test_a_formula_that_depends_on_the_rank_is_followed():
    pair = layers(classes(lambda self, x: self.weight * x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps)))
    for x in (randn(3, WIDTH), randn(2, 3, WIDTH)):
        assert_alike_twice(*pair, x)
    assert routes() == (2, 0)


def handled(self, x):
    try:
        return plain(self, x) * self.gain
    except Exception:
        return plain(self, x)


@pytest.mark.parametrize(
    ("forward", "shared"),
    [
        (lambda self, x: plain(self, x) * getattr(self, "gain", 1), {}),
        (lambda self, x: plain(self, x) * self.gain if hasattr(self, "gain") else plain(self, x), {}),
        (lambda self, x: plain(self, x) * self.__dict__.get("gain", 1), {}),
        (handled, {}),
        (lambda self, x: plain(self, x) * self.gain, {"gain": 1}),
    ],
    ids=["getattr", "hasattr", "dict", "handler", "class default"],
)
def test_an_attribute_that_no_layer_had_so_far_is_noticed(forward, shared):
    pair = classes(forward, **shared)
    for attributes in ({}, {"gain": 2}):
        assert_alike_twice(*layers(pair, **attributes), randn(3, WIDTH))
    assert routes() == (2, 0)


def test_a_subclass_that_overrides_a_helper_has_no_share_in_its_parents_bound_call():
    pair = classes(lambda self, x: self.helper(x), helper=plain)
    children = [type("Child", (each,), {"helper": lambda self, x: 2 * plain(self, x)}) for each in pair]
    for each in (pair, children):
        assert_alike_twice(*layers(each), randn(3, WIDTH))
    assert routes() == (2, 0)


def test_a_parametrized_weight_is_computed_as_often_in_a_recomputation():
    stock, swapped = layers((nn.RMSNorm, tk.nn.RMSNorm))
    for layer in (stock, swapped):
        parametrize.register_parametrization(layer, "weight", nn.Softplus())
    x = randn(3, WIDTH)
    grads = [torch.autograd.grad(checkpoint(each, x, use_reentrant=False).sum(), x) for each in (stock, swapped)]
    torch.testing.assert_close(*grads)


def test_an_eps_that_keeps_changing_leaves_few_bound_calls_behind_and_drops_none(bindings):
    stock, swapped = layers((nn.RMSNorm, tk.nn.RMSNorm))
    for eps in (*range(1, 261), 1):
        stock.eps = swapped.eps = eps / 10
        assert_alike_twice(stock, copy.deepcopy(swapped), randn(3, WIDTH))
    assert bindings.call_count == 256 + 2 * 4


def test_a_repeated_small_look_up_is_not_bound_again_and_a_large_one_goes_to_triton(bindings):
    route_small_calls(embedding_tokens=5)
    layer, small, large = nn.Embedding(9, WIDTH, device=DEVICE), *(torch.arange(n, device=DEVICE) // 2 for n in (4, 5))
    stock = [result(layer, ids) for ids in (small, large)]
    tk.enable(route="auto", include=("torch.embedding",))
    layer(small)
    bindings.reset_mock()
    torch.testing.assert_close(result(layer, small), stock[0])
    assert (routes(), bindings.call_count) == ((2, 0), 0)
    torch.testing.assert_close(result(layer, large), stock[1])
    assert routes() == (2, 1)
    tk.enable(route="always", include=("torch.embedding",))
    torch.testing.assert_close(result(layer, small), stock[0])
    assert routes() == (2, 2)


SCALE = 1


def scaled(self, x):
    return plain(self, x) * SCALE


REPLACEMENTS = {
    "a class's eps": lambda layer, _: setattr(type(layer), "shared", 0.5),
    "a helper method": lambda layer, _: setattr(type(layer), "helper", lambda self, x: 2 * plain(self, x)),
    "an instance's helper": lambda layer, _: setattr(layer, "helper", lambda x: layer.weight * x),
    "an eps by a property": lambda layer, _: setattr(type(layer), "eps", property(lambda self: 0.5)),
    "a global": lambda _, patch: patch.setitem(globals(), "SCALE", 2),
    "a helper function": lambda _, patch: patch.setitem(globals(), "plain", lambda self, x: self.weight * x),
    "a function of torch": lambda _, patch: patch.setattr(torch, "rsqrt", torch.exp),
}


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_whatever_the_code_uses_may_be_replaced_after_its_first_call(replace, monkeypatch):
    def helper(self, x):
        return (
            scaled(self, x)
            if self.shared == 1
            else self.weight * x * torch.rsqrt(x.pow(2).mean(-1, True) + self.shared)
        )

    pair, x = layers(classes(lambda self, x: self.helper(x), helper=helper, shared=1)), randn(3, WIDTH)
    assert_alike_twice(*pair, x)
    assert routes() == (2, 0)
    before = pair[0](x)
    for layer in pair:
        replace(layer, monkeypatch)
    assert not torch.allclose(pair[0](x), before)
    assert_alike_twice(*pair, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_swapped_forward_that_names_globals_of_its_own_module_can_be_scripted():
    class Gated(nn.Module):
        def forward(self, x, gate):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1) * nn.functional.silu(gate)

    arguments = randn(3, WIDTH), randn(3, WIDTH)
    expected = Gated()(*arguments)
    session.patches.offer_method("test.gated", Gated, "forward", functools.partial(engine.for_forward, NORMS, Gated))
    tk.enable(include="test.gated*")
    for layer in (Gated(), torch.jit.script(Gated())):
        torch.testing.assert_close(layer(*arguments), expected)
    assert routes() == (0, 1)


@pytest.mark.parametrize(("tokens", "on_triton"), [(LARGE // 2 - 1, 0), (LARGE // 2, 1)])
def test_a_16_bit_input_among_fp32_weights_is_routed_under_half_the_size(tokens, on_triton):
    x, weight = randn(tokens, WIDTH, dtype=torch.bfloat16), randn(WIDTH)
    y = tk.ops.rms_norm(x, weight, eps=1e-6, out_dtype=torch.float32)
    assert routes() == (1 - on_triton, on_triton)
    assert y.dtype is torch.float32
    assert_rounded(y.detach(), torch.rms_norm(x.double(), (WIDTH,), weight.double(), 1e-6).detach())


def test_a_small_layer_norm_skips_the_guard_but_only_once_its_keys_are_met(monkeypatch):
    tk.disable()
    tk.enable(include=())
    route_small_calls(**LIMITS)
    layer, small = tk.nn.LayerNorm(WIDTH, device=DEVICE), randn(3, WIDTH)
    with torch.no_grad():
        assert torch.equal(layer(small), layer(small))
    layer(small)
    assert [each["key"]["kernel"] for each in tk.report().configs] == ["norm_forward", "norm_backward"]
    tk.freeze()
    assert torch.equal(layer(small), torch.layer_norm(small, (WIDTH,), layer.weight, layer.bias))
    layer(randn(LARGE, WIDTH))
    assert (routes(), tk.report().misses) == ((4, 1), 0)
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda x, *_: 2 * x)
    assert torch.equal(layer(small), 2 * small)
