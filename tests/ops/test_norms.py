import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, ON_GPU, assert_rounded, check_norm, kernel_names, randn
from tuned_kernels import ops

# For each op, how many operands have the shape of x, and how many that of a row.
OPS = {
    "rms_norm": (1, 1),
    "layer_norm": (1, 2),
    "l2_norm": (1, 0),
    "add_rms_norm": (2, 1),
    "add_layer_norm": (2, 2),
    "gated_rms_norm": (2, 1),
}


def operands(op, *shape, dtype=torch.float32):
    return [
        *(randn(*shape, dtype=dtype) for _ in range(OPS[op][0])),
        *(randn(shape[-1], dtype=dtype) for _ in range(OPS[op][1])),
    ]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", OPS)
def test_each_norm_runs_its_kernels_and_matches_float64(op, dtype, launches):
    check_norm(op, *operands(op, 3, 211, 96, dtype=dtype))
    assert kernel_names(launches) == ["norm_forward", "norm_backward", "sum_partials"][: 2 + bool(OPS[op][1])]


@settings(max_examples=25)
@given(st.data())
def test_any_mix_of_options_dtypes_and_layouts_matches_float64(data):
    op = data.draw(st.sampled_from(sorted(OPS)))
    width, dtypes = data.draw(st.integers(3, 200)), st.sampled_from(FLOATS)
    shape = data.draw(st.lists(st.integers(1, 4), max_size=4))
    torch.manual_seed(data.draw(st.integers(0, 99)))

    def rows():
        order = data.draw(st.permutations(range(len(shape))))
        stored = randn(
            *(shape[axis] for axis in order), width + data.draw(st.sampled_from([0, 1, 8])), dtype=data.draw(dtypes)
        )
        return stored.permute(*(order.index(axis) for axis in range(len(shape))), -1)[..., :width]

    inputs = [rows() for _ in range(OPS[op][0])]
    parameters = [
        randn(width, dtype=data.draw(dtypes), grad=data.draw(st.booleans())) if data.draw(st.booleans()) else None
        for _ in range(OPS[op][1])
    ]
    options = {} if op == "l2_norm" else {"zero_centered": data.draw(st.booleans()), "out_dtype": data.draw(dtypes)}
    check_norm(op, *inputs, *parameters, eps=data.draw(st.sampled_from([1e-5, 0.3])), **options)


@pytest.mark.parametrize("group_size", [None, 24])
@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_the_gate_may_come_before_or_after_and_in_groups(activation, gate_first, group_size):
    x, gate = randn(7, 2 * 72, dtype=torch.bfloat16).chunk(2, -1)
    check_norm(
        "gated_rms_norm", x, gate, randn(72), activation=activation, gate_first=gate_first, group_size=group_size
    )


def test_an_fp32_residual_stream_stays_fp32():
    x, residual, weight = randn(9, 64, dtype=torch.bfloat16), randn(9, 64), randn(64, dtype=torch.bfloat16)
    check_norm("add_rms_norm", x, residual, weight)
    y, total = ops.add_rms_norm(x, residual, weight)
    assert y.dtype == torch.bfloat16
    assert torch.equal(total, x + residual)


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_of_a_fused_add_may_go_unused(used):
    x, residual = randn(5, 32), randn(5, 32)
    expected = torch.autograd.grad(
        (F.rms_norm(x + residual, (32,), eps=1e-6), x + residual)[used].exp().sum(), (x, residual)
    )
    torch.testing.assert_close(
        torch.autograd.grad(ops.add_rms_norm(x, residual)[used].exp().sum(), (x, residual)), expected
    )


@pytest.mark.parametrize("width", [1, 2, 12288, 262144])
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_the_narrowest_and_the_widest_rows_run_on_triton(op, width):
    check_norm(op, *operands(op, 3, width), eps=0.01)


def test_a_row_past_the_limit_goes_to_pytorch_and_is_counted():
    x = randn(2, 262145)
    assert_rounded(ops.rms_norm(x), F.rms_norm(x.double(), (262145,), eps=1e-6))
    assert tk.report().calls["rms_norm"] == {"triton": 0, "torch": 1}


@pytest.mark.parametrize(
    "view",
    [
        lambda: randn(6, 128, dtype=torch.bfloat16)[:, ::2],
        lambda: randn(6 * 64 + 1, dtype=torch.bfloat16)[1:].view(6, 64),
        lambda: randn(2, 5, 3 * 128, dtype=torch.bfloat16)[..., 128:256].view(2, 5, 2, 64).transpose(1, 2),
        lambda: randn(64, 6, dtype=torch.bfloat16).T,
        lambda: randn(64, dtype=torch.bfloat16).expand(6, 64),
        lambda: randn(2, 3, 2, 3, 64, dtype=torch.bfloat16).permute(3, 1, 0, 2, 4),
    ],
    ids=["every second column", "2 bytes off", "heads of a QKV slice", "transposed", "expanded", "four levels"],
)
def test_any_layout_of_input_weight_and_gradient_gives_both_gradients(view):
    weight, bias = randn(65, dtype=torch.bfloat16)[1:], randn(128, dtype=torch.bfloat16)[::2]
    check_norm("layer_norm", view(), weight, bias, upstream=view().detach())


