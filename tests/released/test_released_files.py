"""What users stored with release 0.1.0 opens whole, and what it holds is used. write_files.py made the files."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch
import torch.nn.functional as F
import triton
from accelerate.commands.config import config_args
from other_library import run_double
from released_model import IDS, OFFSETS, build_model

import tuned_kernels as tk
from helpers import DEVICE, ON_GPU, assert_rounded, check_tables, exact_norm, randn
from tuned_kernels import settings
from tuned_kernels.cli import main
from tuned_kernels.reporting import report as reports
from tuned_kernels.runtime import device as devices
from tuned_kernels.tuning import families, table
from tuned_kernels_patches import arguments

FOLDER = Path(__file__).with_name("0.1.0")
ENTRIES = json.loads((FOLDER / "table.json").read_text())["entries"]
OWN = [entry for entry in ENTRIES if "platform" in entry]
SETTINGS = settings.Settings(
    warmup_steps=5,
    route="always",
    include=("torch.*", "triton.autotune"),
    exclude=("*.embedding", "*.embedding_bag"),
    table="none",
    tune_budget_s=2.5,
    sync_timeout_s=90,
    strict=True,
    report=os.path.expanduser("~/reports"),
)


def decoded(entry):
    assert tk.ops  # it registers the families
    return msgspec.convert(entry, families.typed(table.Entry))


def holds(whole, part):
    """Whether `whole` has all that `part` has. A later release may add fields."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    return whole == part


def test_every_key_and_config_decodes_and_keeps_its_fields():
    kinds = {"norm_forward", "norm_backward", "embedding_backward", "bag_forward", "bag_backward"}
    assert {entry["key"]["kernel"] for entry in OWN} == kinds
    for entry in OWN:
        assert holds(json.loads(msgspec.json.encode(decoded(entry))), entry)


@pytest.mark.parametrize(
    "entry",
    [entry for entry in OWN if entry["platform"]["device"] == ("H100" if ON_GPU else "interpreter")],
    ids=lambda entry: entry["key"]["kernel"],
)
def test_a_stored_config_builds_and_gives_the_references_result(entry, launches):
    entry, device = decoded(entry), devices.current()
    launcher = families.make_launcher(entry.key, entry.config, device)
    with torch.no_grad():
        assert families.make_trial(entry.key, device, 37)[1](launcher.run)
    assert launches and set(launches) <= set(families.variants(entry.key, entry.config, device))


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the entries hold a hash of Python 3.11's or 3.12's bytecode")
def test_another_librarys_stored_config_runs_without_a_timing(tmp_path):
    stored = json.loads((FOLDER / "table.json").read_text())
    for entry in stored["entries"]:
        if "kernel" in entry:  # as if it had been tuned here
            entry["kernel"]["platform"] |= {"device": devices.current_name(), "triton": triton.__version__}
    (tmp_path / "table.json").write_text(json.dumps(stored))
    tk.enable(table=tmp_path / "table.json", strict=True)
    x, timings = randn(100, grad=False), [2, 3, 1]
    out, block = run_double(x, timings)
    assert (block, timings, torch.equal(out, 2 * x)) == (32, [2, 3, 1], True)


def test_a_job_adds_to_the_table_keeps_every_entry_and_uses_none_of_another_platform(tmp_path, few_candidates):
    path = Path(shutil.copy(FOLDER / "table.json", tmp_path))
    tk.enable(table=path, strict=True)
    tk.ops.l2_norm(randn(3, 16, grad=False))
    tk.freeze()
    *kept, added = json.loads(path.read_text())["entries"]
    assert (tk.report().tunings, kept) == (1, ENTRIES)
    assert decoded(added).key in [decoded(entry).key for entry in OWN]


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_a_settings_file_gives_every_setting_and_chooses_the_patches(suffix):
    path = FOLDER / f"settings.{suffix}"
    assert settings.load({"config": path}, {}, {}) == SETTINGS
    tk.enable(path, report="none")
    states = {patch["name"]: patch["state"] for patch in tk.report().patches}
    assert (states["torch.rms_norm"], states["torch.embedding"]) == ("applied", "skipped")


