"""The kernels around the products of a mixture of experts, against float64."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, ON_GPU, assert_rounded, h100, kernel_names, randn, refuse_to_build
from processes import run_python
from tuned_kernels.ops.experts import call
from tuned_kernels.ops.experts.keys import CombineKey, Mixture, SortKey, SpreadKey
from tuned_kernels.runtime import device as devices
from tuned_kernels.tuning import families

HALF = torch.bfloat16


def draw_ids(tokens, top_k, experts, dtype=torch.int64):
    """Some are sentinels."""
    return torch.randint(experts + 1, (tokens, top_k), device=DEVICE, dtype=dtype)


def sort(x, ids, experts):
    return call.bind_sort(experts, x, ids, ids.float())(x, ids, ids.float())


def indices_of(ids, experts):
    """The row of each slot, and which slots have an expert."""
    live = (ids >= 0) & (ids < experts)
    return torch.where(live, ids, experts).flatten().argsort(stable=True).argsort().view(ids.shape), live


def check_sort(x, ids, experts):
    rows, places, ends, row_experts = sort(x, ids, experts)
    indices, live = indices_of(ids, experts)
    assert torch.equal(places.long(), torch.where(live, indices, -1 - indices))
    assert torch.equal(ends.long(), ids[live].bincount(minlength=experts).cumsum(0))
    assert torch.equal(row_experts[indices], torch.where(live, ids, experts).long())
    assert torch.equal(rows[indices], x[:, None] * live[..., None])
    upstream = torch.randn_like(rows)
    exact = (upstream.double()[indices] * live[..., None]).sum(1)
    upstream[ends[-1] :] = torch.nan
    assert_rounded(torch.autograd.grad(rows, x, upstream)[0], exact)
    return places


def check_combine(rows, places, weights, dtype, upstream=None):
    live, indices = places >= 0, torch.maximum(places, -1 - places)
    wide = [each.detach().double().requires_grad_() for each in (rows, weights)]
    exact = (wide[0][indices] * (wide[1] * live)[..., None]).sum(1)
    rows.data[indices[~live]] = torch.nan
    result = call.combine(rows, places, weights, dtype)
    assert result.dtype == dtype
    assert_rounded(result.detach(), exact.detach())
    upstream = torch.randn_like(result) if upstream is None else upstream
    for leaf, wanted in zip((rows, weights), torch.autograd.grad(exact, wide, upstream.double()), strict=True):
        if leaf.requires_grad:
            assert_rounded(torch.autograd.grad(result, leaf, upstream, retain_graph=True)[0], wanted)


@settings(max_examples=15)
@given(
    st.integers(1, 4),
    st.sampled_from([1, 2, 3, 8, 10]),
    st.sampled_from([1, 6, 37, 64, 4104]),
    st.integers(1, 4),
    st.sampled_from([torch.int32, torch.int64]),
    st.tuples(*[st.sampled_from(FLOATS)] * 3),
)
def test_any_shape_and_dtypes_give_float64s_results_and_no_uninitialised_row_is_read(
    tokens, top_k, width, experts, ids_dtype, dtypes
):
    torch.manual_seed(tokens * top_k + width)
    before, (dtype, rows_dtype, weights_dtype) = tk.report().calls["experts"], dtypes
    places = check_sort(randn(tokens, width, dtype=dtype), draw_ids(tokens, top_k, experts, ids_dtype), experts)
    rows, weights = randn(tokens * top_k, width, dtype=rows_dtype), randn(tokens, top_k, dtype=weights_dtype)
    check_combine(rows, places, weights, dtype)
    assert tk.report().calls["experts"] == {"triton": before["triton"] + 1, "torch": 0}


def test_forward_and_backward_are_five_launches(launches):
    x, ids, weights = randn(2, 8), draw_ids(2, 2, 3), randn(2, 2)
    rows, places, _, _ = sort(x, ids, 3)
    call.combine(rows, places, weights, x.dtype).sum().backward()
    assert kernel_names(launches) == ["place_slots", "spread_tokens", "combine_rows", "spread_tokens", "combine_rows"]


def test_the_sort_is_stable_over_many_tiles_and_takes_any_other_id_for_a_sentinel():
    ids = draw_ids(3, 1500, 5) if not ON_GPU else draw_ids(9001, 8, 5)
    ids[0, :4] = torch.tensor([-1, 2**32 + 1, -(2**63), 6])
    ids[ids == 2] = 3  # an expert with no rows
    x = randn(len(ids), 1, grad=False)
    key, device = SortKey(Mixture(1, ids.shape[1], "float32", "float32"), "int64"), devices.current()
    config = families.candidates(key, device)[0]
    config = config if ON_GPU else type(config)(4, 2048, 1)  # which spares the interpreter a long loop
    results = families.make_launcher(key, config, device).run(x, ids, 5)
    indices, live = indices_of(ids, 5)
    assert torch.equal(results[1].long(), torch.where(live, indices, -1 - indices))
    assert all(map(torch.equal, results, families.reference(key)(x, ids, 5)))


@pytest.mark.parametrize(
    "strided",
    [
        lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
        lambda x: torch.cat([x, x], 1)[:, 1 : x.shape[1] + 1],
        lambda x: x.T.contiguous().T,
        lambda x: x[:1].expand(x.shape),
    ],
    ids=["with gaps", "unaligned", "transposed", "expanded"],
)
def test_operands_and_gradients_may_have_any_strides(strided):
    places = check_sort(strided(randn(3, 16, dtype=HALF)), strided(draw_ids(3, 2, 4)), 4)
    rows = strided(randn(6, 16, dtype=HALF)).detach()
    rows = rows if rows.stride(0) else rows.clone()  # as some of its rows are overwritten
    check_combine(rows.requires_grad_(), places, strided(randn(3, 2)), HALF, strided(randn(3, 16, dtype=HALF)))
    assert tk.report().calls["experts"] == {"triton": 1, "torch": 0}


def test_frozen_routing_weights_spare_the_saved_rows():
    places, rows, saved = sort(randn(3, 16), draw_ids(3, 2, 4), 4)[1], randn(6, 16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        check_combine(rows, places, randn(3, 2, grad=False), torch.float32)
    assert saved[-2:] == [(3, 2), (3, 2)] and rows.shape not in saved


@pytest.mark.parametrize("kernel", ["place_slots", "combine_rows"])
def test_pytorch_stands_in_for_a_kernel_that_cannot_be_built(kernel, monkeypatch):
    refuse_to_build(kernel, monkeypatch.setattr)
    places = check_sort(randn(3, 16), draw_ids(3, 2, 2), 2)
    check_combine(randn(6, 16), places, randn(3, 2), torch.float32)
    assert [each["reason"] for each in tk.report().fallbacks] == ["its kernel cannot be built"]


def test_a_double_backward_gives_float64s_results():
    x, ids, weights = randn(4, 8), draw_ids(4, 3, 2), randn(4, 3)
    rows, places, _, _ = sort(x, ids, 2)
    wide = [each.detach().double().requires_grad_() for each in (x, weights)]

    def second_gradients(result, leaves):
        grads = torch.autograd.grad(result.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), leaves)

    results = second_gradients(call.combine(rows.sin(), places, weights, x.dtype), (x, weights))
    exact = second_gradients(wide[0].sin() * (wide[1] * (ids < 2)).sum(1, keepdim=True), wide)
    for result, wanted in zip(results, exact, strict=True):
        assert_rounded(result, wanted)


@pytest.mark.parametrize("width", [2880, 37])
@torch.no_grad()
def test_each_of_an_h100s_configs_gives_the_references_result_where_no_tile_is_full(width):
    plain, weighted = (Mixture(width, 10, "bfloat16", "bfloat16", weights) for weights in (None, "bfloat16"))
    device = devices.current()
    for key in (SortKey(plain, "int64"), CombineKey(weighted), SpreadKey(weighted, True)):
        _, is_right = families.make_trial(key, device, 1237 if ON_GPU else 2)
        assert all(is_right(families.make_launcher(key, each, device).run) for each in families.candidates(key, h100()))


VECTORS = """
    import sys
    sys.path.append(sys.argv[1])
    from helpers import h100
    from tuned_kernels.ops.experts.tuning import FAMILY
    from tuned_kernels.runtime.build import compile_variant

    for tunable in FAMILY.tunables:
        for key in tunable.examples.values():
            *_, variant = tunable.variants(key, tunable.candidates(key, h100())[0], h100()).values()
            ptx = compile_variant(variant, h100()).asm["ptx"]
            print(ptx.count("ld.global.v4.b32"), ptx.count("st.global.v4.b32"), ptx.count("atom."))
