import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tuned_kernels as tk
from gates import ACTIVATIONS, check_call, check_gated, exact_gated
from helpers import DEVICE, FLOATS, assert_rounded, kernel_names, randn, route_small_calls
from tuned_kernels.ops.activations.call import bind, compute
from tuned_kernels.ops.activations.formula import Formula


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_right_in_one_launch_each_way(activation, dtype, launches):
    gate = (3 * randn(2, 5, 72, dtype=dtype)).detach().requires_grad_()
    (y,), _ = check_gated(gate, randn(2, 5, 72, dtype=dtype), activation)
    assert y.dtype == dtype
    assert kernel_names(launches) == ["gating_forward", "gating_backward"]


@pytest.mark.parametrize("width", [1, 7, 20, 1000])
def test_any_width_is_right_over_several_tiles(width):
    check_gated(randn(37, width, dtype=torch.bfloat16), randn(37, width, dtype=torch.bfloat16))
    check_gated(randn(37, 2 * width, dtype=torch.bfloat16))


@pytest.mark.parametrize("packing", ["gate_first", "up_first"])
def test_a_packed_input_gets_its_gradient_straight_from_the_kernel(packing):
    def exact(x):
        return exact_gated(*x.chunk(2, -1)[:: 1 if packing == "gate_first" else -1])

    x = randn(3, 2, 48)
    (y,), _ = check_call("gated_activation", lambda x: compute(Formula("silu", packing), x), exact, x)
    assert y.grad_fn.next_functions[0][0].variable is x


def test_the_halves_of_one_tensor_are_read_in_place(monkeypatch):
    gate, up = randn(3, 2, 64).transpose(0, 1).chunk(2, -1)
    check_gated(gate, up)
    monkeypatch.setattr(torch.Tensor, "clone", None)
    y = tk.ops.gated_activation(gate, up)
    torch.autograd.grad(y, (gate, up), torch.ones_like(y))
    assert y.is_contiguous()


@settings(max_examples=30)
@given(st.data())
def test_any_layouts_and_dtypes_are_right(data):
    draw = data.draw
    shape, width = draw(st.lists(st.integers(1, 3), max_size=4)), draw(st.sampled_from([6, 16]))

    def operand(columns, dtype, grad):
        order, start, step = draw(st.permutations(range(len(shape)))), draw(st.sampled_from([0, 0, 1, 8])), 1
        step += draw(st.sampled_from([0, 0, 1]))
        stored = randn(*(shape[axis] for axis in order), start + step * columns, dtype=dtype)
        view = stored[..., start::step].permute(*(order.index(axis) for axis in range(len(shape))), -1)
        return view.detach().requires_grad_(grad)

    dtypes, packed = [draw(st.sampled_from(FLOATS[:2])) for _ in range(2)], draw(st.booleans())
    gate = operand(2 * width if packed else width, dtypes[0], packed or draw(st.booleans()))
    up = None if packed else operand(width, dtypes[1], True)
    promoted = dtypes[0] if packed else torch.promote_types(*dtypes)
    (y,), _ = check_gated(gate, up, draw(st.sampled_from(["silu", "gelu"])), upstream=[operand(width, promoted, False)])
    assert y.dtype == promoted


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_extreme_gates_give_what_pytorch_gives(activation):
    gate = torch.tensor([0.0, -0.0, 1e-30, 20, -20, 100, -100, 65504, -65504, 1e9, -1e9, 5], device=DEVICE)
    up = torch.full_like(gate, 0.5).requires_grad_()
    for start in range(0, len(gate), 2):  # in twos, as the tolerance follows the typical entry
        check_gated(gate[start : start + 2].requires_grad_(), up[:2], activation)
    assert tk.ops.gated_activation(torch.full_like(up, torch.nan), up, activation=activation).isnan().all()


def test_a_closed_relu_gate_stops_an_infinite_gradient():
    gate = torch.tensor([-1.0, 0.0], device=DEVICE, requires_grad=True)
    tk.ops.gated_activation(gate, torch.ones_like(gate), activation="relu").backward(torch.full_like(gate, torch.inf))
    assert gate.grad.tolist() == [0, 0]


def test_no_token_count_or_stride_selects_another_variant(launches):
    for shape in ((1,), (16,), (1, 1), (3, 17)):
        check_gated(randn(*shape, 32), randn(*shape, 32))
        check_gated(*randn(*shape, 64).chunk(2, -1))
    assert len(set(launches)) == 2


@settings(max_examples=20)
@given(rows=st.integers(1, 40), width=st.sampled_from([1, 3, 6, 513]), dtypes=st.tuples(*[st.sampled_from(FLOATS)] * 2))
def test_dense_inputs_whose_rows_end_inside_a_vector_are_right_at_any_element_count(rows, width, dtypes):
    check_gated(*(randn(rows, width, dtype=dtype) for dtype in dtypes))


def test_an_odd_width_takes_one_flat_kernel_each_way_unless_an_input_is_strided_or_unaligned(launches):
    for rows in (1, 8, 300):
        check_gated(randn(rows, 33), randn(rows, 33))
    assert [each.spec.flat for each in set(launches)] == [True, True]
    launches.clear()
    check_gated(randn(3, 33), randn(3, 66)[:, :33])
    check_gated(randn(4, 33)[1:], randn(3, 33))
    assert [each.spec.flat for each in launches] == [False] * 4


