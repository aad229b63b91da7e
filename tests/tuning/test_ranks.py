"""The freeze across real gloo ranks."""

import dataclasses
import os
import time
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import tuned_kernels as tk
from autotuned import Library
from freezing_ranks import meet, outcome, start
from helpers import DEVICE, randn, record_launches
from processes import free_port, run_ranks
from tuned_kernels.runtime import device as devices
from tuned_kernels.state import current
from tuned_kernels.tuning import families, search, table
from tuned_kernels.tuning.freeze import exchange, ranks


def train_with_own_opinions(rank, join):
    launches = record_launches()
    start(join, favourite=(1, 2, 0)[rank])
    model = torch.nn.Sequential(torch.nn.Embedding(9, 64), torch.nn.RMSNorm(64)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(5):
        launches.clear()
        y = model(torch.randint(9, (3 + 7 * step + rank,), device=DEVICE))
        (tk.ops.l2_norm(y[:, :32]) if rank == 2 or step == 4 else y).sum().backward()
        dist.all_reduce(model[1].weight.grad)
        optimizer.step()
    winners = [
        (slot.key, families.candidates(slot.key, slot.device)[1], slot.device)
        for slot in current().tuner.slots.values()
    ]
    assert set(launches) <= {variant for winner in winners for variant in families.variants(*winner)}
    return outcome() | {"launched": {repr((variant.spec, variant.warps)) for variant in launches}}


def test_every_rank_launches_rank_0s_configs_and_a_width_that_only_rank_2_met_is_tuned():
    reports = run_ranks(train_with_own_opinions, 3)
    assert [report["tunings"] for report in reports] == [5, 0, 0]
    for report in reports:
        assert report["places"] == [1] * 5
        assert (report["table_digest"], report["launched"]) == (reports[0]["table_digest"], reports[0]["launched"])
        assert (report["frozen_at_step"], report["misses"], report["compiles_after_freeze"], report["warnings"]) == (
            3,
            0,
            0,
            [],
        )


def freeze_with_a_late_rank(rank, join, late):
    start(join, favourite=1, sync_timeout_s=0.5, tune_budget_s=0.5 if late == 0 else 20)
    meet()
    dist.barrier()
    if rank == late:
        dist.barrier()  # which the other rank reaches only when its freeze is over
    tk.freeze()
    if rank != late:
        dist.barrier()
    dist.barrier()
    return outcome()


@pytest.mark.parametrize(
    ("late", "place", "warning"), [(1, 1, "no keys came from rank 1"), (0, 0, "no table from rank 0")]
)
def test_a_late_rank_holds_nobody_up_and_adopts_what_was_agreed(late, place, warning):
    first, second = run_ranks(freeze_with_a_late_rank, 2, late)
    assert first["table_digest"] == second["table_digest"]
    assert first["places"] == second["places"] == [place]
    assert warning in first["warnings"][0] == second["warnings"][0]


def freeze_with_a_slow_tuner(rank, join):
    start(join, favourite=1, sync_timeout_s=2, tune_budget_s=0.1)
    meet()
    dist.barrier()
    search.tune = lambda key, device, deadline: (dist.barrier(), families.candidates(key, device)[1])[1]
    tk.freeze()
    if rank == 1:
        dist.barrier()
    dist.barrier()
    return outcome()


def test_rank_0_drops_its_own_table_if_another_rank_has_given_up_on_it():
    assert [report["places"] for report in run_ranks(freeze_with_a_slow_tuner, 2)] == [[0], [0]]


def freeze_without_layers_on_rank_0(rank, join):
    start(join, favourite=1)
    if rank:
        meet()
    tk.freeze()
    return outcome()


def test_a_rank_0_that_holds_no_layer_tunes_for_the_others():
    first, second = run_ranks(freeze_without_layers_on_rank_0, 2)
    assert (first["tunings"], first["warnings"], second["places"]) == (1, [], [1])


def freeze_with_a_broken_compiler(rank, join):
    start(join, favourite=1)
    if rank == 1:
        families.make_launcher = lambda *job: 1 / 0
    meet()
    tk.freeze()
    meet()
    return outcome()


def test_a_kernel_that_one_rank_cannot_build_goes_to_pytorch_on_all():
    reports = run_ranks(freeze_with_a_broken_compiler, 2)
    assert [report["calls"]["rms_norm"] for report in reports] == [{"triton": 1, "torch": 1}, {"triton": 0, "torch": 2}]
    assert [len(report["warnings"]) for report in reports] == [1, 1]


def attempt(rank, join, favourite, slow, absent):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (gloo would trip over its own old addresses)

    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    start(
        lambda: dist.init_process_group("fake", store=store, rank=rank, world_size=2),
        favourite,
        sync_timeout_s=0.5 if absent else 60,
    )
    meet()
    if rank != absent:
        time.sleep(2 * (rank == slow))
        tk.freeze()
    return outcome()


def test_a_restart_on_the_same_store_reads_nothing_of_earlier_attempts():
    store = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    first = run_ranks(attempt, 2, 1, None, 1, port=store.port)
    second = run_ranks(attempt, 2, 2, 0, None, port=store.port)
    assert [report["places"] for report in first + second] == [[1], [0], [2], [2]]


def freeze_after_the_store_is_gone(rank, join):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=rank == 0, wait_for_workers=False)
    client = dist.TCPStore("127.0.0.1", store.port)
    start(
        lambda: dist.init_process_group("gloo", store=client, rank=rank, world_size=2),
        favourite=1,
        sync_timeout_s=1,
        tune_budget_s=1,
    )
    meet()
    dist.barrier()
    del store
    dist.barrier()
    tk.freeze()
    dist.barrier()
    return outcome()


