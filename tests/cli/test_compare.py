"""`tuned-kernels compare` on real jobs."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from helpers import ON_GPU
from processes import PATH, free_port, run

COMPARE = [shutil.which("tuned-kernels", path=PATH), "compare"]
QUICK = ["--steps", "2", "--warmup-steps", "1", "--tune-budget-s", "0", "--json", "my figures.json"]
TRAINER = Path(__file__).parents[2] / "scripts/huggingface/with_trainer.py"
JOB = """
import atexit, json, os, signal, sys, torch
import torch.distributed as dist

def note(kind, value=None):
    with open("notes", "a") as file:
        file.write(json.dumps([kind, value]) + "\\n")

def train(seed=0, steps=3, workers=0):
    note("pid", os.getpid())
    atexit.register(note, "saved", "atexit")
    signal.signal(signal.SIGTERM, lambda *_: note("saved", "SIGTERM"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 1)).to(device)
    rank = dist.get_rank() if dist.is_initialized() else 0
    model = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batches = [torch.randint(9, (4 + rank,)) for _ in range(steps)]
    started = lambda _: note("pid", os.getpid())
    try:
        for ids in torch.utils.data.DataLoader(batches, None, num_workers=workers, worker_init_fn=started):
            loss = model(ids.to(device)).square().mean()
            note(f"loss {rank}", loss.item())
            loss.backward()
            optimizer.step()
    except BaseException:
        note("saved", "except")
        raise
    finally:
        note("saved", "finally")
"""


def compare(folder, main, *launcher, options=(), arguments=(), **more):
    (folder / "my job.py").write_text(JOB + main)
    return run(*COMPARE, *QUICK, *options, "--", *(launcher or ["python"]), "my job.py", *arguments, cwd=folder, **more)


def notes(folder, kind):
    return [value for each, value in map(json.loads, (folder / "notes").read_text().splitlines()) if each == kind]


def figures(folder):
    return json.loads((folder / "my figures.json").read_text())


def check_stopped(folder, processes):
    assert notes(folder, "saved") == []
    assert [psutil.pid_exists(pid) for pid in notes(folder, "pid")] == [False] * processes


def test_a_job_runs_off_and_then_on_with_the_same_input_and_is_stopped_before_it_saves(tmp_path):
    """It has no step to spare. Its flag, its `enable()` and its variable all ask for the plugin."""
    main = """
import tuned_kernels
os.environ["TUNED_KERNELS"] = "1"
tuned_kernels.enable()
note("on", tuned_kernels.report().enabled)
print("the job's own output")
train(seed=int(sys.stdin.read()), workers=1)
"""
    launcher = ("env", "TUNED_KERNELS=1", "python")
    done = compare(tmp_path, main, *launcher, arguments=["--use-tuned-kernels"], stdin="7", TUNED_KERNELS=0)
    found = figures(tmp_path)
    assert notes(tmp_path, "on") == [False, True]
    check_stopped(tmp_path, processes=4)
    assert found["stock"]["losses"] + found["tuned"]["losses"] == notes(tmp_path, "loss 0")
    assert (len(found["stock"]["losses"]), found["losses_agree"], found["precision"]) == (3, True, "float32")
    for each in (found["stock"], found["tuned"]):
        (rank,) = each["ranks"]
        assert each["step_ms"] == pytest.approx(sum(rank["step_ms"]) / 2) and f"{each['step_ms']:.1f} ms" in done.stdout
        assert each["peak_bytes"] > 0 and bool(rank["device"]) == ON_GPU
    assert re.search(r"layer_norm +3 +0\n +embedding +3 +0", done.stdout) and "The losses agree" in done.stdout
    assert (done.stderr.count("the job's own output"), done.stderr.count("run: stopped after step 3")) == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps 0 -- touch ran", "'0' is not a whole number from 1"),
        ("--steps 2.5 -- touch ran", "'2.5' is not a whole number from 1"),
        ("--timeout -1 -- touch ran", "'-1' is not a whole number from 1"),
        ("--step 5 -- touch ran", "flag --step is not an option; the nearest is --steps"),
        ("--sync-timeout 5 -- touch ran", "the nearest is --sync-timeout-s"),
        ("--route fast -- touch ran", "flag --route is 'fast'"),
        ("--json missing/out.json -- touch ran", "--json missing/out.json cannot be written: No such file"),
        ("--json . -- touch ran", "--json . cannot be written: Is a directory"),
        ("touch ran", "as in: tuned-kernels compare -- python train.py"),
        ("-- no-such-command", "cannot run 'no-such-command'"),
        ("--json out.json -- false", "the stock run failed with status 1: no step yet. The plugin was off."),
        ("-- true", "the stock run ended, and no step was seen. A step is"),
        ("--timeout 1 -- sleep 60", "the stock run has ended no step for 1 s"),
    ],
)
def test_a_mistake_or_a_job_that_does_not_train_gets_one_message_and_leaves_no_file(arguments, message, tmp_path):
    done = run(*COMPARE, *arguments.split(), cwd=tmp_path, status=2)
    assert message in done.stderr
    assert (done.stdout, "Traceback" in done.stderr, list(tmp_path.iterdir())) == ("", False, [])


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_to_compare_ends_even_the_jobs_daemons_and_runs_none_of_its_handlers(number, status, tmp_path):
    job = "trap 'touch saved' INT TERM HUP EXIT; daemon=$(setsid sleep 60 >&- & echo $!); echo $$ $daemon; sleep 60"
    with subprocess.Popen(
        [*COMPARE, "--", "sh", "-c", job],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,  # which stays open, and must not hold anything up
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    ) as process:
        pids = next(line for line in process.stderr if line[:1].isdigit()).split()
        os.killpg(process.pid, number)  # as a terminal does
        assert process.wait(30) == status
        if number == signal.SIGKILL:
            process.stderr.read()  # which the keeper holds open until it is done
        assert [psutil.pid_exists(int(pid)) for pid in pids] == [False, False]
    assert not (tmp_path / "saved").exists()


@pytest.mark.integration
def test_an_unseeded_job_that_ends_early_is_compared_on_the_steps_it_has_and_fails(tmp_path):
    done = compare(tmp_path, "train(seed=os.getpid(), steps=2)", status=1)
    assert "An unseeded job does so too" in done.stdout and "1 of 2 steps were timed" in done.stdout
    assert figures(tmp_path)["losses_agree"] is False


@pytest.mark.integration
def test_a_tuned_run_that_dies_behind_a_pipe_is_not_judged_on_the_steps_that_it_had(tmp_path):
    main = """
