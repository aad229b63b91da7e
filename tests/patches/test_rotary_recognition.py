"""A rotary function is swapped for what it computes, and nothing else is."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import tuned_kernels as tk
from helpers import DEVICE, assert_rounded, randn
from tuned_kernels_patches.recognition import engine
from tuned_kernels_patches.recognition.rotary import ROTARY

WIDTH = 16


def halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def whole(x, cos, sin):
    return x * cos + halves(x) * sin


def interleaved(x, cos, sin):
    return x * cos + neighbours(x) * sin


def partial(x, cos, sin):
    return torch.cat((whole(x[..., : cos.shape[-1]], cos, sin), x[..., cos.shape[-1] :]), -1)


def at_end(x, cos, sin):
    kept, turned = x.split([x.shape[-1] - cos.shape[-1], cos.shape[-1]], -1)
    return torch.cat((kept, whole(turned, cos, sin)), -1)


def de_interleaved(x, cos, sin):
    batch, heads, tokens, width = x.shape
    return whole(x.view(batch, heads, tokens, width // 2, 2).transpose(4, 3).reshape(x.shape), cos, sin)


def first_half_repeated(x, cos, sin):
    cos, sin = (table[..., : table.shape[-1] // 2].repeat_interleave(2, -1) for table in (cos, sin))
    return interleaved(x, cos, sin)


def half_width(x, cos, sin):
    return whole(x, torch.cat((cos, cos), -1), torch.cat((sin, sin), -1))


def upcast(x, cos, sin):
    return whole(x.float(), cos.float(), sin.float()).to(x.dtype)


def for_both(turn):
    def rotary(q, k, cos, sin, axis=1):
        cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
        return turn(q, cos, sin), turn(k, cos, sin)

    return rotary


def swapped(function):
    return engine.for_function(ROTARY, "test.rotary", function)


def operands(batch=2, tokens=5, columns=WIDTH, dtype=torch.float32, table_dtype=None, table_batch=None):
    """Transposed views, as attention has them, and tables that are unrelated random numbers."""
    inputs = [randn(batch, tokens, heads, WIDTH, dtype=dtype).transpose(1, 2) for heads in (4, 2)]
    shape = (table_batch or batch, tokens, columns)
    return *inputs, *(randn(*shape, dtype=table_dtype or dtype, grad=False) for _ in range(2))


def results_and_gradients(function, *arguments):
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [(torch.ones_like(each).cumsum(-1) - 4) / 8 for each in results]
    wanted = [each for each in arguments if getattr(each, "requires_grad", False)]
    return results, torch.autograd.grad(results, wanted, upstream)


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def check_swapped(function, *arguments, ours=None):
    """The kernel runs, and gives the float64 results with the stock dtypes and strides."""
    before = tk.report().calls["rotary"]["triton"]
    results, gradients = results_and_gradients(ours or swapped(function), *arguments)
    assert tk.report().calls["rotary"]["triton"] == before + 1, tk.report().fallbacks
    stock, _ = results_and_gradients(function, *arguments)
    assert [(each.dtype, strides(each)) for each in results] == [(each.dtype, strides(each)) for each in stock]
    wide = [x.detach().double().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments]
    exact, exact_gradients = results_and_gradients(function, *wide)
    for result, wanted in zip((*results, *gradients), (*exact, *exact_gradients), strict=True):
        assert_rounded(result.detach(), wanted.detach())


def reasons():
    return " ".join(each["reason"] for each in tk.report().fallbacks)


FORMS = {
    whole: WIDTH,
    interleaved: WIDTH,
    partial: 4,
    at_end: 6,
    de_interleaved: WIDTH,
    first_half_repeated: WIDTH,
    half_width: WIDTH // 2,
    lambda x, cos, sin: x * cos - halves(x) * sin: WIDTH,
    lambda x, cos, sin: sin * halves(x) + x * cos: WIDTH,  # whose result is contiguous
}


@pytest.mark.parametrize(("turn", "columns"), FORMS.items())
def test_each_form_runs_on_the_kernel_with_the_stock_layout(turn, columns):
    check_swapped(for_both(turn), *operands(columns=columns))


@pytest.mark.parametrize("turn", [whole, upcast])
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
@pytest.mark.parametrize("autocast", [False, True])
def test_inputs_and_tables_of_two_dtypes_give_the_stock_dtype(turn, dtypes, autocast):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        check_swapped(for_both(turn), *operands(dtype=dtypes[0], table_dtype=dtypes[1]))


LLAMA = for_both(whole)
OURS = swapped(LLAMA)


@settings(max_examples=12)
@given(batch=st.integers(1, 4), tokens=st.integers(1, 4), shared=st.booleans(), axis=st.sampled_from([1, 2]))
def test_one_swapped_function_follows_each_calls_sizes_and_axis(batch, tokens, shared, axis):
    q, k, cos, sin = operands(batch, tokens, table_batch=1 if shared else batch)
    check_swapped(LLAMA, q.transpose(1, axis), k.transpose(1, axis), cos, sin, axis, ours=OURS)


def test_a_function_of_one_input_with_sin_first_is_recognised():
    q, _, cos, sin = operands()
    check_swapped(lambda x, sin, cos: interleaved(x, cos[:, None], sin[:, None]), q, sin, cos)


def test_a_vision_function_reads_slices_of_a_fused_projection():
    q, k, _ = randn(7, 3, 2, WIDTH).permute(1, 0, 2, 3).unbind(0)
    check_swapped(for_both(upcast), q, k, randn(7, WIDTH, grad=False), randn(7, WIDTH, grad=False), -2)


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        (lambda x, cos, sin: whole(x, cos, sin) * 1.001, "none of our formulas"),
        (lambda x, cos, sin: x * cos + halves(x * sin), "none of our formulas"),  # the same with real tables
        (lambda x, cos, sin: whole(x, cos, sin).clamp(-1e4, 1e4), "clamp"),
        (lambda x, cos, sin: x * cos + halves(x).detach() * sin, "detach"),
        (lambda x, cos, sin: whole(x, cos, sin) * (2 if x.shape[2] > 4 else 1), "branches on its input's shape"),
        (lambda x, cos, sin: whole(x, cos, sin)[:, :, :4], "another axis than the last"),
        (lambda x, cos, sin: whole(x, cos, sin).split(4, 2)[0], "another axis than the last"),
        (lambda x, cos, sin: whole(x, cos[..., : x.shape[2], :], sin), "another axis than the last"),
    ],
)
def test_a_look_alike_runs_as_it_is_and_the_report_says_why(turn, reason):
    function, arguments = for_both(turn), operands()
    ours, stock = (results_and_gradients(each, *arguments) for each in (swapped(function), function))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert (tk.report().calls["rotary"], reason in reasons()) == ({"triton": 0, "torch": 1}, True), reasons()


def test_a_helper_that_counts_its_calls_is_never_run_by_a_probe_nor_skipped():
    count, seen = 0, []

    def counting(x, cos, sin):
        nonlocal count
        count += 1
        return whole(x, cos, sin)

    def listing(x, cos, sin, seen=seen):
        seen.append(x.ndim)
        return whole(x, cos, sin)

    for helper in (counting, listing):
        function = for_both(whole)
        ours = swapped(function)
        function.__closure__[0].cell_contents = helper
        ours(*operands())
    assert (count, len(seen), tk.report().calls["rotary"]["triton"]) == (2, 2, 0)


def test_tables_that_need_a_gradient_get_the_stock_one():
    arguments = [each.requires_grad_() for each in operands()]
    ours, stock = (results_and_gradients(each, *arguments) for each in (swapped(LLAMA), LLAMA))
    torch.testing.assert_close(ours, stock)


def test_shapes_that_do_not_broadcast_raise_the_stock_error_and_spoil_no_later_call():
    ours, (q, k, cos, sin) = swapped(LLAMA), operands()
    with pytest.raises(RuntimeError, match="must match the size"):
        ours(q, k, cos[:, :3], sin[:, :3])
    check_swapped(LLAMA, q, k, cos, sin, ours=ours)


def test_a_first_call_in_inference_mode_spoils_no_training_step():
    ours = swapped(LLAMA)
    with torch.inference_mode():
        ours(*(each.detach() for each in operands()))
    check_swapped(LLAMA, *operands(), ours=ours)


def test_keys_alone_may_need_a_gradient():
    q, k, cos, sin = operands(dtype=torch.bfloat16)
    function = for_both(upcast)
    gradients = [
        torch.autograd.grad(each(q.detach(), k, cos, sin)[1].sum(), k) for each in (swapped(function), function)
    ]
    torch.testing.assert_close(*gradients)
    assert tk.report().calls["rotary"]["triton"] == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_inputs_and_results_may_be_edited_in_place_under_a_checkpoint(frozen, few_candidates):
    ours, (q, k, cos, sin) = swapped(LLAMA), operands()

    def block(function, q, k):
        q, k = q * 1, k * 1
        turned_q, turned_k = function(q, k, cos, sin)
        return (turned_q.mul_(3) * q.add_(1)).sum() + turned_k.square().sum()

    if frozen:
        tk.enable(include=(), route="always", table="none")
        tk.freeze()
    losses = [checkpoint(block, each, q, k, use_reentrant=False) for each in (ours, LLAMA)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, (q, k)) for loss in losses), rtol=1e-4, atol=1e-4)
    assert tk.report().calls["rotary"]["triton"] == 2


def test_tables_that_the_stock_code_copies_may_be_edited_before_backward():
    function, gradients = for_both(first_half_repeated), []
    q, k, cos, sin = operands()
    for each in (swapped(function), function):
        table = cos.clone()
        turned = each(q, k, table, sin)
        table.zero_()
        gradients.append(torch.autograd.grad(turned[0].sum() + turned[1].sum(), (q, k)))
    torch.testing.assert_close(*gradients)
    assert tk.report().calls["rotary"]["triton"] == 1


def attention_inputs(is_shared, dtype=torch.float32):
    """Two weights, and their projections of one norm's output or of a tensor that needs no gradient."""
    torch.manual_seed(0)
    x, *weights = (randn(*shape).detach().to(dtype) for shape in ((2, 3, 5, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH)))
    x = torch.rms_norm(x.requires_grad_(is_shared), (WIDTH,), eps=1e-6)
    tables = [randn(2, 5, WIDTH, grad=False).to(dtype) for _ in range(2)]
    return weights, (*(x @ each.requires_grad_() for each in weights), *tables)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_results_share_a_node_only_where_stock_backwards_would_share_a_graph(is_shared, order):
    (weights, given), (wide, exact) = (attention_inputs(is_shared, dtype) for dtype in (torch.float32, torch.float64))
    results, exact = swapped(for_both(whole))(*given), for_both(whole)(*exact)
    assert tk.report().calls["rotary"] == {"triton": 1, "torch": 0}
    assert (results[0].grad_fn is results[1].grad_fn) == is_shared
    for side in order:
        assert weights[side].grad is None
        for each in (results, exact):
            each[side].square().sum().backward(retain_graph=is_shared)
        assert_rounded(weights[side].grad, wide[side].grad)
