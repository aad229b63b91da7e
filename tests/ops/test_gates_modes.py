"""Rotary and gated activations under what follows or reruns PyTorch's operators."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import tuned_kernels as tk
from gates import exact_gated, exact_rotary
from helpers import assert_rounded, randn


def ours(x, cos, sin):
    q, k = tk.ops.rotary(x.transpose(0, 1), 2 * x.transpose(0, 1), cos, sin)
    return tk.ops.gated_activation(q, k)


def exact(x, cos, sin):
    return exact_gated(*exact_rotary(x.transpose(0, 1), 2 * x.transpose(0, 1), cos, sin))


def gradient(function):
    return lambda x, *tables: torch.autograd.grad(function(x, *tables).square().sum(), x)[0]


def offloaded(function):
    def run(*operands):
        with torch.autograd.graph.save_on_cpu():
            return function(*operands)

    return run


def batched_gradients(function):
    def run(x, *tables):
        y = function(x, *tables)
        return torch.autograd.grad(y, x, torch.stack([y, -y]).detach(), is_grads_batched=True)[0]

    return run


def twice_with_the_graph_kept(function):
    def run(x, *tables):
        loss = function(x, *tables).sum()
        return sum(torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))

    return run


WAYS = {
    "vmap": lambda f: lambda x, *tables: torch.vmap(lambda each: f(each, *tables))(torch.stack([x, -x])),
    "jvp": lambda f: lambda x, *tables: torch.func.jvp(lambda each: f(each, *tables), (x,), (x,))[1],
    "make_fx": lambda f: lambda x, *tables: make_fx(lambda *given: f(*given))(x + 1, *tables)(x, *tables),
    "checkpoint": lambda f: gradient(lambda *given: checkpoint(f, *given, use_reentrant=False)),
    "offload": lambda f: gradient(offloaded(f)),
    "batched gradients": batched_gradients,
    "a second backward": twice_with_the_graph_kept,
}


@pytest.mark.parametrize("way", WAYS)
def test_results_are_right_after_a_plain_call_has_been_bound(way):
    operands = randn(3, 2, 16), randn(3, 8, grad=False), randn(3, 8, grad=False)
    gradient(ours)(*operands)
    assert [tk.report().calls[op]["triton"] for op in ("rotary", "gated_activation")] == [1, 1]
    wide = [each.double() for each in operands]
    assert_rounded(WAYS[way](ours)(*operands).detach(), WAYS[way](exact)(*wide).detach())


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_with_no_memory_get_shapes_and_no_launch(mode, launches):
    with mode():
        x = torch.empty(3, 2, 16, requires_grad=True)
        assert gradient(ours)(x, torch.empty(3, 8), torch.empty(3, 8)).shape == x.shape
    assert not launches


def test_saved_tensors_that_come_back_in_another_dtype_go_to_pytorch():
    operands = randn(3, 2, 16), randn(3, 8, grad=False), randn(3, 8, grad=False)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.double(), lambda x: x):
        y = ours(*operands)
    (grad,) = torch.autograd.grad(y.square().sum(), operands[0])
    assert_rounded(grad, gradient(exact)(*(each.double() for each in operands)))
    assert [tk.report().calls[op] for op in ("rotary", "gated_activation")] == [{"triton": 1, "torch": 1}] * 2