@pytest.mark.integration
def test_a_lost_store_gives_a_warning_and_training_goes_on():
    for report in run_ranks(freeze_after_the_store_is_gone, 2):
        assert (report["frozen"], report["places"]) == (True, [0])
        assert "keeps its configs" in report["warnings"][0]


def freeze_twice_from_different_tables(rank, join, folder):
    start(lambda: None, favourite=1, table=folder / f"{rank}.json")
    if rank == 1:
        meet()
        (slot,) = current().tuner.slots.values()
        table.add(folder / "1.json", slot.device, {slot.key: families.candidates(slot.key, slot.device)[2]})
        tk.disable()
    start(join, favourite=1, table=folder / f"{rank}.json")
    meet()
    tk.freeze()
    meet(32)
    tk.freeze()
    return outcome()


def test_tables_that_differ_are_warned_of_and_a_second_freeze_tunes_the_new_keys(tmp_path):
    for report in run_ranks(freeze_twice_from_different_tables, 2, tmp_path):
        assert (report["places"], report["misses"]) == ([1, 1], 1)
        assert "rank 1 read another table" in report["warnings"][0]


def freeze_before_the_group_is_made(rank, join):
    start(lambda: None, favourite=1 + rank)
    meet()
    tk.freeze()
    return outcome()


def test_ranks_with_no_group_keep_their_defaults_rather_than_each_tune_its_own():
    for report in run_ranks(freeze_before_the_group_is_made, 2):
        assert (report["frozen"], report["places"]) == (True, [0])
        assert "no process group" in report["warnings"][0]


def freeze_with_a_fault(rank, join, fault):
    start(join, favourite=1, sync_timeout_s=10, tune_budget_s=10)
    meet()
    exchange._REQUEST_TIMEOUT_S = 0.2
    connect = ranks.Membership.next_freeze
    if (fault, rank) == ("slow store", 1):
        ranks.Membership.next_freeze = lambda self: (time.sleep(1), connect(self))[1]
    if (fault, rank) == ("rank 0 fails", 0):
        current().tuner.read_table = lambda path, device: 1 / 0
    if (fault, rank) == ("cannot build the winner", 1):
        families.make_launcher = lambda *job: 1 / 0
    tk.freeze()
    dist.barrier()
    return outcome()


@pytest.mark.parametrize(
    ("fault", "places", "warning"),
    [
        ("slow store", [1, 1], None),
        ("rank 0 fails", [0, 0], "rank 0 failed"),
        ("cannot build the winner", [None, None], "cannot be built"),
    ],
)
def test_after_a_fault_the_digests_are_equal_exactly_if_the_configs_are(fault, places, warning):
    first, second = run_ranks(freeze_with_a_fault, 2, fault)
    assert first["places"] + second["places"] == places
    assert (first["table_digest"] == second["table_digest"]) == (places[0] == places[1])
    assert warning in second["warnings"][0] if warning else not second["warnings"]


def train_where_a_rank_cannot_build_the_winner(rank, join, unable):
    start(join, favourite=1)
    torch.manual_seed(0)
    x = randn(5, 64, grad=False)
    tk.ops.rms_norm(x)
    if rank == unable:
        tuned, make = [] if rank == 0 else [None], families.make_launcher
        tune = search.tune
        search.tune = lambda *job: (tuned.append(tune(*job)), tuned[0])[1]
        families.make_launcher = lambda *job: 1 / 0 if tuned else make(*job)
    tk.freeze()
    y = tk.ops.rms_norm(x).cpu()
    dist.all_gather(replicas := [torch.empty_like(y) for _ in range(3)], y)
    return outcome() | {"same": all(torch.equal(each, y) for each in replicas)}