train(steps=2 if os.environ["TUNED_KERNELS"] == "1" else 3)
sys.exit(1)
"""
    done = compare(tmp_path, main, "sh", "-c", 'python "$0" | cat', status=2)
    assert "the tuned run ended after step 2, and the stock run went on to step 3" in done.stderr
    assert (done.stdout, (tmp_path / "my figures.json").exists()) == ("", False)


@pytest.mark.integration
def test_a_process_that_the_job_keeps_off_stays_off_in_the_tuned_run(tmp_path):
    done = compare(tmp_path, "train()", "env", "TUNED_KERNELS=0", "python", status=2)
    assert "the plugin was off at the end of the tuned run" in done.stderr


@pytest.mark.integration
def test_under_torchrun_each_rank_is_compared_and_the_second_run_gets_the_same_port(tmp_path):
    torchrun = ("torchrun", "--nproc-per-node", 2, "--master-port", free_port())
    compare(tmp_path, "dist.init_process_group('gloo'); train()", *torchrun)
    check_stopped(tmp_path, processes=4)
    stock, tuned = (figures(tmp_path)[name]["ranks"] for name in ("stock", "tuned"))
    for rank in (0, 1):
        assert stock[rank]["losses"] + tuned[rank]["losses"] == notes(tmp_path, f"loss {rank}")
        assert (stock[rank]["report"], tuned[rank]["report"]["calls"]["layer_norm"]["triton"]) == (None, 3)


@pytest.mark.integration
def test_spawned_ranks_meet_through_the_same_file_twice_and_their_parent_does_not_see_them_die(tmp_path):
    main = """
def rank(index):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=index, world_size=2)
    train()

if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)]).step()
    try:
        torch.multiprocessing.spawn(rank, nprocs=2)
    finally:
        note("saved", "parent")
"""
    assert "2 ranks" in compare(tmp_path, main).stdout
    check_stopped(tmp_path, processes=4)


@pytest.mark.integration
def test_accelerate_runs_the_trainer_stock_although_its_config_has_our_key(tmp_path):
    config = "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\nmixed_precision: bf16\n"
    (tmp_path / "accelerate.yaml").write_text(config + "tuned_kernels: {warmup_steps: 9}")
    script = [TRAINER, "--output_dir", "out", "--max_steps", 3, "--bf16", *["--use_cpu"] * (not ON_GPU)]
    script += ["--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 2]
    run(*COMPARE, *QUICK, "--", "accelerate", "launch", "--config_file", "accelerate.yaml", *script, cwd=tmp_path)
    found = figures(tmp_path)
    assert (found["precision"], found["stock"]["ranks"][0]["report"]) == ("bfloat16", None)
    assert found["stock"]["losses"][0] == pytest.approx(5.55, abs=0.2)  # of a guess among 256 bytes
    report = found["tuned"]["ranks"][0]["report"]
    assert (report["frozen_at_step"], report["calls"]["embedding"]["triton"]) == (1, 6)
    assert list((tmp_path / "out").iterdir()) == []
