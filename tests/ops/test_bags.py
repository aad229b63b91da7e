import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, assert_rounded, draw_bags, exact_bags, kernel_names, randn, refuse_to_build
from tuned_kernels import ops
from tuned_kernels.runtime import uploads


def indices(*values):
    return torch.tensor(values, dtype=torch.int64, device=DEVICE)


def check_bags(ids, weight, offsets, upstream=None, kernels=True, **options):
    before = tk.report().calls["embedding_bag"]
    pooled = ops.embedding_bag(ids, weight, offsets, **options)
    upstream = torch.randn_like(pooled) if upstream is None else upstream
    operands = {"weight": weight, "per_sample_weights": options.get("per_sample_weights")}
    wide = {name: each.detach().double().requires_grad_() for name, each in operands.items() if each is not None}
    wanted = [name for name in wide if operands[name].requires_grad]
    grads = torch.autograd.grad(pooled, [operands[name] for name in wanted], upstream)
    counts = {"triton": before["triton"] + kernels, "torch": before["torch"] + (not kernels)}
    assert tk.report().calls["embedding_bag"] == counts

    exact = exact_bags(ids, offsets=offsets, **({"mode": "mean"} | options | wide))
    exact_grads = torch.autograd.grad(exact, [wide[name] for name in wanted], upstream.double())
    for result, reference in zip((pooled, *grads), (exact, *exact_grads), strict=True):
        assert result.dtype == weight.dtype
        assert_rounded(result.detach(), reference.detach())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("pooling", ["sum", "mean", "weighted"])
def test_bags_and_their_gradients_come_from_the_kernels_and_match_float64(pooling, dtype, launches):
    ids, offsets = draw_bags(9, [3, 0, 7, 1, 0])
    weights = randn(len(ids), dtype=dtype) if pooling == "weighted" else None
    mode = "mean" if pooling == "mean" else "sum"
    check_bags(ids, randn(9, 24, dtype=dtype), offsets, mode=mode, per_sample_weights=weights, padding_idx=1)
    assert kernel_names(launches)[:4] == ["list_ids", "pool_bags", "line_up", "sum_table_runs"]
    assert ("dot_rows" in kernel_names(launches)) == (pooling == "weighted")


@settings(max_examples=15)
@given(
    lengths=st.lists(st.sampled_from([0, 0, 1, 2, 5, 9]), max_size=12),
    rows=st.sampled_from([1, 4, 30]),
    width=st.sampled_from([1, 6, 16, 33, 260]),
    pooling=st.sampled_from(["sum", "mean", "weighted"]),
    padding_idx=st.sampled_from([None, 0, -1]),
    trailing=st.sampled_from([None, 0, 3]),
    dtypes=st.tuples(*[st.sampled_from([torch.int32, torch.int64])] * 2),
)
def test_any_bags_match_float64(lengths, rows, width, pooling, padding_idx, trailing, dtypes):
    torch.manual_seed(len(lengths))
    ids, offsets = draw_bags(rows, [2, *lengths] + ([] if trailing is None else [trailing]), dtypes[0])
    check_bags(
        ids,
        randn(rows, width),
        offsets.to(dtypes[1]),
        mode="mean" if pooling == "mean" else "sum",
        per_sample_weights=randn(len(ids)) if pooling == "weighted" else None,
        padding_idx=padding_idx,
        include_last_offset=trailing is not None,
    )


def test_one_id_a_thousand_times_sums_to_a_thousand_in_bf16():
    weight = randn(4, 8, dtype=torch.bfloat16)
    ops.embedding_bag(torch.full((250, 4), 2, device=DEVICE), weight, mode="sum").sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 0, 1000, 0]


def test_strided_ids_weights_and_gradients_are_right():
    ids, weight = torch.randint(7, (4, 6), device=DEVICE), randn(7, 8)
    check_bags(ids.T, weight, None, randn(8, 6, grad=False).T, mode="sum", per_sample_weights=randn(4, 6).T)
    check_bags(ids[:, 1], weight, indices(0, 9, 3, 9)[::2], randn(2, 13, grad=False)[:, 1:9])


def test_the_backward_reads_a_slice_of_a_gradient_in_place(monkeypatch):
    ids, offsets = draw_bags(7, [2, 3])
    weight, upstream = randn(7, 8), randn(2, 24, grad=False)[:, 8:16]
    monkeypatch.setattr(torch.Tensor, "clone", None)
    check_bags(ids, weight, offsets, upstream, mode="sum")


