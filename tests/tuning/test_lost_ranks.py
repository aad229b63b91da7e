"""Ranks that never come, are killed, or are restarted; and very many ranks."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

import tuned_kernels as tk
from autotuned import Library
from freezing_ranks import meet, outcome, start
from processes import KILLED, free_port, run, run_ranks
from tuned_kernels.tuning import search


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze_without(rank, join, fault, store_outlives_rank_0):
    if store_outlives_rank_0:
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    start(join, favourite=1, sync_timeout_s=3, tune_budget_s=3 if fault == "rank 0 is killed" else 20)
    meet()
    library = Library(lambda count: (16, 32, 64)[rank])
    library(10)
    dist.barrier()
    if (fault, rank) == ("rank 2 never comes", 2):
        return None
    if (fault, rank) == ("rank 2 is killed", 2):
        die()
    if fault == "rank 0 is killed":
        search.tune = die
    tk.freeze()
    meet()
    return outcome() | {"block": library(20)}


@pytest.fixture
def agent_store():
    return dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)


@pytest.mark.parametrize(("fault", "last"), [("rank 2 never comes", None), ("rank 2 is killed", KILLED)])
@pytest.mark.integration
def test_the_others_agree_without_a_rank(fault, last, agent_store):
    first, second, third = run_ranks(freeze_without, 3, fault, True, port=agent_store.port)
    assert (first["table_digest"], third) == (second["table_digest"], last)
    for report in (first, second):
        assert (report["places"], report["block"]) == ([1], 16)
        assert "no keys came from rank 2" in report["warnings"][0]


@pytest.mark.integration
def test_the_others_agree_on_no_change_if_rank_0_is_killed_while_it_tunes(agent_store):
    first, second, third = run_ranks(freeze_without, 3, "rank 0 is killed", True, port=agent_store.port)
    assert (first, second["table_digest"], second["block"]) == (KILLED, third["table_digest"], third["block"])
    assert second["places"] == third["places"] == [0]
    assert "no table from rank 0" in second["warnings"][0]


def test_each_keeps_its_configs_if_the_store_dies_with_rank_0():
    first, second, third = run_ranks(freeze_without, 3, "rank 0 is killed", False)
    assert (first, second["block"], third["block"]) == (KILLED, 32, 64)
    assert "rank 1 keeps its configs" in second["warnings"][0]
    assert "rank 2 keeps its configs" in third["warnings"][0]


ELASTIC_JOB = """
import json, os, time
from pathlib import Path
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # gloo would trip over its own old addresses
import tuned_kernels as tk
from freezing_ranks import meet, outcome, start

rank, restarted = int(os.environ["RANK"]), Path("crashed").exists()
store = next(dist.rendezvous("env://"))[0]
start(lambda: dist.init_process_group("fake", store=store, rank=rank, world_size=2), favourite=1 + restarted)
meet()
tk.freeze()
Path(f"{restarted}-{rank}.json").write_text(json.dumps(outcome()))
while len(list(Path().glob(f"{restarted}-*.json"))) < 2:
    time.sleep(0.1)
if not restarted:
    time.sleep(200 * (rank == 0))
    Path("crashed").touch()
    os._exit(1)
"""


@pytest.mark.integration
def test_an_elastic_restart_under_two_agents_freezes_afresh(tmp_path):
    (tmp_path / "job.py").write_text(ELASTIC_JOB)
    command = f"""-m torch.distributed.run --nnodes 2 --max-restarts 2 --local-addr 127.0.0.1
        --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} job.py""".split()
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    with ThreadPoolExecutor(2) as agents:
        list(agents.map(lambda _: run(sys.executable, *command, cwd=tmp_path, PYTHONPATH=path), range(2)))
    reports = [json.loads(each.read_text()) for each in sorted(tmp_path.glob("*.json"))]
    assert [(each["places"], each["warnings"]) for each in reports] == [([1], [])] * 2 + [([2], [])] * 2


@pytest.mark.integration
def test_1024_ranks_on_one_store_agree_and_their_traffic_grows_no_faster_than_they_do():
    script = Path(__file__).parents[2] / "scripts" / "bench" / "many_ranks.py"
    few, many = map(json.loads, run(sys.executable, script, "--ranks", 128, 1024, "--repeats", 1).stdout.splitlines())
    assert (many["ranks"], many["outcomes"], many["warnings"]) == (1024, 1, [])
    for figure in ("bytes", "rank_0_bytes"):
        assert few[figure] < many[figure] < 1.05 * 8 * few[figure]
    assert many["rank_0_requests"] < 10