def test_an_accelerate_config_hands_every_setting_to_its_workers():
    with mock.patch.dict(os.environ):
        config = arguments.accelerate_config(config_args.load_config_from_file)(str(FOLDER / "accelerate.yaml"))
        assert (config.num_processes, settings.switch(os.environ)) == (1, True)
        assert settings.load({}, {}, os.environ) == SETTINGS


def test_the_ranks_reports_decode_whole_and_the_command_judges_them(capsys):
    for path in (FOLDER / "reports").iterdir():
        stored = json.loads(path.read_text())
        assert holds(reports.read(path).to_dict(), stored)
    main(["report", str(FOLDER / "reports")])
    *_, row, _, verdict = capsys.readouterr().out.splitlines()
    assert row.split() == ["0,", "1", "2", "interpreter", "0", stored["table_digest"], "1-17", "0", "0", "0"]
    assert verdict == "The ranks agree, and nothing tuned after the freeze."


def check_stack(stack, formula):
    """Run a step of an embedding and two norms, and compare its output and its gradients with float64."""
    ids = torch.tensor(IDS, device=DEVICE)
    wide = [each.detach().double().requires_grad_() for each in stack.parameters()]
    output, exact = stack(ids), formula(ids, *wide)
    output.backward(upstream := torch.randn_like(output))
    exact.backward(upstream.double())
    assert_rounded(output.detach(), exact.detach())
    for parameter, twin in zip(stack.parameters(), wide, strict=True):
        assert_rounded(parameter.grad, twin.grad, slack=1e-4)
    assert [tk.report().calls[op] for op in ("rms_norm", "layer_norm")] == [{"triton": 1, "torch": 0}] * 2


@pytest.mark.parametrize("source", ["pickle", "state_dict"])
def test_a_stored_model_holds_its_weights_and_trains_a_step(source):
    stored = torch.load(FOLDER / "state_dict.pt")
    if source == "pickle":
        model = torch.load(FOLDER / "model.pt", weights_only=False)
    else:
        (model := build_model()).load_state_dict(stored)
    assert stored["adagrad.state.0"].any()
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in stored.items())
    assert (model["plain"].mode, model["sgd"].lr, model["adagrad"].lr, model["adagrad"].eps) == (
        "mean",
        0.125,
        0.25,
        1e-4,
    )

    def formula(ids, rows, weight, bias, last_weight):
        hidden = exact_norm("layer_norm", F.embedding(ids, rows, padding_idx=0), weight, bias)
        return exact_norm("rms_norm", hidden, last_weight, eps=1e-3)

    check_stack(model.to(DEVICE)["stack"], formula)
    assert tk.report().calls["embedding"] == {"triton": 1, "torch": 0}
    batch = (torch.tensor(IDS, device=DEVICE), torch.tensor(OFFSETS, device=DEVICE))
    for name, optimizer in (("plain", None), ("sgd", "sgd"), ("adagrad", "rowwise_adagrad")):
        assert model[name].optimizer == optimizer
        check_tables(model[name], [batch] * 2)


def test_megatrons_pickled_layers_keep_their_classes_and_their_zero_centred_weights():
    stack = torch.load(FOLDER / "megatron_layers.pt", weights_only=False).to(DEVICE)
    assert [f"{type(layer).__module__}.{type(layer).__name__}" for layer in stack] == [
        f"tuned_kernels_patches.megatron.{name}"
        for name in ("embeddings.Embedding", "norms.RMSNorm", "norms.LayerNorm")
    ]

    def formula(ids, rows, weight, last_weight, bias):
        hidden = exact_norm("rms_norm", rows[ids], weight, eps=1e-5, zero_centered=True)
        return exact_norm("layer_norm", hidden, last_weight, bias, zero_centered=True)

    check_stack(stack, formula)
