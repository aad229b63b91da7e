import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tuned_kernels as tk
from gates import check_call, check_rotary, exact_rotary
from helpers import DEVICE, FLOATS, assert_rounded, kernel_names, randn, refuse_to_build, route_small_calls
from tuned_kernels.ops.rope import reference
from tuned_kernels.ops.rope.call import compute
from tuned_kernels.ops.rope.formula import Formula


def heads(batch, count, tokens, width, dtype=torch.float32, grad=True):
    """As attention has them: a transposed view of a projection."""
    return randn(batch, tokens, count, width, dtype=dtype, grad=grad).transpose(1, 2)


def tables(*shape, dtype=torch.float32, grad=False):
    """Unrelated, and with unlike halves: real tables repeat theirs, which would hide a wrong column."""
    return randn(*shape, dtype=dtype, grad=grad), randn(*shape, dtype=dtype, grad=grad)


def check_formula(formula, *operands, **how):
    return check_call(
        "rotary",
        lambda *given: compute(formula, *given),
        lambda *given: exact_rotary(*given, **formula._asdict()),
        *operands,
        **how,
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_queries_and_keys_are_turned_in_one_launch_each_way(dtype, interleaved, launches):
    q, k = heads(2, 4, 5, 64, dtype), heads(2, 2, 5, 64, dtype)
    outputs, grads = check_rotary(q, k, *tables(1, 1, 5, 64, dtype=dtype), interleaved)
    assert kernel_names(launches) == ["rotate", "rotate"]
    for result, grad, x in zip(outputs, grads, (q, k), strict=True):
        assert (result.dtype, result.stride(), grad.stride()) == (dtype, x.stride(), x.stride())


@pytest.mark.parametrize("width", [2, 6, 80, 96, 128, 256])
def test_any_even_width_and_any_head_counts_are_right(width):
    q, k = heads(1, 7, 19, width, torch.bfloat16), heads(1, 3, 19, width, torch.bfloat16)
    check_rotary(q, k, *tables(19, width, dtype=torch.bfloat16))


def test_programs_take_turns_between_the_inputs_over_many_tiles():
    check_rotary(heads(1, 2, 301, 128), heads(1, 1, 301, 128), *tables(301, 128))


def test_two_samples_are_each_turned_by_their_own_positions():
    positions = torch.tensor([[0, 1, 2], [7, 8, 9]], device=DEVICE)
    angles = (positions[:, None, :, None] * 0.9 ** torch.arange(8, device=DEVICE)).repeat(1, 1, 1, 2)
    q = heads(1, 2, 3, 16).expand(2, -1, -1, -1)
    (result,), _ = check_rotary(q, None, angles.cos(), angles.sin())
    assert not torch.allclose(result[0], result[1])


@pytest.mark.parametrize(("width", "turned"), [(80, 20), (256, 64), (72, 64), (7, 4)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_columns_past_the_tables_pass_through(width, turned, interleaved):
    q, k = heads(2, 2, 3, width, torch.bfloat16), heads(2, 1, 3, width, torch.bfloat16)
    outputs, _ = check_rotary(q, k, *tables(3, turned), interleaved)
    assert torch.equal(outputs[0][..., turned:], q[..., turned:])
    assert torch.equal(outputs[1][..., turned:], k[..., turned:])


@pytest.mark.parametrize(("dtype", "of_tables"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_mixed_dtypes_are_computed_in_fp32_and_keep_the_inputs_dtype(dtype, of_tables):
    q, k = heads(1, 2, 3, 32, dtype), heads(1, 1, 3, 32, torch.float16)
    outputs, _ = check_rotary(q, k, *tables(3, 32, dtype=of_tables))
    assert [each.dtype for each in outputs] == [dtype, torch.float16]


def test_slices_of_a_fused_projection_are_read_in_place(monkeypatch):
    q, k, _ = randn(5, 2, 2, 6 * 16).split([64, 16, 16], -1)
    q, k, angles = q[:, :, 0].unflatten(-1, (4, 16)), k, tables(5, 1, 1, 16)
    check_rotary(q, k, *angles)
    monkeypatch.setattr(torch.Tensor, "clone", None)
    results = tk.ops.rotary(q, k, *angles)
    torch.autograd.grad(results, (q, k), [torch.ones_like(each) for each in results])
    assert all(each.is_contiguous() for each in results)


def test_operands_that_the_kernel_cannot_read_are_copied():
    unaligned = randn(1 + 2 * 3 * 16)[1:].view(2, 3, 16)
    gaps = randn(1, 3, 32)[..., ::2]
    cos, sin = randn(3, 16, 2, grad=False).unbind(-1)
    check_rotary(unaligned, gaps, cos, sin)
    check_rotary(unaligned, None, randn(1, 16, grad=False), randn(2, 3, 16, grad=False))
    expanded = torch.ones((), device=DEVICE).expand(2, 3, 16)  # the gradient of a sum
    check_rotary(randn(2, 3, 16), None, *tables(3, 16), upstream=[expanded])


@settings(max_examples=40)
@given(st.data())
def test_every_formula_is_right_in_any_layout(data):
    draw, pairings = data.draw, st.sampled_from(["halves", "interleaved"])
    shape = draw(st.lists(st.integers(1, 3), max_size=3))
    width, turned = draw(st.sampled_from([(16, 16), (24, 8), (10, 6)]))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16]))
    angles = draw(st.sampled_from(["halves", "interleaved", "half_width", "first_half"]))

    def operand(sizes, columns, grad):
        order = draw(st.permutations(range(len(sizes))))
        stored = randn(*(sizes[axis] for axis in order), columns + draw(st.sampled_from([0, 0, 8, 1])), dtype=dtype)
        view = stored[..., :columns].permute(*(order.index(axis) for axis in range(len(sizes))), -1)
        return view.detach().requires_grad_(grad)

    of_tables = [size if draw(st.booleans()) else 1 for size in shape]
    of_k = [size if shared > 1 else draw(st.integers(1, 2)) for size, shared in zip(shape, of_tables, strict=True)]
    axis = of_tables.index(1) if 1 in of_tables and draw(st.booleans()) else None
    of_tables = [size for place, size in enumerate(of_tables) if place != axis]
    cos, sin = (operand(of_tables, turned // 2 if angles == "half_width" else turned, False) for _ in range(2))
    q, k = operand(shape, width, True), operand(of_k, width, draw(st.booleans())) if draw(st.booleans()) else None
    flags = [draw(st.booleans()) for _ in range(3)]
    promoted = draw(st.sampled_from([None, torch.float32]))
    formula = Formula(draw(pairings), draw(pairings), angles, *flags[:2], axis, promoted, promoted, flags[2])

    outputs, _ = check_formula(formula, q, k, cos, sin)
    for result, in_pytorch in zip(outputs, reference.rotate(formula, q, k, cos, sin), strict=False):
        assert result.dtype == in_pytorch.dtype == (promoted or dtype)
        assert result.is_contiguous() == in_pytorch.is_contiguous()
        assert result.is_contiguous() or not formula.contiguous
        torch.testing.assert_close(result, in_pytorch)


def test_no_token_count_batch_size_head_count_or_stride_selects_another_variant(launches):
    for batch, count, tokens in itertools.product((1, 2), (1, 3), (1, 16)):
        check_rotary(heads(batch, count, tokens, 16), heads(batch, 1, tokens, 16), *tables(batch, 1, tokens, 16))
    check_rotary(randn(3, 2, 16), None, *tables(3, 1, 16))
    assert len(set(launches)) == 2


def test_only_the_angles_are_saved():
    saved, (cos, sin) = [], tables(3, 16)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        tk.ops.rotary(heads(1, 2, 3, 16), heads(1, 1, 3, 16), cos, sin)
    assert [each.data_ptr() for each in saved] == [cos.data_ptr(), sin.data_ptr()] * 2  # once for each input


@pytest.mark.parametrize("used", [0, 1])
def test_the_input_of_an_unused_result_gets_no_gradient(used, launches):
    inputs, angles = (randn(2, 3, 16), randn(1, 3, 16)), tables(3, 16)
    upstream = torch.randn_like(inputs[used])
    tk.ops.rotary(*inputs, *angles)[used].backward(upstream)
    wide = inputs[used].detach().double().requires_grad_()
    exact_rotary(wide, None, *(each.double() for each in angles))[0].backward(upstream.double())
    assert inputs[1 - used].grad is None
    assert_rounded(inputs[used].grad, wide.grad)
    assert len(launches) == 2


def project_and_turn(function, dtype):
    """Two weights, and the results of their projections, whose nodes a backward frees."""
    torch.manual_seed(0)
    x, *weights = (randn(*shape).detach().to(dtype) for shape in ((2, 3, 16), (16, 16), (16, 16)))
    angles = [each.to(dtype) for each in tables(3, 16)]
    return weights, angles, function(*(x @ each.requires_grad_() for each in weights), *angles)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_result_may_have_a_backward_of_its_own(order):
    weights, _, results = project_and_turn(tk.ops.rotary, torch.float32)
    wide, _, exact = project_and_turn(exact_rotary, torch.float64)
    for side in order:
        assert weights[side].grad is None
        for each in (results, exact):
            each[side].square().sum().backward()
        assert_rounded(weights[side].grad, wide[side].grad)
    assert tk.report().calls["rotary"] == {"triton": 1, "torch": 0}


@pytest.mark.parametrize("used", [0, 1])
def test_a_backward_never_reaches_the_graph_of_an_unused_result(used):
    inputs, weights = randn(2, 3, 16), [randn(16), randn(16)]
    tk.ops.rotary(*(tk.ops.rms_norm(inputs, each) for each in weights), *tables(3, 16))[used].sum().backward()
    assert [each.grad is not None for each in weights] == [used == 0, used == 1]


@pytest.mark.parametrize("sides", [[0], [1], [0, 1]])
def test_an_edit_of_the_tables_makes_the_backward_raise(sides):
    _, (cos, _), results = project_and_turn(tk.ops.rotary, torch.float32)
    cos.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sum(results[side].sum() for side in sides).backward()


def test_a_kept_graph_gives_each_backward_its_own_gradients():
    graphs = project_and_turn(tk.ops.rotary, torch.float32), project_and_turn(exact_rotary, torch.float64)
    for scale, sides, wanted in [(1, [0, 1], [0, 1]), (2, [0], [0]), (3, [0, 1], [1]), (4, [0, 1], [0]), (5, [1], [1])]:
        grads = [
            torch.autograd.grad(
                scale * sum(results[side].square().sum() for side in sides),
                [weights[side] for side in wanted],
                retain_graph=True,
            )
            for weights, _, results in graphs
        ]
        for grad, exact in zip(*grads, strict=True):
            assert_rounded(grad, exact)


@pytest.mark.parametrize("needs", [(True, False), (False, True)])
def test_a_result_needs_a_gradient_only_if_its_input_does(needs):
    outputs, _ = check_rotary(*(heads(1, 2, 3, 16, grad=each) for each in needs), *tables(3, 16))
    assert tuple(each.requires_grad for each in outputs) == needs


def test_the_results_may_be_edited_in_place():
    def scaled(function):
        return lambda *operands: tuple(each.mul_(2) for each in function(*operands))

    operands = (heads(1, 2, 3, 16), heads(1, 1, 3, 16), *tables(3, 16))
    check_call("rotary", scaled(tk.ops.rotary), scaled(exact_rotary), *operands)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tables_made_under_inference_mode_serve_a_later_training_step(dtype):
    with torch.inference_mode():
        cos, sin = tables(3, 16, dtype=dtype)
        tk.ops.rotary(randn(2, 3, 16, dtype=dtype, grad=False), None, cos, sin)
    check_rotary(randn(2, 3, 16, dtype=dtype), None, cos, sin, kernel=dtype is torch.float32)


def test_no_call_is_too_small_for_the_kernel():
    route_small_calls()
    check_rotary(randn(1, 2), None, *tables(1, 2))


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("need a gradient", lambda: (heads(2, 2, 3, 8), heads(2, 1, 3, 8), *tables(3, 4, grad=True))),
        ("larger shape", lambda: (randn(1, 3, 8), None, *tables(2, 3, 4))),
        ("differ in width", lambda: (randn(3, 8), randn(3, 4), *tables(3, 4))),
        ("differ in dtype", lambda: (randn(3, 8), None, tables(3, 8)[0], tables(3, 8, dtype=torch.float16)[0])),
        ("four dimensions", lambda: (randn(2, 1, 2, 3, 8), None, *tables(3, 8))),
        ("empty", lambda: (randn(2, 0, 8), randn(1, 0, 8), *tables(0, 8))),
        ("columns", lambda: (randn(3, 8), None, *tables(3, 0))),
        ("float64", lambda: (randn(3, 8, dtype=torch.float64), None, *tables(3, 8))),
    ],
)
@pytest.mark.parametrize("interleaved", [False, True])
def test_pytorch_takes_what_the_kernel_does_not_and_the_report_says_why(reason, make, interleaved):
    check_rotary(*make(), interleaved, kernel=False)
    assert reason in str(tk.report())


def test_pytorch_gives_the_same_layout_if_the_kernel_cannot_be_built(monkeypatch):
    refuse_to_build("rotate", monkeypatch.setattr)
    q, k, angles = heads(2, 2, 3, 16), heads(2, 1, 3, 16), tables(3, 8)
    results = tk.ops.rotary(q, k, *angles)
    assert tk.report().calls["rotary"] == {"triton": 0, "torch": 1}
    for result, exact in zip(results, exact_rotary(*(each.double() for each in (q, k, *angles))), strict=True):
        assert_rounded(result.detach(), exact.detach())
    assert results[0].stride() == q.stride()


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_double_backward_is_right(interleaved):
    def second_derivatives(function, q, k, cos, sin):
        results = function(q, k, cos, sin, interleaved=interleaved)
        grads = torch.autograd.grad(sum(each.pow(3).sum() for each in results), (q, k), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), (q, k))

    operands = (heads(1, 2, 3, 12), heads(1, 1, 3, 12), *tables(3, 8))
    ours = second_derivatives(tk.ops.rotary, *operands)
    assert tk.report().calls["rotary"]["triton"] == 1
    for result, exact in zip(ours, second_derivatives(exact_rotary, *(x.double() for x in operands)), strict=True):
        assert_rounded(result, exact)


def test_torch_compile_traces_the_formula_in_one_graph_for_all_token_counts():
    compiled = torch.compile(tk.ops.rotary, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        q, k, angles = heads(2, 4, tokens, 16), heads(2, 3, tokens, 16), tables(tokens, 8)
        results = compiled(q, k, *angles)
        for result, exact in zip(results, exact_rotary(*(each.double() for each in (q, k, *angles))), strict=True):
            assert_rounded(result.detach(), exact.detach())
        assert results[0].stride() == q.stride()
    assert tk.report().calls["rotary"] == {"triton": 0, "torch": 1}


@pytest.mark.parametrize(
    ("error", "message", "make"),
    [
        (ValueError, "broadcast against q", lambda: (randn(2, 3, 8), None, *tables(4, 8))),
        (ValueError, "broadcast against k", lambda: (randn(2, 3, 8), randn(2, 4, 8), *tables(3, 8))),
        (ValueError, "even number of columns", lambda: (randn(3, 8), None, *tables(3, 5))),
        (ValueError, "k must have at least the 8 columns", lambda: (randn(3, 8), randn(3, 4), *tables(3, 8))),
        (ValueError, "sin must have the 8 columns", lambda: (randn(3, 8), None, randn(3, 8), randn(3, 4))),
        (ValueError, "cos must have at least one dimension", lambda: (randn(3, 8), None, *tables())),
        (ValueError, "sin must be on", lambda: (randn(3, 8), None, randn(3, 8), torch.ones(3, 8, device="meta"))),
        (TypeError, "q must be a tensor", lambda: (None, randn(3, 8), *tables(3, 8))),
        (TypeError, "cos must have a floating", lambda: (randn(3, 8), None, *tables(3, 8, dtype=torch.int64))),
    ],
)
def test_a_bad_call_raises_before_any_launch_even_after_a_good_one(error, message, make, launches):
    tk.ops.rotary(randn(2, 3, 8), None, *tables(3, 8))
    tk.ops.rotary(randn(2, 3, 8), randn(2, 3, 8), *tables(3, 8))
    with pytest.raises(error, match=message):
        tk.ops.rotary(*make())
    assert len(launches) == 2


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("query_heads", "tokens"), [(4, 2**31 // (6 * 128) + 9), (32, 2**31 // (32 * 128) + 9)])
def test_a_slice_of_a_fused_projection_of_over_2_to_the_31_elements_is_right(query_heads, tokens):
    fused = torch.randn(1, tokens, query_heads + 2, 128, device=DEVICE, dtype=torch.bfloat16)
    q, k, _ = (each.transpose(1, 2).requires_grad_() for each in fused.split([query_heads, 1, 1], 2))
    cos, sin = tables(tokens, 128, dtype=torch.bfloat16)
    results = tk.ops.rotary(q, k, cos, sin)
    grads = torch.autograd.grad(results, (q, k), (q.detach(), k.detach()))
    assert tk.report().calls["rotary"] == {"triton": 1, "torch": 0}
    for part in (slice(0, 16), slice(tokens // 2, tokens // 2 + 16), slice(-16, None)):
        wide = [each.detach()[:, :, part].double().requires_grad_() for each in (q, k)]
        exact = exact_rotary(*wide, cos[part].double(), sin[part].double())
        exact_grads = torch.autograd.grad(exact, wide, [each.detach() for each in wide])
        for result, wanted in zip((*results, *grads), (*exact, *exact_grads), strict=True):
            assert_rounded(result.detach()[:, :, part], wanted.detach())
