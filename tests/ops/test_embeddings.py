import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, ON_GPU, assert_rounded, exact_embedding_grad, kernel_names, randn
from tuned_kernels import ops
from tuned_kernels.state import current


def draw(vocabulary, *shape, dtype=torch.int64):
    return torch.randint(vocabulary, shape, device=DEVICE, dtype=dtype)


def check_in_place(table, ids, grad, **options):
    exact = table.double() + exact_embedding_grad(ids, grad, len(table), **options)
    before = tk.report().calls["embedding_backward_"]["triton"]
    assert ops.embedding_backward_(table, ids, grad, **options) is table
    assert tk.report().calls["embedding_backward_"]["triton"] == before + 1
    assert_rounded(table, exact)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_dense_gradient_comes_from_the_kernels_and_matches_float64(dtype, launches):
    ids, weight, upstream = draw(40, 3, 100), randn(50, 72, dtype=dtype), randn(3, 100, 72, dtype=dtype, grad=False)
    rows = ops.embedding(ids, weight)
    rows.backward(upstream)
    assert torch.equal(rows, weight[ids])
    assert (weight.grad.layout, weight.grad.dtype) == (torch.strided, dtype)
    assert_rounded(weight.grad, exact_embedding_grad(ids, upstream, 50))
    assert kernel_names(launches)[:3] == ["sort_blocks", "merge_blocks", "sum_runs"]


@pytest.mark.parametrize("grad_dtype", FLOATS)
@pytest.mark.parametrize("table_dtype", FLOATS)
def test_adding_in_place_sums_in_fp32_and_rounds_once(table_dtype, grad_dtype):
    check_in_place(
        randn(7, 40, dtype=table_dtype, grad=False), draw(7, 200), randn(200, 40, dtype=grad_dtype, grad=False)
    )


@settings(max_examples=20)
@given(
    runs=st.lists(
        st.tuples(st.integers(-2, 14), st.sampled_from([1, 1, 2, 7, 8, 9, 31, 33, 100])), min_size=1, max_size=12
    ),
    width=st.sampled_from([1, 5, 64, 130]),
    vocab_start=st.integers(0, 4),
    padding_idx=st.none() | st.integers(0, 14),
    ids_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_runs_shard_and_padding_match_float64(runs, width, vocab_start, padding_idx, ids_dtype):
    torch.manual_seed(len(runs))
    ids = torch.tensor([token for token, length in runs for _ in range(length)], dtype=ids_dtype, device=DEVICE)
    ids = ids[torch.randperm(len(ids))]
    check_in_place(
        randn(9, width, grad=False),
        ids,
        randn(len(ids), width, grad=False),
        vocab_start=vocab_start,
        padding_idx=padding_idx,
    )


@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_runs_and_batches_around_every_threshold_match_float64(offset):
    check_in_place(randn(2, 16, grad=False), draw(2, 1), randn(1, 16, grad=False))
    (config,) = (slot.config for slot in current().tuner.slots.values())
    second_level = config.chunk * config.chunk // 2 + config.chunk
    thresholds = (
        config.unroll,
        config.chunk,
        2 * config.chunk,
        second_level,
        config.sort_block,
        config.sort_block * config.fan_in,
    )
    lengths = torch.tensor(thresholds, device=DEVICE) + offset
    ids = torch.arange(len(lengths), device=DEVICE).repeat_interleave(lengths)
    for batch in (ids[torch.randperm(len(ids))], *(ids[-length:] for length in lengths.tolist())):
        check_in_place(randn(len(lengths), 16, grad=False), batch, randn(len(batch), 16, grad=False))


@pytest.mark.parametrize(("tokens", "padding_idx"), [(100, 0), (5400, 0), (100, -1)])
def test_the_padding_row_gets_exactly_zero(tokens, padding_idx):
    ids, weight, upstream = draw(10, tokens), randn(10, 5), randn(tokens, 5, grad=False)
    ops.embedding(ids, weight, padding_idx=padding_idx).backward(upstream)
    assert not weight.grad[padding_idx].any()
    assert_rounded(weight.grad, exact_embedding_grad(ids, upstream, 10, padding_idx % 10))


def test_one_id_a_thousand_times_sums_to_a_thousand_in_bf16():
    weight = randn(4, 8, dtype=torch.bfloat16)
    ops.embedding(torch.full((1000,), 2, device=DEVICE), weight).sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 0, 1000, 0]