@pytest.mark.parametrize("unable", [0, 2])
def test_a_chosen_config_that_one_rank_cannot_build_goes_to_pytorch_on_all(unable):
    reports = run_ranks(train_where_a_rank_cannot_build_the_winner, 3, unable)
    for report in reports:
        assert (report["calls"]["rms_norm"], report["same"]) == ({"triton": 1, "torch": 1}, True)
        assert report["table_digest"] == reports[0]["table_digest"]
        assert f"rank {unable} cannot build a chosen config" in report["warnings"][-1]


def freeze_another_librarys_kernel(rank, join, path):
    start(join, favourite=1, table=path)
    library = Library(lambda count: (16, 32, 64)[rank])
    for count in ([10], [10, 100], [1000, 100, 10])[rank]:
        library(count)
    tk.freeze()
    timed = len(library.timed)
    blocks = [library(count) for count in (10, 100, 1000, 20, 200, 2000)]
    return blocks, timed, len(library.timed), tk.report().table_digest, tk.report().warnings


def test_the_lowest_ranks_choice_for_a_foreign_key_is_every_ranks_also_in_the_next_run(tmp_path):
    first, second = (run_ranks(freeze_another_librarys_kernel, 3, tmp_path / "table.json") for _ in range(2))
    blocks, digest = [16, 32, 64] * 2, first[0][3]
    assert first == [(blocks, timed, timed, digest, []) for timed in (3, 6, 9)]
    assert second == [(blocks, 0, 0, digest, [])] * 3


def freeze_with_a_difference(rank, join, difference):
    start(join, favourite=1, **({"warmup_steps": 5} if (rank, difference) == (2, "setting warmup_steps") else {}))
    if (rank, difference) == (2, "device"):
        other = dataclasses.replace(devices.current(), name="another card")
        devices.describe = lambda place: other
    if (rank, difference) == (2, "kernel source"):
        families.source_hash = lambda key: "another release"
    if (rank, difference) == (2, "plugin version"):
        metadata.distributions = lambda name: [SimpleNamespace(version="9.9")]
    current().tuner.deterministic = (rank, difference) == (2, "deterministic")
    meet()
    tk.freeze()
    return outcome()


@pytest.mark.parametrize(
    ("difference", "places"),
    [
        ("setting warmup_steps", [1, 1, 1]),
        ("plugin version", [1, 1, 1]),
        ("device", [1, 1, 0]),
        ("kernel source", [1, 1, 0]),
        ("deterministic", [0, 0, 0]),
    ],
)
@pytest.mark.integration
def test_ranks_that_differ_hold_one_table_and_the_warning_names_them(difference, places):
    reports = run_ranks(freeze_with_a_difference, 3, difference)
    assert [place for report in reports for place in report["places"]] == places
    assert len({report["table_digest"] for report in reports}) == 1
    trait = "kernel source of the norms" if difference == "kernel source" else difference
    expected = [] if difference == "deterministic" else [f"the {trait} differs on rank 2"]
    assert all([each.partition(":")[0] for each in report["warnings"]] == expected for report in reports)


def gradients(rank, join, favourite, settings, deterministic):
    """Across the freeze, on a clock that favours other configs in each run."""
    start(join, favourite, **settings)
    torch.use_deterministic_algorithms(deterministic)
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 64), torch.nn.RMSNorm(64), torch.nn.LayerNorm(64)).to(DEVICE)
    bits = []
    for step in range(5):
        model(torch.randint(9, (70 + step,), device=DEVICE)).exp().sum().backward()
        bits += [each.grad.cpu().numpy().tobytes() for each in model.parameters()]
        tk.step()
    return bits, outcome()["places"], tk.report().calls["rms_norm"]["triton"]


@pytest.mark.integration
@pytest.mark.parametrize("mode", ["named table", "deterministic"])
def test_two_runs_give_the_same_bits(mode, tmp_path):
    settings = {"table": tmp_path / "table.json"} if mode == "named table" else {}
    if settings:
        run_ranks(gradients, 2, 1, settings, False)
    first, second = (run_ranks(gradients, 2, favourite, settings, not settings) for favourite in (0, 2))
    assert first == second
    assert first[0][1:] == ([1 if settings else 0] * 5, 5)
