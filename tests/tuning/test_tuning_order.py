"""A freeze tunes first the keys that cost the step most, and finding them costs the steps after it nothing."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tuned_kernels as tk
from freezing_ranks import outcome, start
from helpers import DEVICE, randn, rig_timings, route_small_calls
from processes import run_ranks
from tuned_kernels.runtime import device as devices
from tuned_kernels.settings import Settings
from tuned_kernels.state import current, restart
from tuned_kernels.tuning import families, search, traffic

pytestmark = pytest.mark.usefixtures("few_candidates")


def norm(tokens, width):
    tk.ops.l2_norm(randn(tokens, width, grad=False))


def tuning_order():
    """Freeze, and return the keys in the order in which they come to be tuned."""
    keys = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "compile_ahead", lambda *_: None)
        patch.setattr(search, "tune", lambda key, device, _: keys.append(key) or families.candidates(key, device)[0])
        tk.freeze()
    return keys


def allow_one_tuning(set_attribute=setattr):
    """The budget runs out after the first key."""
    tune, deadlines = search.tune, [float("inf")]
    set_attribute(search, "tune", lambda key, device, _: tune(key, device, deadlines.pop() if deadlines else 0))


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from([16, 32, 64])), min_size=2, max_size=6))
def test_keys_are_tuned_in_the_order_of_the_bytes_that_all_their_calls_have_moved(calls):
    restart(Settings(route="always", table="none"))
    elements = {}
    for tokens, width in calls:
        norm(tokens, width)
        elements[width] = elements.get(width, 0) + tokens * width
    assert [key.norm.width for key in tuning_order()] == sorted(elements, key=elements.get, reverse=True)


def test_a_key_whose_calls_all_went_to_pytorch_is_tuned_last():
    route_small_calls(norm_elements=2**12)
    tk.ops.rms_norm(randn(7, 512, grad=False))
    norm(1, 16)
    assert [key.norm.width for key in tuning_order()] == [16, 512]


@pytest.mark.parametrize("op", ["embedding", "embedding_bag"])
def test_a_table_costs_the_rows_that_are_looked_up_and_not_its_size(op):
    def look_up(tokens):
        restart(Settings(route="always", table="none"))
        getattr(tk.ops, op)(torch.zeros(1, tokens, dtype=torch.int64, device=DEVICE), randn(999, 16)).sum().backward()
        norm(20, 16)
        return [families.family_of(key).name == "norms" for key in tuning_order()]

    assert (look_up(2)[0], look_up(200)[-1]) == (True, True)


def test_every_family_says_what_a_launch_has_moved():
    device = devices.current()
    for tunable in (each for family in families.registered() for each in family.tunables):
        key = next(iter(tunable.examples.values()))
        arguments = [tunable.trial(key, device, tokens).timed[0] for tokens in (2, 6)]
        few, many = (tunable.moved_bytes(families.reference(key)(*each), *each) for each in arguments)
        assert 0 < few < many, key


def test_a_short_budget_is_spent_on_the_costliest_key(monkeypatch):
    rig_timings(1, monkeypatch.setattr)
    allow_one_tuning(monkeypatch.setattr)
    norm(2, 64), norm(40, 32), norm(2, 16)
    tk.freeze()
    assert outcome()["places"] == [0, 1, 0]


def meet_keys_of_ones_own(rank, join):
    start(join, favourite=1)
    allow_one_tuning()
    norm(3, 64)  # over both ranks this key moves more than the other, but neither rank waits as long for it
    if rank:
        norm(8, 32)
    tk.freeze()
    return outcome()


def test_all_ranks_get_the_tuning_of_a_costly_key_that_rank_0_has_not_met():
    first, second = run_ranks(meet_keys_of_ones_own, 2)
    assert (first["places"], second["places"]) == ([0, 1], [0, 1])
    assert first["table_digest"] == second["table_digest"]


def is_counted(call):
    """Whether the call runs any of the counting's code."""
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return traffic.__file__ in files


@pytest.mark.parametrize("favourite", [0, 1], ids=["the default stays", "another config wins"])
def test_no_call_is_counted_after_the_freeze(favourite, monkeypatch):
    rig_timings(favourite, monkeypatch.setattr)
    assert is_counted(lambda: norm(2, 16))
    tk.freeze()
    norm(2, 32)
    assert not is_counted(lambda: (norm(2, 16), norm(2, 32)))


def test_a_job_that_never_freezes_stops_counting_for_all_keys_at_once(monkeypatch):
    monkeypatch.setattr(traffic, "MOST_LAUNCHES", 3)
    restart(Settings(route="always", table="none"))
    assert [is_counted(lambda width=width: norm(1, width)) for width in (16, 32, 32, 16, 32)] == [True] * 3 + [
        False
    ] * 2
    assert list(current().tuner.traffic.bytes.values()) == [2 * 16 * 4, 2 * 2 * 32 * 4]
