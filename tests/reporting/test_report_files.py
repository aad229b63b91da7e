"""The ranks' files: what they say of their origin, that they stay current, and that runs can share a folder."""

import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
import triton

import tuned_kernels as tk
from helpers import DEVICE, ON_GPU
from processes import KILLED, run_python, run_ranks
from tuned_kernels.cli import main
from tuned_kernels.reporting import folder as folders
from tuned_kernels.session import reports, writer

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "reports"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "reports"


def files(folder):
    return {str(path.relative_to(folder)): json.loads(path.read_text()) for path in sorted(folder.rglob("rank-*.json"))}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def normalize(times=1, device=DEVICE):
    for _ in range(times):
        torch.nn.RMSNorm(8, device=device)(torch.ones(2, 8, device=device))


def job(folder, steps):
    tk.enable(report=folder, warmup_steps=100)
    normalize()
    for _ in range(steps):
        tk.step()
    tk.disable()


def command(folder, capsys):
    capsys.readouterr()
    try:
        main(["report", str(folder)])
    except SystemExit as ended:
        return ended.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


def test_a_report_has_its_time_versions_device_and_settings(folder, capsys):
    began = datetime.now(UTC).replace(microsecond=0)
    job(folder, steps=1)
    (report,) = files(folder).values()
    started, updated = (datetime.fromisoformat(report[name]) for name in ("started_at", "updated_at"))
    assert began <= started <= updated <= datetime.now(UTC)
    versions = {"torch": torch.__version__, "triton": triton.__version__, "tuned-kernels": tk.__version__}
    assert versions.items() <= report["versions"].items()
    assert report["device"] == (torch.cuda.get_device_name() if ON_GPU else "interpreter")
    assert (report["settings"]["warmup_steps"], report["process"]["pid"]) == (100, os.getpid())
    status, output = command(folder, capsys)
    assert status == 0
    assert all(each in output for each in (report["run"], report["updated_at"], torch.__version__, "warmup_steps 100"))


def test_the_command_shows_calls_and_fallbacks(folder, capsys):
    tk.enable(report=folder)
    normalize(2)
    torch.nn.RMSNorm(8, device=DEVICE).double()(torch.ones(2, 8, device=DEVICE).double())
    tk.disable()
    lines = [" ".join(line.split()) for line in command(folder, capsys)[1].splitlines()]
    assert {"0 rms_norm 2 1", "0 rms_norm float64 has no kernel 1"} <= set(lines)


def test_a_later_job_takes_the_place_and_the_earlier_files_are_kept(folder, capsys):
    shutil.copytree(RELEASED, folder)
    job(folder, steps=1)
    first = files(folder)["rank-0.json"]["run"]
    job(folder, steps=2)
    assert {name: each["steps"] for name, each in files(folder).items()} == {
        "rank-0.json": 2,
        f"run-{first}/rank-0.json": 1,
        **{f"run-unnamed/{name}": each["steps"] for name, each in files(RELEASED).items()},
    }
    status, output = command(folder, capsys)
    assert (status, "earlier run, not judged" in output, f"run-{first}" in output) == (0, True, True)
    assert command(folder / "run-unnamed", capsys)[0] == 0


def test_files_of_two_runs_do_not_pass_as_one(folder, capsys):
    job(folder, steps=1)
    report = files(folder)["rank-0.json"] | {"world_size": 2}
    for rank, run in enumerate(("first", "second")):
        (folder / f"rank-{rank}.json").write_text(json.dumps(report | {"rank": rank, "run": run}))
    status, output = command(folder, capsys)
    assert (status, "2 different runs" in output, output.count("FAILED: there is no file of rank")) == (1, True, 2)


def test_a_process_that_another_host_has_displaced_goes_on_in_its_own_folder(folder):
    tk.enable(report=folder, warmup_steps=1)
    tk.step()
    ours = files(folder)["rank-0.json"]
    theirs = ours | {"run": "theirs", "process": ours["process"] | {"host": "elsewhere"}}
    (folder / "rank-0.json").write_text(json.dumps(theirs))
    tk.step()
    tk.disable()
    assert {name: each["steps"] for name, each in files(folder).items()} == {
        "rank-0.json": 1,
        f"run-{ours['run']}/rank-0.json": 2,
    }


def test_a_file_system_that_hangs_holds_up_no_step_and_the_freeze_only_briefly(folder, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    write = folders.write_atomically
    monkeypatch.setattr(folders, "write_atomically", lambda *given: (entered.set(), released.wait(60), write(*given)))
    monkeypatch.setattr(writer, "_LEAST_PAUSE_S", 0.01)
    monkeypatch.setattr(reports, "_PATIENCE_S", 0.01)
    tk.enable(report=folder, tune_budget_s=0)
    normalize()
    assert entered.wait(60)
    for _ in range(5):
        tk.step()
    assert (folder.exists(), "it has not answered" in tk.report().warnings[-1]) == (False, True)
    released.set()
    wait_for(lambda: files(folder).get("rank-0.json", {}).get("steps") == 5)


def test_a_folder_that_cannot_be_written_warns_once_and_raises_only_under_strict(folder):
    tk.enable(report=folder)
    folder.write_text("")
    tk.freeze(), tk.freeze()
    assert sum("the report cannot be written" in each for each in tk.report().warnings) == 1
    tk.enable(strict=True)
    with pytest.raises(RuntimeError, match="the report cannot be written"):
        tk.freeze()


def killed_rank(rank, join, folder, steps, calls):
    """It is killed once both groups' files are current, as Ray kills an actor."""
    join()
    tk.enable(report=folder, table="none", tune_budget_s=0)
    normalize(device="cpu")
    for _ in range(steps):
        tk.step()
    normalize(calls - 1, device="cpu")
    wait_for(lambda: sorted(each["calls"]["rms_norm"]["triton"] for each in files(folder).values()) == [2, 2, 3, 3])
    torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.integration
def test_a_training_group_and_a_forward_only_one_share_a_folder_and_are_current_when_killed(folder, capsys):
    with ThreadPoolExecutor() as pool:
        groups = [pool.submit(run_ranks, killed_rank, 2, folder, *each, on_cpu=True) for each in ((5, 2), (0, 3))]
    assert [each.result() for each in groups] == [[KILLED] * 2] * 2
    found = files(folder)
    (other,) = {each["run"] for each in found.values()} - {found["rank-0.json"]["run"]}
    assert {name: (each["steps"], each["frozen"]) for name, each in found.items()} == {
        **{f"rank-{rank}.json": (5, True) for rank in range(2)},
        **{f"run-{other}/rank-{rank}.json": (0, False) for rank in range(2)},
    }
    status, output = command(folder, capsys)
    assert (status, "2 different runs" in output, "The ranks agree" in output) == (0, True, True)


def test_a_rank_that_ends_before_the_freeze_with_nothing_swapped_says_so_on_standard_error():
    source = """
        import logging, sys, torch
        logging.basicConfig(stream=sys.stdout)
        torch.optim.SGD(torch.nn.Linear(2, 2).parameters()).step()
    """
    done = run_python(source, TUNED_KERNELS=1, RANK=1, WORLD_SIZE=2)
    assert (done.stdout, done.stderr.count("no layer that it swaps has run in rank 1")) == ("", 1)
