"""Which candidates a tuning drops, and what becomes of a key that has none left."""

import math
import random
import time
from unittest import mock

import numpy as np
import pytest
import torch

import tuned_kernels as tk
from helpers import DEVICE, randn, rig_timings
from tuned_kernels.ops.embeddings.keys import EmbeddingKey
from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormForwardKey
from tuned_kernels.runtime import device as devices
from tuned_kernels.tuning import families, search, table

pytestmark = pytest.mark.usefixtures("few_candidates")

NORM = Norm("rms", 64, "float32", "float32", "float32")
FORWARD = NormForwardKey(NORM)
BACKWARD = NormBackwardKey(NORM, weight_grad=True, bias_grad=False)
EMBEDDING = EmbeddingKey(64, "int64", "float32", "float32", table_vector=4, accumulate=False)


def fails_to_compile(launcher):
    raise RuntimeError("ptxas failed")


def runs_out_of_memory(launcher):
    def run(*arguments):
        raise torch.OutOfMemoryError("no room")

    launcher.run = run


def gives_a_wrong_result(launcher):
    right = launcher.run

    def run(*arguments):
        results = right(*arguments)
        (results[0] if isinstance(results, tuple) else results)[-1, -1] = math.nan
        return results

    launcher.run = run


def spoil(monkeypatch, faults):
    """Give candidate number n of each key the fault `faults[n]`, if it has one."""
    make = families.make_launcher

    def make_launcher(key, config, device):
        launcher = make(key, config, device)
        if fault := faults.get(families.candidates(key, device).index(config)):
            fault(launcher)
        return launcher

    monkeypatch.setattr(families, "make_launcher", make_launcher)


def winner(key):
    device = devices.current()
    return families.candidates(key, device).index(search.tune(key, device, time.monotonic() + 3600))


def norm_calls():
    tk.ops.rms_norm(randn(3, 64, grad=False), randn(64, grad=False))
    return tk.report().calls["rms_norm"]


@pytest.mark.parametrize("key", [FORWARD, BACKWARD, EMBEDDING], ids=["forward", "backward", "embedding"])
@pytest.mark.parametrize("fault", [None, fails_to_compile, runs_out_of_memory, gives_a_wrong_result])
def test_a_faulty_default_gives_way_though_it_looks_the_fastest(key, fault, monkeypatch):
    rig_timings(0, monkeypatch.setattr)
    spoil(monkeypatch, {0: fault})
    assert winner(key) == (1 if fault else 0)


def test_a_candidate_that_fits_the_check_and_not_the_timed_size_is_dropped(monkeypatch):
    def too_big(launcher):
        launcher.run = mock.Mock(wraps=launcher.run, side_effect=[mock.DEFAULT, torch.OutOfMemoryError("no room")])

    spoil(monkeypatch, {0: too_big})
    monkeypatch.setattr(search.timing, "measure", lambda run, device: run() or 1.0)
    assert winner(FORWARD) == 1


def test_a_key_whose_candidates_all_run_out_of_memory_keeps_its_default_on_triton(monkeypatch, tmp_path):
    tk.enable(table=tmp_path / "table.json")
    norm_calls()
    defaults = tk.report().configs
    with monkeypatch.context() as scarce:
        spoil(scarce, dict.fromkeys(range(3), runs_out_of_memory))
        tk.freeze()
    assert norm_calls() == {"triton": 2, "torch": 0}
    (warning,) = tk.report().warnings
    assert "1 of 1 keys keep their defaults: OutOfMemoryError" in warning
    assert (tk.report().configs, table.read(tmp_path / "table.json", devices.current()).configs) == (defaults, {})


@pytest.mark.parametrize("others", [gives_a_wrong_result, fails_to_compile, runs_out_of_memory])
def test_a_wrong_default_never_stays_so_a_key_with_no_other_candidate_goes_to_pytorch(others, monkeypatch):
    norm_calls()
    spoil(monkeypatch, {0: gives_a_wrong_result, 1: others, 2: others})
    tk.freeze()
    assert norm_calls() == {"triton": 1, "torch": 1}
    (warning,) = tk.report().warnings
    assert "no config works" in warning


def test_a_freeze_with_faulty_candidates_changes_no_bit_of_a_training_run(monkeypatch):
    def train(freezes):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        layers = torch.nn.Embedding(9, 64), torch.nn.Dropout(), torch.nn.LayerNorm(64)
        model = torch.nn.Sequential(*layers).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(2):
            loss = model(torch.randint(9, (5,), device=DEVICE)).exp().sum()
            if freezes and step == 1:  # with a graph alive and the last step's gradients in place
                with monkeypatch.context() as faulty:
                    spoil(faulty, {1: gives_a_wrong_result, 2: runs_out_of_memory})
                    tk.freeze()
            loss.backward()
            optimizer.step()
        tensors = [tensor.tolist() for each in model.parameters() for tensor in (each, each.grad)]
        return tensors, random.random(), np.random.random(), torch.rand(1, device=DEVICE).item(), torch.rand(1).item()

    tk.enable(warmup_steps=99)
    assert train(freezes=False) == train(freezes=True)
    assert (tk.report().tunings, tk.report().warnings) == (3, [])
