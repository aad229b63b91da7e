"""The norm classes of the installed Transformers."""

import copy
import importlib
import itertools

import pytest
import torch

import norm_census
import tuned_kernels as tk
from helpers import DEVICE, FLOATS, assert_rounded, exact_norm, randn
from processes import run_ranks

MIXES = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)]


def defined_by(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def results(specimen, x_dtype, weight_dtype, exact=False):
    layer = copy.deepcopy(specimen.layer).to(weight_dtype)
    arguments = [each.to(x_dtype, copy=True) for each in specimen.arguments]
    if exact:
        layer, arguments = layer.double(), [each.double() for each in arguments]
    leaves = [*(each.requires_grad_() for each in arguments), *(p for p in layer.parameters() if p.requires_grad)]
    y = layer(*arguments)
    upstream = torch.linspace(-2, 1, y.numel(), device=DEVICE).bfloat16().view(y.shape).to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, leaves, upstream, materialize_grads=True)


def stock_results(specimen, mix):
    """In the dtypes themselves, and in float64; or None where the stock layer refuses the mix."""
    try:
        return results(specimen, *mix), results(specimen, *mix, exact=True)
    except RuntimeError:
        return None


def walk_every_norm_class(rank, join):
    found = {kind: each for kind in norm_census.norm_classes() if (each := norm_census.specimens(kind))}
    cases = [(each, mix, stock_results(each, mix)) for calls in found.values() for each in calls for mix in MIXES]
    tk.enable()
    swapped = {kind for kind, calls in found.items() if all(norm_census.outcome(each)[1] for each in calls)}
    for specimen, mix, expected in cases:
        if expected:
            name, before = type(specimen.layer).__name__, norm_census.kernel_calls()
            for ours, stock, exact in zip(results(specimen, *mix), *expected, strict=True):
                rounding = max(torch.finfo(stock.dtype).eps, 2e-5) * exact.norm()
                assert ours.dtype == stock.dtype, (name, mix)
                assert (ours - exact).norm() <= (stock - exact).norm() + rounding, (name, mix)
            assert norm_census.kernel_calls() != before or type(specimen.layer) not in swapped, (name, mix)
    return len(swapped), len(found)


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_nine_in_ten_row_norms_are_swapped_and_each_matches_its_stock_layer():
    """In a process of its own: hundreds of imported models would slow every later test."""
    [(swapped, found)] = run_ranks(walk_every_norm_class, 1)
    assert swapped >= 0.9 * found > 150


@pytest.mark.parametrize(
    ("model", "name"), [("llama", "LlamaRMSNorm"), ("olmo2", "Olmo2RMSNorm"), ("t5", "T5LayerNorm")]
)
@pytest.mark.integration
def test_a_norm_keeps_its_stock_dtype_for_every_mix(model, name):
    for x_dtype, weight_dtype in itertools.product(FLOATS, repeat=2):
        layer, x = defined_by(model, name)(32, eps=0.1), randn(3, 32, dtype=x_dtype)
        layer.weight = torch.nn.Parameter(randn(32, dtype=weight_dtype))
        dtype = layer(x).dtype
        tk.enable()
        y = layer(x)
        tk.disable()
        assert (y.dtype, tk.report().calls["rms_norm"]) == (dtype, {"triton": 1, "torch": 0})
        assert_rounded(y, exact_norm("rms_norm", x.double(), layer.weight.double(), eps=0.1))


def test_transposed_heads_come_back_in_the_stock_layers_order_in_memory():
    layer, x = defined_by("llama", "LlamaRMSNorm")(16).to(DEVICE), randn(2, 5, 3, 32)[..., :16].permute(2, 0, 1, 3)
    expected = layer(x)
    tk.enable()
    torch.testing.assert_close(layer(x), expected, check_stride=True)
    assert tk.report().calls["rms_norm"]["triton"] == 1


def test_the_l2norm_function_is_swapped_for_the_last_dimension_only():
    stock, x = defined_by("qwen3_next", "l2norm"), randn(2, 3, 8)
    tk.enable()
    l2norm = defined_by("qwen3_next", "l2norm")
    assert_rounded(l2norm(x, dim=-1, eps=0.1), exact_norm("l2_norm", x.double(), eps=0.1))
    assert torch.equal(l2norm(x, dim=1), stock(x, dim=1))
    assert tk.report().calls["l2_norm"]["triton"] == 1


def test_a_channels_first_instance_runs_the_stock_forward():
    kind, x = defined_by("convnext", "ConvNextLayerNorm"), randn(2, 8, 8, 8)
    layers = [kind(8, data_format=each).to(DEVICE) for each in ("channels_first", "channels_last")]
    expected = [layer(x) for layer in layers]
    tk.enable()
    torch.testing.assert_close([layer(x) for layer in layers], expected)
    assert tk.report().calls["layer_norm"]["triton"] >= 1
