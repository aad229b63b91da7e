"""The interpreter's own configs are one large tile. Here it runs an H100's, as a GPU does."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tuned_kernels as tk
from helpers import (
    DEVICE,
    ON_GPU,
    assert_rounded,
    check_norm,
    check_tables,
    draw_bags,
    exact_embedding_grad,
    h100,
    kernel_names,
    randn,
)
from tuned_kernels import ops
from tuned_kernels.ops.bags.batches import bag_vector, width_class
from tuned_kernels.ops.bags.keys import BagBackwardKey, BagForwardKey
from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormForwardKey
from tuned_kernels.state import current
from tuned_kernels.tuning import families


@pytest.fixture(autouse=True)
def gpu_candidates(monkeypatch):
    candidates = families.candidates
    if not ON_GPU:
        monkeypatch.setattr(families, "candidates", lambda key, device: candidates(key, h100()))


def each_candidate():
    """Give every key that has been met each of its other candidates in turn."""
    slots = {slot: families.candidates(slot.key, slot.device) for slot in current().tuner.slots.values()}
    for index in range(1, max(map(len, slots.values()))):
        for slot, configs in slots.items():
            slot.use(configs[index % len(configs)])
        yield


@pytest.mark.parametrize(
    ("op", "width", "dtype"),
    [
        ("rms_norm", 80, torch.bfloat16),
        ("layer_norm", 768, torch.float16),
        ("layer_norm", 1027, torch.float32),
        ("rms_norm", 12288, torch.bfloat16),
    ],
)
def test_every_candidate_matches_float64(op, width, dtype):
    operands = [
        randn(1237 if ON_GPU else 5, width, dtype=dtype),
        *(randn(width, dtype=dtype) for _ in range(1 + (op == "layer_norm"))),
    ]
    check_norm(op, *operands)
    for _ in each_candidate():
        check_norm(op, *operands)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (1025, torch.float32),
        (1026, torch.float32),
        (2047, torch.float32),
        (1031, torch.bfloat16),
        (1028, torch.float16),
    ],
)
def test_rows_that_start_unaligned_are_a_body_and_its_edges(width, dtype, launches):
    check_norm(
        "add_layer_norm",
        *(randn(35, width, dtype=dtype) for _ in range(2)),
        randn(width, dtype=dtype),
        randn(width, dtype=dtype),
    )
    assert [variant.spec.edges for variant in launches[:2]] == [True, True]


@pytest.mark.parametrize(
    ("op", "inputs", "parameters", "options"),
    [
        ("layer_norm", 1, 2, {}),
        ("add_rms_norm", 2, 1, {}),
        ("gated_rms_norm", 2, 1, {"gate_first": True, "group_size": 32769}),
    ],
)
def test_rows_too_wide_for_registers_are_summed_in_a_loop(op, inputs, parameters, options, launches):
    width = 2 * 32769 if options else 33000
    check_norm(
        op,
        *(randn(2, width, dtype=torch.bfloat16) for _ in range(inputs)),
        *(randn(width) for _ in range(parameters)),
        **options,
    )
    assert kernel_names(launches) == [
        "norm_forward_moments",
        "norm_forward",
        "norm_backward_sums",
        "norm_backward",
        "sum_partials",
    ]


@pytest.mark.parametrize("width", [24, 300])
def test_every_embedding_candidate_matches_float64(width):
    tokens = 9000 if ON_GPU else 70
    ids, grad = torch.randint(9, (tokens,), device=DEVICE) ** 2, randn(tokens, width, dtype=torch.bfloat16, grad=False)
    ops.embedding_backward_(torch.zeros(65, width, device=DEVICE), ids, grad)
    for _ in each_candidate():
        assert_rounded(
            ops.embedding_backward_(torch.zeros(65, width, device=DEVICE), ids, grad),
            exact_embedding_grad(ids, grad, 65),
        )


def test_every_candidate_for_tables_matches_float64():
    widths = [1, 6, 16, 40, 128, 256, 300, 4096] if ON_GPU else [6, 256]
    layer = tk.nn.EmbeddingTables([(9, width) for width in widths], mode="mean", optimizer="rowwise_adagrad").to(DEVICE)
    batches = [draw_bags(9, [0, 1, 40, 7] * 99 if ON_GPU else [0, 1, 5] if width < 256 else [34]) for width in widths]
    check_tables(layer, batches)
    for _ in each_candidate():
        check_tables(layer, batches)


@given(st.integers(1, 8192))
def test_every_table_has_configs_that_a_gpu_can_launch(width):
    widths = (width_class(width),)
    assert (widths[0] >= width, bag_vector(widths[0])) == (True, bag_vector(width))
    for key in (BagForwardKey(widths, "float32", "sum", "int64"), BagBackwardKey(widths, "float32", "sum", "sgd")):
        for config in families.candidates(key, h100()):
            assert width <= config.tile <= 16 * 32 * config.warps <= 8192
            assert config.chunk % config.unroll == 0


@given(st.integers(1, 2**18), st.sampled_from(["float32", "bfloat16"]), st.sampled_from(["none", "gate_after"]))
def test_every_width_has_configs_that_a_gpu_can_launch(width, dtype, fusion):
    norm = Norm("layer", width, dtype, dtype, dtype, dtype, fusion=fusion, other=None if fusion == "none" else dtype)
    for key in (NormForwardKey(norm), NormBackwardKey(norm, True, True)):
        configs = families.candidates(key, h100())
        assert 1 <= len(configs) <= 14
        for config in configs:
            assert all(size & (size - 1) == 0 for size in (config.warps, config.tile_rows, config.chunk))
            assert config.warps <= 32
            assert config.tile_rows * config.chunk * config.chunks <= 64 * 32 * config.warps