"""


@pytest.mark.integration
def test_on_an_h100_a_thread_moves_each_row_in_16_bytes_with_no_atomics():
    counts = run_python(VECTORS, str(Path(__file__).parents[1]), TRITON_INTERPRET=None).stdout.splitlines()
    assert counts == ["1 8 0", "8 1 0", "8 1 0", "9 8 0"]


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements_are_reached():
    tokens, top_k, width, experts = 2**17 + 3, 8, 2048, 128
    x, weights = randn(tokens, width, dtype=HALF), randn(tokens, top_k)
    ids = draw_ids(tokens, top_k, experts - 1)
    ids[-3:] = experts - 1  # whose rows are the last
    rows, places, _, _ = sort(x, ids, experts)
    assert torch.equal(places.long(), indices_of(ids, experts)[0])
    result = call.combine(rows, places, weights, HALF)
    upstream = torch.randn_like(result)
    grad_x, grad_weights = torch.autograd.grad(result, (x, weights), upstream)
    for part in (slice(0, 64), slice(-64, None)):
        wide, factors, grad = (each.detach()[part].double() for each in (x, weights, upstream))
        assert_rounded(result.detach()[part], wide * factors.sum(1, keepdim=True))
        assert_rounded(grad_weights[part], (wide * grad).sum(1, keepdim=True).expand(-1, top_k))
        grad_rows = (grad.float()[:, None] * factors.float()[..., None]).to(HALF)
        assert_rounded(grad_x[part], grad_rows.double().sum(1))
    assert tk.report().calls["experts"] == {"triton": 1, "torch": 0}
