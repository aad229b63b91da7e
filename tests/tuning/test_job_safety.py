"""A job that runs without the plugin runs with it: across forks, new groups, short timeouts and signals."""

import multiprocessing
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import triton

import tuned_kernels as tk
from freezing_ranks import meet, outcome, start
from processes import free_port, run_python, run_ranks
from tuned_kernels.runtime import triton_internals
from tuned_kernels.tuning import search

ON_CPU = """
import os, sys, torch, tuned_kernels as tk
{before}
tk.enable(table="none")
torch.nn.RMSNorm(8)(torch.ones(2, 8))
tk.freeze()
report = tk.report()
print(report.backend, report.fallbacks[0]["reason"], "torch._dynamo" in sys.modules, sep=", ", flush=True)
{after}
"""
HAS_GPU = torch.cuda.is_available()


def test_work_on_the_cpu_asks_nothing_of_cudas_driver_and_does_not_import_dynamo():
    before = "torch.cuda.is_available = torch._C._cuda_getDeviceCount = lambda: sys.exit('the driver was started')"
    done = run_python(ON_CPU.format(before=before, after=""), TRITON_INTERPRET=None)
    assert done.stdout == ("cuda, the tensors are on cpu" if HAS_GPU else "torch, there is no GPU") + ", False\n"


@pytest.mark.gpu
def test_a_child_that_is_forked_after_work_on_the_cpu_can_use_cuda():
    after = """
if os.fork() == 0:
    torch.nn.RMSNorm(8, device="cuda")(torch.ones(2, 8, device="cuda")).cpu()
    print(tk.report().calls["rms_norm"]["triton"], flush=True)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python(ON_CPU.format(before="", after=after)).stdout == "cuda, the tensors are on cpu, False\n1\n"


@pytest.mark.gpu
def test_a_gpu_that_is_hidden_is_reported_as_none():
    done = run_python(ON_CPU.format(before="", after=""), CUDA_VISIBLE_DEVICES="")
    assert done.stdout.startswith("torch, there is no GPU")


def make_groups_in_turn(rank, join, folder):
    start(lambda: None, favourite=1)
    port, places = int(os.environ["MASTER_PORT"]), []
    methods = [f"tcp://127.0.0.1:{port}", f"file://{folder}/store", f"file://{folder}/last"]
    for turn, method in enumerate(methods):
        dist.init_process_group("gloo", init_method=method, rank=rank, world_size=2, timeout=timedelta(seconds=60))
        meet(32 * (turn + 1))
        tk.freeze()
        places.append(outcome()["places"])
        dist.barrier()
        dist.destroy_process_group()
        if (turn, rank) == (0, 0):
            with socket.socket() as probe:
                assert probe.connect_ex(("127.0.0.1", port)), "the old store still listens"
    deadline = time.monotonic() + 20  # the last rank to let go removes the file
    while list(folder.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return places, [each.name for each in folder.iterdir()], tk.report().warnings


def test_a_destroyed_groups_port_and_file_are_let_go_and_the_next_group_freezes(tmp_path):
    (folder := tmp_path / "stores").mkdir()
    assert run_ranks(make_groups_in_turn, 2, folder) == [([[1], [1, 1], [1, 1, 1]], [], [])] * 2


def skip_an_update(rank, join, short):
    start(join, favourite=1, warmup_steps=2)
    meet()
    dist.barrier()
    pair = dist.new_group([1, 2], timeout=timedelta(seconds=8 if short == "from the start" else 90))
    if short == "later" and rank:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=8), pair)  # as Megatron does after its first step
    for step in range(3):
        dist.all_reduce(torch.ones(1))
        if (rank, step) != (2, 0):
            tk.step()
        if rank:
            dist.all_reduce(torch.ones(1), group=pair)
    return outcome()


@pytest.mark.integration
@pytest.mark.parametrize("short", ["from the start", "later"])
def test_a_rank_that_skips_an_update_does_not_time_out_in_a_group_that_rank_0_is_not_in(short):
    reports = run_ranks(skip_an_update, 3, short, timeout_s=60)
    assert [report["frozen_at_step"] for report in reports] == [2] * 3
    assert len({report["table_digest"] for report in reports}) == 1


class Stepping(torch.utils.data.Dataset):
    """As a data set that fits a small model to each sample."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        for _ in range(5):
            tk.step()
        tk.freeze()
        return tk.report().frozen


def step_in_children(rank, join):
    start(join, favourite=1, sync_timeout_s=20)
    meet()
    fork = multiprocessing.get_context("fork")
    (in_worker,) = torch.utils.data.DataLoader(Stepping(), None, num_workers=1, multiprocessing_context=fork)
    child = fork.Process(target=lambda: os._exit(Stepping()[0]))
    child.start(), child.join()
    dist.barrier()
    tk.freeze()
    return outcome() | {"children froze": (in_worker, bool(child.exitcode))}