def test_shards_add_up_to_the_whole_table():
    ids, weight, upstream = draw(12, 2, 30), randn(12, 8), randn(2, 30, 8, grad=False)
    parts = sum(
        ops.embedding(ids, weight[start:end], vocab_start=start, padding_idx=6)
        for start, end in ((0, 5), (5, 5), (5, 12))
    )
    assert torch.equal(parts, weight[ids])
    assert_rounded(torch.autograd.grad(parts, weight, upstream)[0], exact_embedding_grad(ids, upstream, 12, 6))


def test_gradients_of_padding_and_other_shards_are_not_read_and_a_nan_stays_in_its_row():
    ids = torch.tensor([3, 4, 5, 9, 6, 5], device=DEVICE)
    grad = torch.tensor([torch.nan, torch.nan, 1, torch.nan, torch.nan, 2], device=DEVICE)[:, None].repeat(1, 8)
    table = ops.embedding_backward_(torch.zeros(4, 8, device=DEVICE), ids, grad, vocab_start=4, padding_idx=4)
    assert table[:, 0].nan_to_num(-1).tolist() == [0, 3, -1, 0]


def test_no_id_makes_the_backward_write_outside_the_table():
    buffer = torch.zeros(12, 16, device=DEVICE)
    ids = torch.tensor([-1, 4, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1, -(2**63), 3], device=DEVICE)
    ops.embedding_backward_(buffer[4:8], ids, torch.ones(8, 16, device=DEVICE))
    assert buffer.sum(1).tolist() == [0] * 7 + [16] + [0] * 4


@pytest.mark.skipif(ON_GPU, reason="on a GPU that is an assertion which ends the process")
def test_an_id_outside_the_table_fails_in_forward_as_in_pytorch():
    with pytest.raises(IndexError):
        ops.embedding(torch.tensor([4]), randn(4, 8))


@pytest.mark.parametrize(
    "table", [lambda: randn(6 * 16 + 1)[1:].view(6, 16), lambda: randn(6, 22)[:, 2:18]], ids=["unaligned", "strided"]
)
def test_transposed_ids_and_gradients_and_a_table_inside_a_buffer(table):
    check_in_place(table().detach(), draw(6, 9, 4).T, randn(9, 4, 16, dtype=torch.bfloat16, grad=False).transpose(0, 1))


def test_a_transposed_table_goes_to_pytorch_and_is_counted():
    table, ids, grad = torch.zeros(8, 5, device=DEVICE).T, draw(7, 20), randn(20, 8, grad=False)
    assert_rounded(ops.embedding_backward_(table, ids, grad), exact_embedding_grad(ids, grad, 5))
    assert tk.report().calls["embedding_backward_"] == {"triton": 0, "torch": 1}


@pytest.mark.parametrize(("shape", "width"), [((0,), 8), ((2, 0), 8), ((), 8), ((3,), 0), ((3,), 1)])
def test_degenerate_shapes_behave_as_in_pytorch(shape, width):
    ids, weight = draw(4, *shape), randn(4, width)
    ours, theirs = ops.embedding(ids, weight), F.embedding(ids.cpu(), weight.cpu()).to(DEVICE)
    assert torch.equal(ours, theirs)
    grad = torch.autograd.grad(theirs.sum(), weight)[0]
    assert torch.equal(torch.autograd.grad(ours.sum(), weight)[0], grad)
    assert torch.equal(ops.embedding_backward_(torch.zeros_like(grad), ids, torch.ones_like(ours)), grad)


def test_a_tied_table_gets_both_uses_its_hook_runs_and_the_rows_may_be_scaled_in_place():
    ids, weight, seen = draw(9, 2, 5), randn(9, 8), []
    weight.register_hook(seen.append)
    grads = [
        torch.autograd.grad((look_up(ids, weight).mul_(2) @ weight.T).tanh().sum(), weight)[0]
        for look_up in (ops.embedding, F.embedding)
    ]
    torch.testing.assert_close(*grads)
    assert (len(seen), weight.grad) == (2, None)


def test_the_first_call_and_the_first_after_the_freeze_each_add_once(few_candidates):
    table, ids, grad = (
        torch.full((5, 8), 3.0, device=DEVICE),
        torch.tensor([1, 1], device=DEVICE),
        torch.ones(2, 8, device=DEVICE),
    )
    assert ops.embedding_backward_(table, ids, grad)[:, 0].tolist() == [3, 5, 3, 3, 3]
    tk.freeze()
    assert tk.report().tunings == 1
    assert ops.embedding_backward_(table, ids, grad)[:, 0].tolist() == [3, 7, 3, 3, 3]


def test_adding_in_place_is_a_write_that_autograd_sees():
    table = randn(4, 8, grad=False)
    product = (table * randn(8)).sum()
    ops.embedding_backward_(table, draw(4, 3), randn(3, 8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
