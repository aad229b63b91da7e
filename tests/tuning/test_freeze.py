"""The freeze in one process."""

import json

import pytest
import torch

import tuned_kernels as tk
from helpers import DEVICE, randn, rig_timings
from tuned_kernels import ops
from tuned_kernels.ops.norms.launch import NormForward
from tuned_kernels.state import current
from tuned_kernels.tuning import families, timing

pytestmark = pytest.mark.usefixtures("few_candidates")


def meet(width=64):
    ops.rms_norm(randn(3, width, grad=False))
    return next(slot for slot in current().tuner.slots.values() if slot.key.norm.width == width)


def place_of(slot):
    return families.candidates(slot.key, slot.device).index(slot.config)


def test_a_launch_never_tunes_and_the_freeze_switches_to_the_winner(monkeypatch, launches):
    rig_timings(1, monkeypatch.setattr)
    slot = meet()
    assert (place_of(slot), tk.report().tunings) == (0, 0)
    tk.freeze()
    meet()
    assert (place_of(slot), tk.report().tunings) == (1, 1)
    assert launches[-1] == families.variants(slot.key, slot.config, slot.device)[0] != launches[0]


def test_no_token_count_or_layout_is_a_new_key_but_a_new_width_is_a_miss_until_the_next_freeze(launches):
    ops.rms_norm(randn(2, 8)).sum().backward()
    tk.freeze()
    launches.clear()
    for rows in (1, 16, 128, 1024, 1025):
        ops.rms_norm(randn(2, rows, 8).transpose(0, 1)).sum().backward()
    with torch.no_grad():
        ops.rms_norm(randn(131073 if DEVICE == "cuda" else 7, 8))
    assert (len(set(launches)), tk.report().misses, tk.report().tunings) == (2, 0, 2)
    digest = tk.report().table_digest
    assert (place_of(meet(24)), tk.report().misses, tk.report().tunings) == (0, 1, 2)
    tk.freeze()
    assert (tk.report().tunings, tk.report().tunings_after_freeze) == (3, 0)
    assert tk.report().table_digest != digest


def test_tuning_leaves_the_random_state_and_gradients_alone():
    x, table = randn(3, 16), randn(5, 16)
    (ops.layer_norm(x) + ops.embedding(torch.tensor([1, 2, 2], device=DEVICE), table)).exp().sum().backward()
    generator = torch.cuda if DEVICE == "cuda" else torch
    before = [each.clone() for each in (x, x.grad, table, table.grad, generator.get_rng_state())]
    with torch.inference_mode(), torch.autocast(DEVICE):
        tk.freeze()
    assert (tk.report().tunings, tk.report().warnings) == (3, [])
    assert all(map(torch.equal, before, (x, x.grad, table, table.grad, generator.get_rng_state())))


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_faulty_candidate_cannot_win(fault, monkeypatch):
    slot, make = meet(), families.make_launcher

    class Faulty(NormForward):
        def run(self, *arguments):
            y, *rest = super().run(*arguments)
            y[-1, -1] += 1 if fault == "wrong" else 1 / 0
            return y, *rest

    last = families.candidates(slot.key, slot.device)[-1]
    monkeypatch.setattr(families, "make_launcher", lambda *job: (Faulty if job[1] == last else make)(*job))
    rig_timings(99, monkeypatch.setattr)
    tk.freeze()
    assert tk.report().tunings == 1
    assert slot.config != last


def test_keys_past_the_budget_keep_their_defaults_and_the_report_says_so():
    tk.enable(tune_budget_s=1e-9)
    slot = meet()
    tk.freeze()
    assert (place_of(slot), tk.report().warnings) == (0, ["1 of 1 keys keep their defaults: tune_budget_s ran out"])


def test_an_error_while_timing_does_not_end_the_job(monkeypatch):
    def fail(run, device):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(timing, "measure", fail)
    slot = meet()
    tk.freeze()
    assert (tk.report().frozen, place_of(slot)) == (True, 0)
    assert "no room" in tk.report().warnings[0]


def test_deterministic_mode_times_nothing():
    slot = meet()
    torch.use_deterministic_algorithms(True)
    try:
        tk.freeze()
    finally:
        torch.use_deterministic_algorithms(False)
    assert (tk.report().frozen, tk.report().tunings, place_of(slot)) == (True, 0, 0)


def test_a_plugin_that_swapped_nothing_warns():
    tk.enable(exclude="*")
    torch.nn.RMSNorm(8)(torch.ones(8))
    tk.freeze()
    assert "no layer that it swaps has run" in tk.report().warnings[0]


def test_settings_stay_across_disable_until_they_are_named_again():
    def state():
        return next(each["state"] for each in tk.report().patches if each["name"] == "triton.autotune")

    tk.enable(exclude="triton.*")
    tk.disable()
    tk.enable()
    assert state() == "skipped"
    tk.disable()
    tk.enable(exclude=())
    assert state() == "applied"


def test_dynamos_recompiles_count_from_the_freeze_on():
    @torch.compile(backend="eager", dynamic=False)
    def double(x):
        return 2 * x

    tk.enable()
    double(torch.ones(2)), double(torch.ones(3))
    tk.freeze()
    for size in (2, 3, 4, 5):
        double(torch.ones(size))
    [row] = tk.report().recompiles
    assert (row["argument"], row["count"]) == ("tensor 'x' size mismatch at index 0", 2)
    assert row["kernel"].startswith("torch.compile of test_freeze.") and row["kernel"].endswith(".double")


def test_the_report_is_written_at_the_freeze(tmp_path):
    tk.enable(report=tmp_path / "new")
    meet()
    tk.freeze()
    assert json.loads((tmp_path / "new" / "rank-0.json").read_text()) == tk.report().to_dict()
