"""Triton comes with torch, so a job may find none, or an old one."""

import tomllib
from pathlib import Path

import pytest

from processes import run_python

NO_TRITON = "import sys; sys.modules['triton'] = None\n"
OLD_TRITON = "import triton; triton.__version__ = '3.5.1+rocm'\n"
JOB = """
import argparse, pytest, torch, tuned_kernels as tk
tk.add_arguments(argparse.ArgumentParser()).parse_args(["--use-tuned-kernels"])
tk.register_patch("mine", "torch.nn.functional:gelu", lambda original: None)
tk.enable(warmup_steps=1)
layer = torch.nn.RMSNorm(8)
layer(torch.ones(2, 8)).sum().backward()
tk.step()
tk.freeze()
print(tk.report())
tk.disable()
assert not tk.report().enabled and not hasattr(type(layer).forward, "__wrapped__")
for name in ("ops", "nn"):
    with pytest.raises(ImportError, match="need Triton 3.6 or later"):
        getattr(tk, name)
with pytest.raises(RuntimeError, match="need Triton 3.6 or later"):
    tk.enable(strict=True)
"""


@pytest.mark.parametrize(
    ("start", "cause"), [(NO_TRITON, "cannot be imported"), (OLD_TRITON, "3.5.1+rocm is too old")], ids=["none", "old"]
)
def test_a_job_runs_its_stock_code_with_one_message(start, cause):
    done = run_python(start + JOB, TUNED_KERNELS=1)
    (message,) = done.stderr.splitlines()
    assert f"the job runs its stock code: Triton {cause}" in message
    assert cause in done.stdout


@pytest.mark.parametrize("command", ["doctor", "demo", "tune --width 8"])
def test_a_command_that_runs_kernels_says_what_is_missing(command):
    done = run_python(NO_TRITON + "from tuned_kernels.cli import main; main()", *command.split(), status=2)
    assert (done.stderr.count("\n"), "pip install triton" in done.stderr) == (1, True)


def test_installing_the_package_leaves_triton_to_torch():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    lists = {"required": project["dependencies"], **project["optional-dependencies"]}
    assert [name for name, packages in lists.items() if any("triton" in each for each in packages)] == ["triton"]
