"""How `compare` judges two runs' losses, and shows them."""

from math import inf, nan

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuned_kernels.cli.compare.losses import judge
from tuned_kernels.cli.compare.messages import Plan, Record
from tuned_kernels.cli.compare.summary import Summary

REPORT = {
    "backend": "cuda",
    "frozen_at_step": 1,
    "calls": {"rms_norm": {"triton": 6, "torch": 3}, "rotary": {"triton": 0, "torch": 0}},
    "fallbacks": [{"op": "rms_norm", "reason": "a small call", "calls": 3}],
    "owners": [],
}


def rank(losses, precision="float32", loss="float32", index=0, ms=1.0, peak=2**30, report=None):
    return Record(0, index, "H100", [ms] * (len(losses) - 1), peak, losses, {precision, loss}, {loss}, report, None)


def summary(stock, tuned):
    return Summary(Plan(True, 1, 2, ""), stock, tuned, judge(stock, tuned))


@pytest.mark.parametrize(
    ("precision", "rounding", "fault"),
    [("bfloat16", 3e-3, 5e-3), ("float16", 4e-4, 1e-3), ("tf32", 4e-4, 1e-3), ("float32", 1e-5, 1e-4)],
)
@given(loss=st.floats(1e-6, 1e6), sign=st.sampled_from([1, -1]), direction=st.sampled_from([1, -1]))
def test_the_allowance_follows_the_precision_at_any_scale(precision, rounding, fault, loss, sign, direction):
    stock = [rank([sign * loss] * 3, precision)]
    for share, agree in ((rounding, True), (fault, False)):
        assert judge(stock, [rank([sign * loss * (1 + direction * share)] * 3, precision)]).agree is agree


@pytest.mark.parametrize(
    ("stock", "tuned", "agree"),
    [
        ([2.0, 1.0], [2.0, nan], False),
        ([2.0, nan], [2.0, 1.0], False),
        ([2.0, inf], [2.0, -inf], False),
        ([2.0, 1.0], [2.0, None], False),
        ([2.0, nan], [2.0, nan], True),
        ([nan, nan], [nan, nan], None),
        ([None, None], [None, None], None),
        ([0.0, 0.0], [0.0, 0.0], True),
        ([0.0, 0.0], [0.0, 1e-3], False),
        ([1.0, 1e-9, -1.0], [1.0, -1e-9, -1.0], True),
    ],
)
def test_losses_that_are_missing_not_finite_or_near_zero(stock, tuned, agree):
    assert judge([rank(stock)], [rank(tuned)]).agree is agree


def test_a_loss_in_bf16_may_be_off_by_its_last_place_and_a_coarser_tuned_run_is_not_excused():
    assert judge([rank([1.0], "bfloat16", "bfloat16")], [rank([1 + 2**-7], "bfloat16", "bfloat16")]).agree
    assert not judge([rank([1.0], "bfloat16", "bfloat16")], [rank([1 + 2**-6], "bfloat16", "bfloat16")]).agree
    assert not judge([rank([1.0])], [rank([1.001], "bfloat16")]).agree


def test_the_table_has_the_slowest_rank_the_largest_peak_and_the_stage_that_has_a_loss():
    stock = [rank([None] * 3, "bfloat16", ms=400, peak=2**35), rank([12.0, 11.0, 10.0], index=1, ms=399)]
    tuned = [rank([None] * 3, ms=159, report=REPORT), rank([12.0, 11.0, 10.01], index=1, ms=160, peak=2**33)]
    assert str(summary(stock, tuned)).splitlines() == [
        "Steps 2 to 3 on H100, 2 ranks",
        "",
        "                  stock      tuned",
        "  step time       400.0 ms   160.0 ms  2.50 times as fast",
        "  peak memory     32.00 GiB  8.00 GiB  75% less",
        "  loss at step 1  12.0000    12.0000",
        "  loss at step 3  10.0000    10.0100",
        "",
        "  swapped   calls on our kernels  left to PyTorch",
        "  rms_norm  6                     3                a small call",
        "",
        "The losses agree: they differ by at most 0.091%, and rounding in bfloat16 explains 0.68%.",
    ]


def test_an_unknown_norm_and_another_librarys_op_are_shown_and_so_is_that_no_kernel_ran():
    report = REPORT | {
        "calls": {"rms_norm": {"triton": 0, "torch": 0}},
        "fallbacks": [{"op": "norm", "reason": "unknown", "calls": 3}],
        "owners": [{"op": "rotary", "owner": "Liger", "layers": 2, "reason": "rope=False"}],
    }
    stock, tuned = ([rank([2.0] * 3, index=index, report=each) for index in (0, 1)] for each in (None, report))
    text = str(summary(stock, tuned))
    rows = [line.split() for line in text.splitlines()]
    assert (rows.count(["norm", "0", "6", "unknown"]), rows.count(["rotary", "Liger", "rope=False"])) == (1, 1)
    assert "No layer has run on our kernels." in text


def test_a_difference_on_any_rank_fails_and_the_first_is_named():
    stock = [rank([3.0, 2.0, 1.0], index=index) for index in (0, 1)]
    text = str(summary(stock, [rank([3.0, 2.0, 9.0], report=REPORT), rank([3.0, 2.2, 1.0], index=1)]))
    assert "At step 2 on rank 1 the stock loss is 2.00000 and the tuned one 2.20000" in text
    assert "An unseeded job does so too" in text


def test_what_makes_the_figures_doubtful_is_said_and_nan_is_null_in_the_json():
    idle = REPORT | {"frozen_at_step": None, "calls": {}, "fallbacks": []}
    both = summary([rank([nan, nan])], [rank([nan, nan], report=idle)])
    for phrase in ("No layer", "1 of 2 steps", "not frozen after step 1", "not finite in 2", "were not compared"):
        assert phrase in str(both)
    assert msgspec.json.decode(msgspec.json.encode(both.to_dict()))["tuned"]["losses"] == [None, None]