@pytest.mark.parametrize("trained", ["weight", "per_sample_weights"])
def test_either_operand_may_be_frozen(trained):
    ids, offsets = draw_bags(7, [2, 3])
    weights = randn(5, grad=trained == "per_sample_weights")
    check_bags(ids, randn(7, 8, grad=trained == "weight"), offsets, mode="sum", per_sample_weights=weights)


def test_a_nan_stays_in_its_bag_and_row_and_padding_is_never_read():
    weight = torch.tensor([[torch.nan], [1], [2]], device=DEVICE).requires_grad_()
    weights = torch.tensor([torch.nan, 3, 1], device=DEVICE, requires_grad=True)
    pooled = ops.embedding_bag(
        indices(0, 1, 2), weight, indices(0, 2), mode="sum", per_sample_weights=weights, padding_idx=0
    )
    pooled.backward(torch.tensor([[1], [torch.nan]], device=DEVICE))
    assert pooled.tolist() == [[3], [2]]
    assert weight.grad.nan_to_num(-1).tolist() == [[0], [3], [-1]]
    assert weights.grad.nan_to_num(-1).tolist() == [0, 1, -1]


def test_the_output_may_be_changed_in_place_and_has_the_same_bits_with_no_gradient():
    (ids, offsets), weight = draw_bags(7, [2, 3]), randn(7, 8)
    pooled = ops.embedding_bag(ids, weight, offsets)
    with torch.inference_mode():
        assert torch.equal(ops.embedding_bag(ids, weight, offsets), pooled)
    grad, stock = (
        torch.autograd.grad(each.mul_(2).sum(), weight) for each in (pooled, F.embedding_bag(ids, weight, offsets))
    )
    torch.testing.assert_close(grad, stock)
    assert tk.report().calls["embedding_bag"] == {"triton": 2, "torch": 0}


@pytest.mark.parametrize(
    ("weight", "lengths", "reason"),
    [
        (lambda: randn(5, 8, dtype=torch.float64), [2, 0, 3, 2], "float64"),
        (lambda: randn(8, 5).T, [2, 0, 3, 2], "not contiguous"),
        (lambda: randn(41)[1:].view(5, 8), [2, 0, 3, 2], "not aligned"),
        (lambda: randn(5, 8193), [2, 0, 3, 2], "up to 8192"),
        (lambda: randn(5, 0), [2, 0, 3, 2], "table is empty"),
        (lambda: randn(5, 8), [0, 0, 0], "batch is empty"),
        (lambda: randn(5, 8), [2], "batch is empty"),
    ],
)
def test_what_no_kernel_takes_is_right_and_counted(weight, lengths, reason):
    ids, offsets = draw_bags(5, lengths)
    check_bags(ids, weight(), offsets, kernels=False, include_last_offset=True, padding_idx=1)
    assert reason in tk.report().fallbacks[0]["reason"]


@pytest.mark.parametrize(("bags", "width"), [(0, 8), (2, 0)])
def test_an_empty_result_still_gives_the_sample_weights_a_gradient(bags, width):
    ids, weights = torch.zeros(bags, 3, dtype=torch.int64, device=DEVICE), randn(bags, 3, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        pooled = ops.embedding_bag(ids, weights.new_ones(5, width), mode="sum", per_sample_weights=weights)
    pooled.sum().backward()
    assert (pooled.shape, pooled.dtype, weights.grad.tolist()) == ((bags, width), torch.bfloat16, [[0] * 3] * bags)


def test_max_mode_goes_to_pytorch():
    (ids, offsets), weight = draw_bags(7, [2, 0, 3]), randn(7, 8)
    assert torch.equal(*(op(ids, weight, offsets, mode="max") for op in (ops.embedding_bag, F.embedding_bag)))
    assert tk.report().fallbacks == [{"op": "embedding_bag", "reason": "max mode has no kernel", "calls": 1}]


@pytest.mark.parametrize("kernel", ["pool_bags", "sum_table_runs"])
def test_a_kernel_that_cannot_be_built_leaves_the_bags_to_pytorch(kernel, monkeypatch):
    refuse_to_build(kernel, monkeypatch.setattr)
    ids, offsets = draw_bags(7, [2, 3])
    check_bags(ids, randn(7, 8), offsets, kernels=False)
    assert tk.report().fallbacks[0]["reason"] == "its kernel cannot be built"


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_double_backward_matches_float64(mode):
    def second_order(pool, weight, *weights):
        pooled = pool(ids, weight, offsets, mode=mode, per_sample_weights=next(iter(weights), None), padding_idx=0)
        grads = torch.autograd.grad(pooled.sin().sum(), (weight, *weights), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), (weight, *weights))

    ids, offsets = draw_bags(5, [4, 0, 3])
    operands = [randn(5, 8), randn(7)][: 1 + (mode == "sum")]
    exact = second_order(exact_bags, *(each.detach().double().requires_grad_() for each in operands))
    torch.testing.assert_close(
        second_order(ops.embedding_bag, *operands), exact, check_dtype=False, rtol=1e-4, atol=1e-4
    )
    assert "differentiated" in tk.report().fallbacks[0]["reason"]


