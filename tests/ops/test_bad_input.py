from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton

import tuned_kernels as tk
from helpers import DEVICE, assert_rounded, check_norm, exact_embedding_grad, exact_norm, randn, refuse_to_build
from tuned_kernels import ops
from tuned_kernels.runtime import device


def ids(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm(randn(2, 64), randn(128)), r"weight must have shape \(64,\).*got \(128,\)"),
        (lambda: ops.rms_norm(randn(2, 128), randn(64)), r"weight must have shape \(128,\).*got \(64,\)"),
        (lambda: ops.layer_norm(randn(2, 8), randn(8), randn(1, 8)), r"bias must have shape \(8,\).*got \(1, 8\)"),
        (lambda: ops.rms_norm(ids(2, 8)), "x must have a floating-point dtype, got torch.int64"),
        (lambda: ops.rms_norm([1.0]), "x must be a tensor, got list"),
        (lambda: ops.rms_norm(randn(8), zero_centered="false"), "zero_centered must be True or False, got 'false'"),
        (lambda: ops.gated_rms_norm(randn(8), randn(8), gate_first="no"), "gate_first must be True or False"),
        (lambda: ops.rms_norm(None), "x must be a tensor, got NoneType"),
        (lambda: ops.rms_norm(randn()), "x must have at least one dimension"),
        (lambda: ops.rms_norm(randn(2, 8), 1e-6), "weight must be a tensor, got float"),
        (lambda: ops.rms_norm(randn(2, 8), torch.ones(8, device="meta")), "weight must be on .* got meta"),
        (lambda: ops.l2_norm(randn(2, 8), eps=-1.0), "eps must be .* got -1.0"),
        (lambda: ops.l2_norm(randn(2, 8), eps=float("nan")), "eps must be .* got nan"),
        (lambda: ops.l2_norm(randn(2, 8), eps=None), "eps must be a number, got None"),
        (lambda: ops.l2_norm(randn(2, 8), eps=[1]), r"eps must be a number, got \[1\]"),
        (lambda: ops.rms_norm(randn(2, 8), out_dtype=torch.int8), "out_dtype must be .* got torch.int8"),
        (lambda: ops.add_rms_norm(randn(2, 8), randn(1, 8)), r"residual must have shape \(2, 8\).*got \(1, 8\)"),
        (lambda: ops.add_rms_norm(randn(2, 8), None), "residual must be a tensor"),
        (lambda: ops.gated_rms_norm(randn(2, 8), randn(2, 8), activation="gelu"), "activation must be .* got 'gelu'"),
        (lambda: ops.gated_rms_norm(randn(2, 8), randn(2, 8), group_size=3), "group_size must divide .* got 3"),
        (lambda: ops.gated_rms_norm(randn(2, 8), randn(2, 8), group_size=0), "group_size must be at least 1"),
        (lambda: ops.embedding(randn(3), randn(4, 8)), "ids must be int32 or int64, got torch.float32"),
        (lambda: ops.embedding(ids(3), randn(4)), r"weight must have two dimensions, got shape \(4,\)"),
        (lambda: ops.embedding(ids(3), randn(4, 8), padding_idx=4), "padding_idx must be below .* got 4"),
        (lambda: ops.embedding(ids(3), randn(4, 8), padding_idx=-5), "padding_idx must be at least -4"),
        (lambda: ops.embedding(ids(3), randn(4, 8), vocab_start=-1), "vocab_start must be at least 0"),
        (lambda: ops.embedding_backward_(randn(4, 8), ids(3), randn(3, 9)), r"grad_output must have shape \(3, 8\)"),
        (lambda: ops.embedding_backward_(randn(8).expand(4, 8), ids(3), randn(3, 8)), "grad_weight must not overlap"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(call, message, launches):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not launches


def test_a_good_call_does_not_vouch_for_a_later_bad_one():
    ops.add_rms_norm(randn(2, 8), randn(2, 8))
    with pytest.raises(ValueError, match="residual"):
        ops.add_rms_norm(randn(3, 8), randn(2, 8))


def test_float64_goes_to_pytorch_in_float64_and_is_counted():
    x, weight = randn(3, 8, dtype=torch.float64), randn(8, dtype=torch.float64)
    assert torch.autograd.gradcheck(ops.layer_norm, (x, weight, weight))
    torch.testing.assert_close(ops.rms_norm(x, weight), exact_norm("rms_norm", x, weight), rtol=1e-12, atol=0)
    assert {"op": "rms_norm", "reason": "float64 has no kernel", "calls": 1} in tk.report().fallbacks


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_goes_to_pytorch_and_is_counted(layout):
    parts, weight = [randn(2, 8, grad=False), randn(5, 8, grad=False)], randn(8)
    result = ops.layer_norm(torch.nested.nested_tensor(parts, layout=layout), weight)
    torch.testing.assert_close(list(result.unbind()), [F.layer_norm(part, (8,), weight) for part in parts])
    assert tk.report().calls["layer_norm"] == {"triton": 0, "torch": 1}


@pytest.mark.parametrize("kernel", ["norm_forward", "norm_backward", "sum_runs"])
def test_a_kernel_that_cannot_be_built_leaves_its_calls_to_pytorch_with_one_warning(kernel, monkeypatch, caplog):
    refuse_to_build(kernel, monkeypatch.setattr)
    table, tokens = randn(9, 16), torch.tensor([1, 4, 4], device=DEVICE)
    for _ in range(3):
        (grad,) = torch.autograd.grad(ops.rms_norm(rows := ops.embedding(tokens, table)).exp().sum(), table)
    rows = rows.detach().double().requires_grad_()
    assert_rounded(
        grad, exact_embedding_grad(tokens, *torch.autograd.grad(exact_norm("rms_norm", rows).exp().sum(), rows), 9)
    )
    assert [(each["reason"], each["calls"]) for each in tk.report().fallbacks] == [("its kernel cannot be built", 3)]
    assert len(caplog.messages) == 1
    assert "Failed to find C compiler" in caplog.text


def test_strict_raises_where_a_kernel_cannot_be_built(monkeypatch):
    refuse_to_build("norm_forward", monkeypatch.setattr)
    tk.enable(strict=True)
    with pytest.raises(RuntimeError, match="cannot be built"):
        ops.rms_norm(randn(2, 8))


def test_with_no_c_compiler_a_gpu_is_still_described_so_that_only_the_build_fails(monkeypatch):
    properties = SimpleNamespace(name="card", multi_processor_count=108, major=8, minor=0)
    monkeypatch.setattr(device, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda place: properties)
    monkeypatch.setattr(triton.runtime, "driver", None)
    assert device.describe.__wrapped__(torch.device("cuda", 0)).target.arch == 80


def test_numpy_scalars_are_numbers_as_they_are_to_torch():
    check_norm("gated_rms_norm", randn(2, 8), randn(2, 8), eps=np.float32(0.5), group_size=np.int64(4))
    layer, tokens = tk.nn.Embedding(3, 8, padding_idx=np.int64(1), device=DEVICE), torch.tensor([1, 2], device=DEVICE)
    (
        layer(tokens) + ops.embedding(tokens, layer.weight, padding_idx=np.int32(1), vocab_start=np.int64(0))
    ).sum().backward()
    assert layer.weight.grad[:, 0].tolist() == [0, 0, 2]
    assert not tk.report().fallbacks


def test_a_rejected_call_does_not_send_an_equal_valid_one_to_pytorch(launches):
    with pytest.raises(TypeError, match="group_size"):
        ops.gated_rms_norm(randn(2, 8), randn(2, 8), group_size=4.0)
    ops.gated_rms_norm(randn(2, 8), randn(2, 8), group_size=4)
    assert len(launches) == 1


def test_a_sparse_residual_goes_to_pytorch_after_a_dense_one_too():
    x, residual = randn(2, 8).detach(), randn(2, 8).detach()
    torch.testing.assert_close(ops.add_rms_norm(x, residual), ops.add_rms_norm(x, residual.to_sparse()))


def test_the_parts_of_a_nested_residual_are_not_broadcast():
    x, residual = (torch.nested.nested_tensor([randn(rows, 8) for rows in each]) for each in ((2, 3), (1, 1)))
    with pytest.raises(ValueError, match=r"residual must have shape \(2, 8\)"):
        ops.add_rms_norm(x, residual)


def test_a_lazily_negated_input_keeps_its_sign():
    x = torch.randn(4, 1, dtype=torch.complex64, device=DEVICE).conj().imag
    assert_rounded(ops.rms_norm(x), exact_norm("rms_norm", x.double()))