@pytest.mark.parametrize("op", OPS)
def test_inputs_and_a_shared_upstream_gradient_are_not_written_to(op):
    given_, upstream = operands(op, 5, 48), randn(5, 48, grad=False)
    copies = [each.detach().clone() for each in (*given_, upstream)]
    result = getattr(ops, op)(*given_)
    ((result[0] + result[1] if op.startswith("add") else result) + given_[0]).backward(upstream)
    assert all(map(torch.equal, (*given_, upstream), copies))


@pytest.mark.parametrize("op", OPS)
def test_an_empty_batch_gives_an_empty_output_and_zero_weight_gradients(op):
    given_ = operands(op, 0, 128)
    y = getattr(ops, op)(*given_)
    y = y[0] if op.startswith("add") else y
    assert y.shape == (0, 128)
    assert all(
        torch.equal(grad, torch.zeros_like(each))
        for grad, each in zip(torch.autograd.grad(y.sum(), given_), given_, strict=True)
    )


@pytest.mark.parametrize("zeros", [slice(3, 4), slice(None)])
def test_zeros_in_the_weight_give_finite_right_gradients(zeros):
    weight = torch.ones(64, device=DEVICE)
    weight[zeros] = 0
    check_norm("rms_norm", randn(5, 64), weight.requires_grad_())


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "l2_norm"])
def test_a_row_of_zeros_and_fp16_near_its_maximum_stay_finite(op):
    x, *parameters = operands(op, 4, 64, dtype=torch.float16)
    x = (60000 * x.detach().tanh()).index_fill(0, torch.tensor([1], device=DEVICE), 0)
    check_norm(op, x.requires_grad_(), *parameters)


def test_rows_past_the_end_of_a_tile_do_not_reach_the_weight_when_eps_is_zero():
    check_norm("rms_norm", randn(3, 64), randn(64), eps=0)


@pytest.mark.parametrize("width", [768, 4096])
def test_layer_norm_far_from_zero_is_as_near_float64_as_pytorch(width):
    x = 1000 + 0.1 * randn(256, width, grad=False)
    exact = F.layer_norm(x.double(), (width,))
    assert (ops.layer_norm(x) - exact).norm() <= 1.5 * (F.layer_norm(x, (width,)) - exact).norm()


def test_a_nan_stays_in_its_row():
    x = randn(5, 64, grad=False)
    x[2, 7] = torch.nan
    y = ops.layer_norm(x.requires_grad_())
    for result in (y, *torch.autograd.grad(y, x, torch.randn_like(y))):
        assert result.isnan().any(-1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_bits_repeat_and_a_row_does_not_depend_on_its_batch(op):
    x, *parameters = operands(op, 5000 if ON_GPU else 600, 160)
    upstream = torch.randn_like(x)

    def results(rows):
        y = getattr(ops, op)(part := x[rows], *parameters)
        return y, *torch.autograd.grad(y, (part, *parameters), upstream[rows])

    whole = results(slice(None))
    assert all(map(torch.equal, whole, results(slice(None))))
    for rows in (slice(0, 1), slice(13, 14), slice(101, 538)):
        assert all(torch.equal(part, full[rows]) for part, full in zip(results(rows)[:2], whole, strict=False))


def test_a_frozen_weight_costs_no_weight_gradient_work(launches):
    check_norm("layer_norm", randn(5, 64), randn(64, grad=False), randn(64, grad=False))
    assert kernel_names(launches) == ["norm_forward", "norm_backward"]
    assert not launches[1].spec.weight_grad


def test_inference_saves_nothing():
    saved = []
    with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        y = ops.layer_norm(randn(5, 64), randn(64))
    assert (saved, y.grad_fn, tk.report().calls["layer_norm"]["triton"]) == ([], None, 1)


def test_the_output_may_be_changed_in_place():
    x = randn(2, 3, 16)
    (grad,) = torch.autograd.grad(ops.rms_norm(x).mul_(2).exp_().sum(), x)
    torch.testing.assert_close(
        grad, torch.autograd.grad((2 * F.rms_norm(x, (16,), eps=1e-6)).exp().sum(), x)[0], rtol=1e-4, atol=1e-4
    )