def test_a_full_graph_compiles_and_torch_func_differentiates():
    (ids, offsets), weight = draw_bags(7, [2, 0, 3]), randn(7, 8)

    def loss(weight):
        return ops.embedding_bag(ids, weight, offsets, padding_idx=0).sin().sum()

    (expected,) = torch.autograd.grad(loss(weight), weight)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(weight), weight)[0], expected)
    torch.testing.assert_close(torch.func.grad(loss)(weight), expected)
    assert tk.report().calls["embedding_bag"] == {"triton": 1, "torch": 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"ids": randn(3)}, "ids must be int32 or int64, got torch.float32"),
        (lambda: {"ids": [0]}, "ids must be a tensor, got list"),
        (lambda: {"ids": indices(0)[0]}, r"ids must have one or two dimensions, got shape \(\)"),
        (lambda: {"ids": indices(0, 1)[None]}, "offsets must be None"),
        (lambda: {"offsets": None}, "offsets must be a tensor, got NoneType"),
        (lambda: {"offsets": indices(0)[None]}, "offsets must have one dimension"),
        (lambda: {"offsets": indices(0).to("meta")}, "offsets must be on .* got meta"),
        (lambda: {"offsets": indices(), "include_last_offset": True}, "offsets must not be empty"),
        (lambda: {"weight": randn(4)}, "weight must have two dimensions"),
        (lambda: {"mode": "avg"}, "mode must be one of .* got 'avg'"),
        (lambda: {"padding_idx": 4}, "padding_idx must be below the 4 rows"),
        (lambda: {"per_sample_weights": randn(3), "mode": "mean"}, "mode must be 'sum' with per_sample_weights"),
        (lambda: {"per_sample_weights": randn(2)}, r"per_sample_weights must have shape \(3,\)"),
        (lambda: {"per_sample_weights": randn(3).half()}, "per_sample_weights must be torch.float32"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(changes, message, launches):
    good = {"ids": indices(0, 1, 2), "weight": randn(4, 8), "offsets": indices(0, 1), "mode": "sum"}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.embedding_bag(**good | changes())
    assert not launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "formula"])
@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ((0, 1, 2), (1, 2), "offsets must start at 0, got 1"),
        ((0, 1, 2), (0, 2, 1), "offsets must not decrease, got 1 at position 2 after 2"),
        ((0, 1, 2), (0, -(2**63), 3), "offsets must not decrease"),
        ((0, 1, 2), (0, 4), "offsets must not pass the end of the 3 ids, got 4 at position 1"),
        ((0, 1, 2), (0, 2**32 + 1), "offsets must not pass the end"),
        ((0, 4, 2), (0, 3), "ids must not be outside the 4 rows of its table, got 4 at position 1"),
        ((0, 1, -1), (0, 3), "got -1 at position 2"),
        ((2**32 + 1, 1, 1), (0, 3), "got 4294967297 at position 0"),
    ],
)
def test_bad_offsets_and_ids_are_named(ids, offsets, message, dtype, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")  # else a GPU asserts, which ends the process
    with pytest.raises((ValueError, IndexError), match=message):
        ops.embedding_bag(indices(*ids), randn(4, 8, dtype=dtype), indices(*offsets), include_last_offset=True)


def test_records_that_are_spelt_out_for_a_graph_keep_all_their_bits():
    fields = [0, -1, 2**47 + 1, 2**62 + 1, -(2**53) - 1]
    assert uploads.spell_out(fields, torch.device(DEVICE)).tolist() == fields


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the process on a GPU")
def test_offsets_that_decrease_are_an_error_in_a_compiled_graph():
    compiled = torch.compile(ops.embedding_bag, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="offsets of a batch of bags"):
        compiled(indices(0, 1, 2), randn(4, 8), indices(0, 2, 1))
