import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import DEVICE
from tuned_kernels.runtime.layout import RowReader, strided_layout


def start_of(row, layout, vector):
    stride, inner_reciprocal, inner_jump, outer_reciprocal, outer_jump = layout
    return vector * (
        row * stride + (2 * row * inner_reciprocal >> 64) * inner_jump + (2 * row * outer_reciprocal >> 64) * outer_jump
    )


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 40)), max_size=3), st.sampled_from([1, 4, 8]))
def test_a_layout_finds_every_row_under_any_three_strides(levels, vector):
    shape, strides = (*(size for size, _ in levels), vector), (*(stride * vector for _, stride in levels), 1)
    starts = torch.arange(5000).as_strided(shape, strides)[..., 0].flatten().tolist()
    layout = strided_layout(shape, strides, vector)
    assert [start_of(row, layout, vector) for row in range(len(starts))] == starts


@given(st.integers(2, 2**29), st.data())
def test_the_quotient_is_exact_up_to_the_last_row(inner, data):
    outer = (2**31 - 1) // inner
    layout = strided_layout((outer, inner, 1), (3 * inner + 1, 3, 1), 1)
    row = data.draw(st.integers(1, outer)) * inner - data.draw(st.integers(1, 2))
    assert start_of(row, layout, 1) == row // inner * (3 * inner + 1) + row % inner * 3


def test_slices_of_a_fused_projection_and_transposed_heads_are_not_copied():
    qkv = torch.randn(2, 5, 3 * 4 * 16, device=DEVICE)
    keys = qkv.chunk(3, -1)[1].view(2, 5, 4, 16)
    for view in (keys, keys.transpose(1, 2), keys[:1], keys[:, :1].expand(2, 5, 4, 16)):
        assert RowReader(16, "float32", 4).read(view)[0] is view
