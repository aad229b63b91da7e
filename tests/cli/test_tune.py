import pytest
import torch

import tuned_kernels as tk
from helpers import DEVICE, tiny_qwen3
from tuned_kernels.cli import main, rehearsal
from tuned_kernels.ops.adam.keys import AdamKey
from tuned_kernels.runtime import device
from tuned_kernels.state import current

pytestmark = pytest.mark.usefixtures("few_candidates")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")  # so that what the command sets is undone


def job(step):
    tk.enable(table="table.json")
    step()
    tk.freeze()
    report = tk.report()
    tk.disable()
    return report.tunings, len(report.configs), report.warnings


@pytest.mark.parametrize("training", ["bf16", "autocast", "frozen norms"])
@pytest.mark.integration
def test_a_job_tunes_nothing_after_its_config_was_tuned(training, capsys):
    model = tiny_qwen3().to(torch.float32 if training == "autocast" else torch.bfloat16)
    model.config.save_pretrained("model")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(training != "frozen norms" or "norm" not in name)
    main(["tune", "model/config.json", "--table", "table.json"])
    assert "100%" in capsys.readouterr().err

    def step():
        ids = torch.randint(50, (2, 7), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=training == "autocast"):
            loss = model(ids, labels=ids).loss
        loss.backward()

    assert job(step) == (0, 12, [])


def test_widths_are_tuned_once(capsys):
    for _ in range(2):
        main(["tune", "--width", "24", "--dtype", "float32", "--table", "table.json"])
    first, second = capsys.readouterr().out.splitlines()
    assert (" 0 already" in first, ": 0 tuned" in second) == (True, True)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 24), torch.nn.LayerNorm(24), torch.nn.RMSNorm(24)).to(DEVICE)
    assert job(lambda: model(torch.tensor([1, 2], device=DEVICE)).sum().backward()) == (0, 5, [])


def test_a_warm_up_of_one_step_sets_off_no_freeze_while_the_keys_are_met(monkeypatch):
    monkeypatch.setenv("TUNED_KERNELS_WARMUP_STEPS", "1")
    monkeypatch.setenv("TUNED_KERNELS_TUNE_BUDGET_S", "0")
    keys = rehearsal.keys_met(None, [8], ["float32"], device.current())
    assert AdamKey("float32") in keys and not current().tuner.frozen


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("", "", "give a model's config.json, or --width"),
        ("--width 0", "", "is not a whole number from 1"),
        ("--width 8 --table none", "", "the tunings would be lost"),
        ("--width 8 --table file.json", "{", "file.json cannot be used"),
        ("Qwen/Qwen3-0.6B", "", "nothing is downloaded"),
        ("file.json", "{", "cannot be read as a model's config"),
        ("file.json", "{}", "it has no model_type"),
        ("file.json", '{"model_type": "novel"}', "remote code is never run"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(arguments, content, message, tmp_path, capsys):
    (path := tmp_path / "file.json").write_text(content)
    with pytest.raises(SystemExit) as ended:
        main(["tune", *arguments.split()])
    assert (ended.value.code, list(tmp_path.iterdir()), path.read_text()) == (2, [path], content)
    assert message in capsys.readouterr().err
