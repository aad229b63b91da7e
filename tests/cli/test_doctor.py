import re

import pytest

from helpers import ON_GPU
from processes import run
from tuned_kernels.cli import main, patch_survey
from tuned_kernels.ops.norms.launch import NormForward
from tuned_kernels.tuning import families


def rows(output):
    return dict(re.split(r"  +", line, maxsplit=1) for line in output.splitlines() if line)


def test_doctor_checks_each_kernel_and_says_which_patches_would_apply():
    lines = rows(run("tuned-kernels", "doctor", TUNED_KERNELS_EXCLUDE="*.layer_norm").stdout)
    examples = [name for family in families.registered() for tunable in family.tunables for name in tunable.examples]
    assert [lines[name] for name in examples] == ["right"] * len(examples)
    assert list(lines.values()).count("right") == len(examples) >= 21
    assert lines["launch"] == ("direct" if ON_GPU else "interpreted")
    assert (
        lines["triton.autotune"] == lines["megatron.norm"] == lines["transformers.llama.LlamaRMSNorm"] == "would apply"
    )
    assert lines["torch.layer_norm"] == "would not apply: matched by the setting exclude"
    assert lines["mindspeed"] == "is not installed"


def test_doctor_fails_on_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(NormForward, "run", lambda self, x, *rest: (x, None, None))
    monkeypatch.setattr(patch_survey, "outlooks", list)  # its imports would stay in this process
    with pytest.raises(SystemExit) as ended:
        main(["doctor"])
    lines = rows(capsys.readouterr().out)
    assert (ended.value.code, lines["RMSNorm forward"], lines["RMSNorm backward"]) == (1, "WRONG", "right")
