"""Rotary and gated activations under the configs of a GPU, whose small tiles end inside rows. memcheck runs these."""

from pathlib import Path

import pytest
import torch

from gates import check_call, check_gated, exact_gated, exact_rotary
from helpers import ON_GPU, h100, randn
from processes import run_python
from tuned_kernels.ops.activations.keys import Gating, GatingBackwardKey, GatingForwardKey
from tuned_kernels.ops.rope.call import compute
from tuned_kernels.ops.rope.formula import Formula
from tuned_kernels.runtime import device
from tuned_kernels.state import current
from tuned_kernels.tuning import families

TOKENS = 131 if ON_GPU else 7


@pytest.fixture(autouse=True)
def gpu_candidates(monkeypatch):
    candidates = families.candidates
    if not ON_GPU:
        monkeypatch.setattr(families, "candidates", lambda key, _: candidates(key, h100()))


def under_each_candidate(check):
    check()
    slots = {slot: families.candidates(slot.key, slot.device) for slot in current().tuner.slots.values()}
    for index in range(1, max(map(len, slots.values()))):
        for slot, configs in slots.items():
            slot.use(configs[index % len(configs)])
        check()


@pytest.mark.parametrize(
    ("width", "of_tables", "dtype", "formula"),
    [
        (80, 80, torch.bfloat16, Formula()),
        (80, 20, torch.float16, Formula(q_dtype=torch.float32, contiguous=True)),
        (72, 24, torch.bfloat16, Formula("interleaved", "halves", "half_width", reverse=True, at_end=True)),
        (7, 6, torch.float32, Formula("interleaved", "interleaved", "interleaved")),
    ],
)
def test_every_rotary_candidate_is_right_on_ragged_shapes(width, of_tables, dtype, formula):
    q, k = (randn(2, TOKENS, heads, width, dtype=dtype).transpose(1, 2) for heads in (3, 1))
    tables = [randn(2, 1, TOKENS, of_tables, dtype=dtype, grad=False) for _ in range(2)]
    functions = (lambda *given: compute(formula, *given), lambda *given: exact_rotary(*given, **formula._asdict()))
    under_each_candidate(lambda: check_call("rotary", *functions, q, k, *tables))


@pytest.mark.parametrize(
    ("width", "packed", "dtype"),
    [(328, False, torch.bfloat16), (683, False, torch.bfloat16), (257, True, torch.float32)],
)
def test_every_activation_candidate_is_right_on_ragged_shapes(width, packed, dtype):
    operands = [randn(TOKENS, width * (1 + packed), dtype=dtype) for _ in range(2 - packed)]
    under_each_candidate(lambda: check_gated(*operands, activation="gelu" if packed else "silu"))


@pytest.mark.parametrize("width", [40, 1027])
def test_every_candidate_is_right_with_a_bias_and_weights(width):
    gating = Gating("silu", width, "float32", "float32", "float32", "up_first", "float32", "float32")
    slots = [current().tuner.slot(key(gating), device.current()) for key in (GatingForwardKey, GatingBackwardKey)]

    class AsMegatronCallsThem(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias, weights):
            ctx.save_for_backward(x, None, bias, weights)
            return slots[0].runner("gated_activation")(x, None, bias, weights)

        @staticmethod
        def backward(ctx, grad):
            return slots[1].runner("gated_activation", False)(*ctx.saved_tensors, grad)

    def exact(x, bias, weights):
        return exact_gated(*(x + bias).chunk(2, -1)[::-1]) * weights

    operands = randn(TOKENS, 2 * width), randn(2 * width, grad=False), randn(TOKENS, 1)
    under_each_candidate(lambda: check_call("gated_activation", AsMegatronCallsThem.apply, exact, *operands))


COMPILE = """
    import re
    from helpers import h100
    from tuned_kernels.ops.activations.keys import Gating, GatingBackwardKey, GatingForwardKey
    from tuned_kernels.ops.rope.keys import RotaryBackwardKey, RotaryForwardKey, Rotation
    from tuned_kernels.runtime.build import compile_variant
    from tuned_kernels.tuning import families

    keys = [RotaryForwardKey(Rotation(width, width, *["bfloat16"] * 5)) for width in (64, 80, 96, 128, 256)]
    keys += [RotaryBackwardKey(Rotation(128, 64, *["bfloat16"] * 5, *["interleaved"] * 3))]
    keys += [key(Gating("silu", 2880, *["bfloat16"] * 3)) for key in (GatingForwardKey, GatingBackwardKey)]
    for key in keys:
        (variant,) = families.variants(key, families.candidates(key, h100())[0], h100())
        accesses = re.findall(r"(?:ld|st).global[.\\w:]*", compile_variant(variant, h100()).asm["ptx"])
        print(len(accesses) > 2 and all(each.endswith(".v4.b32") for each in accesses))

    for key in (GatingForwardKey, GatingBackwardKey):
        key = key(Gating("silu", 5461, *["bfloat16"] * 3))
        _, flat = families.variants(key, families.candidates(key, h100())[0], h100())
        print(len(re.findall(r"(?:ld|st).global.v4.b32", compile_variant(flat, h100()).asm["ptx"])))
"""


def test_all_accesses_take_16_bytes_at_the_usual_widths_and_in_the_whole_tiles_of_an_odd_one():
    done = run_python(COMPILE, cwd=Path(__file__).parents[1], TRITON_INTERPRET=None)
    assert done.stdout.splitlines() == ["True"] * 8 + ["3", "5"]  # one access to each tensor