def test_only_the_inputs_are_saved():
    saved, gate, up = [], randn(3, 16), randn(3, 16)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        tk.ops.gated_activation(gate, up)
    assert [each.data_ptr() for each in saved] == [gate.data_ptr(), up.data_ptr()]


def test_one_tensor_may_be_both_gate_and_up():
    x = randn(3, 16)
    check_call("gated_activation", lambda x: tk.ops.gated_activation(x, x), lambda x: exact_gated(x, x), x)


def test_a_patch_leaves_small_calls_on_two_tensors_to_its_stock_code():
    route_small_calls(activation_elements=64)
    bound = bind(Formula(), randn(1, 16), randn(1, 16))
    assert bound(randn(3, 16), randn(3, 16)) is None
    assert "too small" in str(tk.report())
    check_call("gated_activation", bound, exact_gated, randn(4, 16), randn(4, 16))
    check_call("gated_activation", bind(Formula(packing="gate_first"), randn(1, 16)), exact_gated, randn(1, 16))
    check_gated(randn(1, 16), randn(1, 16))


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("empty", lambda: (randn(0, 8), randn(0, 8))),
        ("empty", lambda: (randn(0, 16), None)),
        ("differ in shape", lambda: (randn(3, 8), randn(1, 8))),
        ("differ in shape", lambda: (randn(3, 1), randn(3, 8))),
        ("columns", lambda: (randn(), randn())),
        ("float64", lambda: (randn(3, 8, dtype=torch.float64), randn(3, 8))),
    ],
)
def test_pytorch_takes_what_the_kernel_does_not_and_the_report_says_why(reason, make):
    check_gated(*make(), kernel=False)
    assert reason in str(tk.report())


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_double_backward_is_right(activation, packed):
    def second_derivatives(function, *operands):
        grads = torch.autograd.grad(
            function(*operands, activation=activation).square().sum(), operands, create_graph=True
        )
        return torch.autograd.grad(sum(each.square().sum() for each in grads), operands)

    operands = [randn(3, 16) for _ in range(2 - packed)]
    ours = second_derivatives(tk.ops.gated_activation, *operands)
    assert tk.report().calls["gated_activation"]["triton"] == 1
    for result, exact in zip(ours, second_derivatives(exact_gated, *(x.double() for x in operands)), strict=True):
        assert_rounded(result, exact)


def test_torch_compile_traces_the_formula_in_one_graph_for_all_token_counts():
    compiled = torch.compile(tk.ops.gated_activation, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        gate, up = randn(tokens, 16, dtype=torch.bfloat16), randn(tokens, 16, dtype=torch.bfloat16)
        assert_rounded(compiled(gate, up).detach(), exact_gated(gate.double(), up.double()).detach())
    assert tk.report().calls["gated_activation"] == {"triton": 0, "torch": 1}


@pytest.mark.parametrize(
    ("error", "message", "make", "activation"),
    [
        (ValueError, "activation must be one of", lambda: (randn(3, 8), randn(3, 8)), "swish"),
        (ValueError, "activation must be one of", lambda: (randn(3, 8), randn(3, 8)), ["silu"]),
        (ValueError, "up must broadcast against gate", lambda: (randn(3, 8), randn(2, 8)), "silu"),
        (ValueError, "up must broadcast against gate", lambda: (randn(3, 8), randn(3, 4)), "silu"),
        (ValueError, "even last dimension", lambda: (randn(3, 7), None), "silu"),
        (ValueError, "up must be on", lambda: (randn(3, 8), torch.ones(3, 8, device="meta")), "silu"),
        (TypeError, "up must be a tensor", lambda: (randn(3, 8), 2.0), "silu"),
        (TypeError, "gate must have a floating", lambda: (randn(3, 8).long(), randn(3, 8)), "silu"),
    ],
)
def test_a_bad_call_raises_before_any_launch_even_after_a_good_one(error, message, make, activation, launches):
    tk.ops.gated_activation(randn(3, 8), randn(3, 8))
    with pytest.raises(error, match=message):
        tk.ops.gated_activation(*make(), activation=activation)
    assert len(launches) == 1


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("packed", [False, True])
def test_the_last_of_149800_rows_of_14336_is_right(packed):
    shape = (149800, 14336 * (1 + packed))
    inputs = [torch.randn(shape, device=DEVICE, dtype=torch.bfloat16, requires_grad=True) for _ in range(2 - packed)]
    y = tk.ops.gated_activation(*inputs)
    grads = torch.autograd.grad(y, inputs, y.detach())
    assert tk.report().calls["gated_activation"] == {"triton": 1, "torch": 0}
    for part in (slice(0, 4), slice(74896, 74900), slice(-4, None)):
        wide = [each.detach()[part].double().requires_grad_() for each in inputs]
        exact = exact_gated(*wide)
        exact_grads = torch.autograd.grad(exact, wide, y.detach()[part].double())
        for result, wanted in zip((y, *grads), (exact, *exact_grads), strict=True):
            assert_rounded(result.detach()[part], wanted.detach())
