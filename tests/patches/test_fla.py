"""The L2 norms of the real fla, and of a stand-in for MindSpeed, which needs an NPU to import."""

import importlib
import sys

import pytest
import torch

import tuned_kernels as tk
from helpers import assert_rounded, exact_norm, kernel_names, limit_candidates, randn, record_launches
from processes import run_ranks


def check(l2norm, tokens, eps):
    x, upstream = randn(2, tokens, 3, 16), randn(2, tokens, 3, 16, grad=False)
    wide = x.detach().double().requires_grad_()
    y, exact = l2norm(x), exact_norm("l2_norm", wide, eps=eps)
    y.backward(upstream), exact.backward(upstream.double())
    assert_rounded(y.detach(), exact.detach())
    assert_rounded(x.grad, wide.grad)


def use_fla(rank, join, enabled_first):
    if enabled_first:
        tk.enable()
    from fla.modules import L2Norm

    launches, home = record_launches(), sys.modules[L2Norm.__module__]
    limit_candidates()
    tk.enable(warmup_steps=1)
    for tokens in (1, 7, 400):
        check(L2Norm(eps=0.5), tokens, 0.5)
        check(home.l2_norm, tokens, 1e-6)
        tk.step()
    return tk.report(), set(kernel_names(launches))


@pytest.mark.integration
@pytest.mark.parametrize("enabled_first", [False, True])
def test_flas_layer_and_function_run_our_kernels_at_any_token_count(enabled_first):
    [(report, kernels)] = run_ranks(use_fla, 1, enabled_first)
    assert (report.calls["l2_norm"], kernels) == ({"triton": 6, "torch": 0}, {"norm_forward", "norm_backward"})
    assert (report.misses, report.compiles_after_freeze, report.warnings) == (0, 0, [])


def transpose_for_fla(rank, join):
    tk.enable()
    from fla.modules import L2Norm

    x = randn(2, 5, 3, 16).transpose(1, 2)
    return [layer(x).is_contiguous() for layer in (L2Norm(), torch.compile(L2Norm(), backend="eager", fullgraph=True))]


def test_the_result_is_contiguous_as_flas_is_also_when_compiled():
    assert run_ranks(transpose_for_fla, 1) == [[True, True]]


def use_mindspeed(rank, join, folder, parameters):
    (home := folder / "mindspeed" / "ops" / "triton").mkdir(parents=True)
    (home / "l2norm.py").write_text(f"def l2norm({parameters}):\n    return 'stock'\n")
    sys.path.insert(0, str(folder))
    tk.enable()
    l2norm = importlib.import_module("mindspeed.ops.triton.l2norm").l2norm
    [patch] = [each for each in tk.report().patches if each["name"] == "mindspeed.l2_norm"]
    if patch["state"] == "applied":
        check(l2norm, 5, 0.25)
    return patch["reason"], l2norm(randn(2, 4).double()), tk.report().calls["l2_norm"]["triton"]


@pytest.mark.parametrize(
    ("parameters", "reason", "calls"),
    [
        ("x, eps=0.25, output_dtype=None", "", 1),
        ("x, dim=-1", "it takes (x, dim), where (x, eps, output_dtype) is expected", 0),
    ],
)
def test_mindspeeds_function_is_swapped_if_its_arguments_are_the_known_ones(parameters, reason, calls, tmp_path):
    assert run_ranks(use_mindspeed, 1, tmp_path, parameters) == [(reason, "stock", calls)]
