import pytest

from helpers import ON_GPU
from tuned_kernels.cli import main
from tuned_kernels.launchers.norm import NormForward


def doctor(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["doctor"])
    return ended.value.code, {line[:20].strip(): line[20:] for line in capsys.readouterr().out.splitlines()}


def test_doctor_checks_the_kernels_and_names_the_launch(capsys):
    status, lines = doctor(capsys)
    assert (status, list(lines.values()).count("right")) == (0, 5)
    assert lines["launch"] == ("direct" if ON_GPU else "interpreted")


def test_doctor_fails_on_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(NormForward, "run", lambda self, x, *rest: (x, None, None))
    status, lines = doctor(capsys)
    assert (status, lines["RMSNorm forward"], lines["RMSNorm backward"]) == (1, "WRONG", "right")
