"""What the stock EmbeddingBag allows, the patched one allows, with the same meaning."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

import tuned_kernels as tk
from helpers import DEVICE, assert_rounded, draw_bags, exact_bags, randn, route_small_calls


def make(mode="sum"):
    return torch.nn.EmbeddingBag(7, 8, mode=mode, device=DEVICE), *draw_bags(7, [3, 0, 7])


def beside_stock(run, layer, *leaves):
    """Compare the result of `run` and the gradients that it leaves, without the plugin and with it."""
    results = []
    for switch in (tk.disable, tk.enable):
        switch()
        results.append([run(), *(each.grad for each in (*layer.parameters(), *leaves))])
        for each in (*layer.parameters(), *leaves):
            each.grad = None
    torch.testing.assert_close(results[1], results[0])
    return tk.report().calls["embedding_bag"]


@pytest.mark.parametrize("small", [False, True])
def test_a_parametrized_weight_is_computed_once(small):
    (layer, ids, offsets), computed = make(), []
    parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
    layer.parametrizations.weight.register_forward_hook(lambda *_: computed.append(1))
    tk.enable()
    if small:
        route_small_calls()
    layer(ids, offsets)
    assert (computed, tk.report().calls["embedding_bag"]) == ([1], {"triton": int(not small), "torch": int(small)})


def test_a_mode_and_a_replaced_function_see_the_call(monkeypatch):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    (layer, ids, offsets), seen, stock = make(), [], F.embedding_bag
    tk.enable()
    pooled = layer(ids, offsets)
    with Watching():
        layer(ids, offsets)
    assert stock in seen
    monkeypatch.setattr(F, "embedding_bag", lambda *args: 2 * stock(*args))
    torch.testing.assert_close(layer(ids, offsets), 2 * pooled)


def test_negated_views_keep_their_sign():
    (layer, ids, offsets), weights, upstream = make(), randn(10), randn(3, 8, grad=False)

    def run():
        layer(ids, offsets, weights).backward(torch._neg_view(upstream))
        return layer(ids, offsets, torch._neg_view(weights))

    assert beside_stock(run, layer, weights) == {"triton": 1, "torch": 2}


def test_a_hook_that_rounds_saved_tensors_changes_only_what_it_changes_in_stock():
    def run():
        with saved_tensors_hooks(lambda x: x.bfloat16() if x.is_floating_point() else x, widen):
            pooled = layer(ids, offsets, weights)
        pooled.sum().backward()
        return pooled

    def widen(x):
        return x.float() if x.is_floating_point() else x

    for mode, weights in (("mean", None), ("sum", randn(10))):
        layer, ids, offsets = make(mode)
        assert beside_stock(run, layer, *[weights] * (mode == "sum")) == {"triton": 1, "torch": 0}


def test_a_hook_that_unpacks_to_another_dtype_leaves_the_gradients_right():
    (layer, ids, offsets), weights = make(), randn(10)
    wide = [each.detach().double().requires_grad_() for each in (layer.weight, weights)]
    exact_bags(ids, wide[0], offsets, per_sample_weights=wide[1]).sum().backward()
    tk.enable()
    with saved_tensors_hooks(lambda x: x.double() if x.is_floating_point() else x.long(), lambda x: x):
        layer(ids, offsets, weights).sum().backward()
    for result, exact in zip((layer.weight, weights), wide, strict=True):
        assert_rounded(result.grad, exact.grad)
    assert "another dtype" in tk.report().fallbacks[0]["reason"]


def test_an_output_that_is_not_in_the_loss_gives_no_gradient():
    class Dropping(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    (layer, ids, offsets), weights = make(), randn(10)
    tk.enable()
    Dropping.apply(layer(ids, offsets, weights)).sum().backward()
    assert (layer.weight.grad, weights.grad, tk.report().calls["embedding_bag"]["triton"]) == (None, None, 1)


def test_the_weight_and_the_output_may_be_edited_before_backward():
    layer, ids, offsets = make("mean")

    def run():
        pooled = layer(ids, offsets).mul_(3)
        layer.weight.detach().mul_(1)
        pooled.sum().backward()
        return pooled

    assert beside_stock(run, layer) == {"triton": 1, "torch": 0}