def test_a_ranks_forked_children_take_no_part_in_its_freeze():
    for report in run_ranks(step_in_children, 2, on_cpu=True):
        assert (report["children froze"], report["places"], report["warnings"]) == ((False, False), [1], [])


SIGNALLED = """
import json, os, signal, sys, threading, time
import torch.distributed as dist
import tuned_kernels as tk
from freezing_ranks import meet, start

rank, handler = int(os.environ["RANK"]), sys.argv[1]
def handle(*_):
    print("handled", flush=True)
    if handler == "exits":
        sys.exit(7)
    if handler == "raises":
        raise RuntimeError("preempted")
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, handle)
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
import torch.testing._internal.distributed.fake_pg  # so that the other rank need not exist
start(lambda: dist.init_process_group("fake", store=store, rank=rank, world_size=2), 1, sync_timeout_s=9e3, strict=True)
meet()
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT if handler == "Ctrl-C" else signal.SIGTERM)).start()
try:
    tk.freeze()
finally:
    time.sleep(0.2)
    print([each.name for each in threading.enumerate() if "store" in each.name], flush=True)
    print(signal.getsignal(signal.SIGTERM) is handle, tk.report().frozen)
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("rank", "handler", "status"),
    [(0, "Ctrl-C", -signal.SIGINT), (1, "exits", 7), (0, "raises", 1), (0, "flags", 0), (1, "flags", 0)],
)
def test_a_signal_ends_the_wait_for_a_rank_that_never_comes_and_its_status_stands(rank, handler, status):
    store = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    done = run_python(
        SIGNALLED, handler, status=status, cwd=Path(__file__).parents[1], RANK=rank, MASTER_PORT=store.port
    )
    assert done.stdout.splitlines() == ["handled", "[]", "True True"][handler == "Ctrl-C" :]
    assert ("a signal cut the freeze short" in done.stderr) == (handler == "flags")


def signal_rank_0_while_it_tunes(rank, join, handler):
    def handle(*_):
        if handler == "raises":
            raise RuntimeError("preempted")

    start(join, favourite=1, sync_timeout_s=9e3)
    signal.signal(signal.SIGTERM, handle)
    meet(), meet(32)
    tune = search.tune
    search.tune = lambda *job: (signal.raise_signal(signal.SIGTERM), tune(*job))[1]
    try:
        raised = tk.freeze()
    except RuntimeError as error:
        raised = str(error)
    dist.barrier()
    return outcome() | {"raised": raised}


@pytest.mark.parametrize(("handler", "places", "raised"), [("flags", [1, 0], None), ("raises", [0, 0], "preempted")])
def test_a_signal_ends_the_tuning_and_the_ranks_still_agree(handler, places, raised):
    first, second = run_ranks(signal_rank_0_while_it_tunes, 2, handler)
    assert (first["raised"], first["places"], second["places"]) == (raised, places, places)


def test_a_freeze_may_run_outside_the_main_thread(few_candidates):
    meet()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(tk.freeze).result()
    assert (tk.report().tunings, tk.report().warnings) == (1, [])


@pytest.mark.parametrize("version", ["3.6.0", "3.7.0"])
def test_the_direct_launch_suits_the_installed_launcher_whatever_triton_calls_itself(version, monkeypatch):
    from triton.backends.nvidia.driver import CudaLauncher

    is_thin, calls = triton.__version__.startswith("3.6."), []
    monkeypatch.setattr(triton, "__version__", version)
    launcher = object.__new__(CudaLauncher)  # its constructor needs a GPU
    vars(launcher).update(
        {f"{kind}_scratch_{fact}": 0 for kind in ("global", "profile") for fact in ("size", "align")},
        launch=lambda *arguments: calls.append(arguments),
        launch_cooperative_grid=False,
        launch_pdl=True,
    )
    compiled = SimpleNamespace(run=launcher, function="function", packed_metadata="metadata")
    run, fixed = triton_internals.direct_launch(compiled)
    if is_thin:
        run(4, 1, 1, "stream", *fixed, "x")
        launcher(4, 1, 1, "stream", "function", "metadata", None, None, None, "x")
        assert (run, calls[0]) == (launcher.launch, calls[1])
    else:
        assert (run, fixed) == (launcher, ("function", "metadata", None, None, None))


def test_a_handler_in_c_that_is_chained_over_pythons_outlasts_the_freeze():
    source = """
        import faulthandler, signal, tuned_kernels as tk
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        faulthandler.register(signal.SIGUSR1, chain=True)
        tk.freeze()
        signal.raise_signal(signal.SIGUSR1)
    """
    done = run_python(source)
    assert (done.stdout, "most recent call first" in done.stderr) == ("handled\n", True)
