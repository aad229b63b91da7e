"""Which of a job's child processes get the plugin."""

import pytest

from processes import run

pytestmark = pytest.mark.integration

CHILD = """
import os, sys

def state(_=None):
    import torch

    if "tuned_kernels.session" not in sys.modules:
        return "off"
    torch.nn.LayerNorm(8)(torch.ones(2, 8))
    return sys.modules["tuned_kernels.state"].current().settings.warmup_steps

def variables_of_ours():
    return [name for name in os.environ if name.startswith("_TUNED_KERNELS")]

def has_torch():
    return "torch" in sys.modules

if __name__ == "__main__":
    print(state())
"""
PARENT = """
import child, multiprocessing, os, subprocess, sys

def in_subprocess(**variables):
    subprocess.run([sys.executable, "child.py"], env=os.environ | variables, check=True)

def spawned():
    return multiprocessing.get_context("spawn").Pool(1)

if __name__ == "__main__":
    import torch, tuned_kernels
"""


def lines_of(folder, body, *arguments):
    (folder / "child.py").write_text(CHILD)
    (folder / "parent.py").write_text(PARENT + body)
    return run("python", "-u", "parent.py", *arguments, cwd=folder).stdout.split()


def test_a_data_loaders_worker_and_a_plain_subprocess_stay_off_and_write_no_report(tmp_path):
    body = """
    tuned_kernels.enable(report="reports")
    print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=child.state, multiprocessing_context="spawn"))
    in_subprocess()
    """
    assert (lines_of(tmp_path, body), (tmp_path / "reports").exists()) == (["off", "off"], False)


def test_a_subprocess_with_a_rank_is_on_and_so_is_a_spawned_one_once_it_imports_torch(tmp_path):
    body = """
    tuned_kernels.enable(warmup_steps=7)
    in_subprocess(RANK="0")
    in_subprocess(RANK="0", TUNED_KERNELS="0")
    with spawned() as pool:
        print(pool.apply(child.has_torch), pool.apply(child.state), pool.apply(child.variables_of_ours))
    """
    assert lines_of(tmp_path, body) == ["7", "off", "False", "7", "[]"]


def test_disable_takes_back_the_flag_that_a_spawned_worker_finds_on_its_command_line(tmp_path):
    body = """
    print(tuned_kernels.report().enabled)
    tuned_kernels.disable()
    with spawned() as pool:
        print(pool.apply(child.state))
    """
    assert lines_of(tmp_path, body, "--use-tuned-kernels") == ["True", "off"]
