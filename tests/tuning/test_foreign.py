"""Other libraries' autotuned kernels, in one process."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

import tuned_kernels as tk
from autotuned import Library
from helpers import DEVICE
from processes import run_python, run_ranks
from tuned_kernels.state import current
from tuned_kernels.tuning import foreign_choices
from tuned_kernels.tuning.families import Platform
from tuned_kernels.tuning.freeze import decision, exchange


def by_size(count):
    return 32 if count < 50 else 64


def warmed_up(*counts, favourite=by_size, **options):
    tk.enable()
    library = Library(favourite, **options)
    for count in counts:
        library(count)
    tk.freeze()
    library.timed.clear()
    return library


@pytest.mark.parametrize("order", ["made first", "tuned first", "enabled first"])
def test_it_tunes_in_the_warm_up_and_then_borrows_from_the_nearest_key(order):
    if order == "enabled first":
        tk.enable()
    library = Library(by_size)
    if order == "tuned first":
        library(10)
    tk.enable()
    assert [library(10), library(100)] == [32, 64]
    tk.freeze()
    assert [library(count) for count in (1, 10, 30, 35, 35, 300)] == [32, 32, 32, 64, 64, 64]
    report = tk.report()
    assert library.timed == [10] * 3 + [100] * 3
    assert (report.tunings, report.tunings_after_freeze) == (1 if order == "tuned first" else 2, 0)
    assert (report.misses, report.warnings) == (4, [])


def test_a_key_of_the_same_dtypes_is_nearer_than_one_of_the_same_size():
    tk.enable()
    library = Library(by_size)
    library(10), library(100, torch.int32)
    tk.freeze()
    assert [library(100), library(10, torch.int32)] == [32, 64]


def test_the_kernels_own_pruning_is_obeyed_also_where_it_makes_new_configs():
    def prune(configs, arguments, **_):
        blocks = [each.kwargs["block"] for each in configs]
        return [triton.Config({"block": block}) for block in blocks if block <= arguments["count"]]

    library = warmed_up(40, 64, prune_configs_by={"early_config_prune": prune})
    assert [library(count) for count in (70, 63, 20)] == [64, 32, 16]
    assert (library.timed, tk.report().tunings_after_freeze) == ([], 0)


def test_a_config_that_cannot_be_loaded_gives_way_and_the_last_error_is_the_callers():
    library = warmed_up(10, 100, unfit=lambda count, block: count > 100 and block * count > 7000)
    assert [library(count) for count in (105, 200, 300, 200)] == [64, 32, 16, 32]
    with pytest.raises(OutOfResources):
        library(500)
    assert (library(300), library.timed) == (16, [])


def test_a_borrowed_config_gives_way_to_an_argument_that_is_not_in_the_key():
    too_large = set()
    library = warmed_up(100, unfit=lambda count, block: block in too_large)
    assert library(90) == 64
    too_large.add(64)
    assert (library(90), library.timed) == (16, [])


def test_hooks_run_as_they_do_without_the_plugin():
    hooked = []
    configs = [
        triton.Config({"block": each}, pre_hook=lambda named: hooked.append(named["count"])) for each in (16, 32)
    ]
    library = warmed_up(10, configs=configs)
    hooked.clear()
    library(20, start=7)  # `reset_to_zero` acts at a key's first launch
    with pytest.raises(AssertionError):
        library(20, start=7)
    assert hooked == [20, 20]


def test_a_warm_up_that_has_spent_its_budget_borrows_too():
    tk.enable(tune_budget_s=1e-9)
    library = Library(by_size)
    assert ([library(count) for count in (10, 100, 200)], library.timed) == ([32] * 3, [10] * 3)
    tk.freeze()
    [warning] = tk.report().warnings
    assert "used up tune_budget_s" in warning


@pytest.mark.parametrize(("budget_s", "blocks"), [(1e-9, [32, 32, 64, 64]), (0, [16] * 4)])
def test_only_a_budget_of_zero_denies_a_kernel_its_first_key(budget_s, blocks):
    tk.enable(tune_budget_s=budget_s)
    first, second = Library(lambda count: 32), Library(lambda count: 64, key=["count", "block"])
    assert [first(10), first(20), second(10), second(20)] == blocks
    assert first.timed == second.timed == ([10] * 3 if budget_s else [])


def test_a_new_key_borrows_if_the_timer_finds_no_memory():
    def no_room(call, quantiles):
        call()  # as Triton's timer does before it allocates, which leaves the output dirty
        raise torch.OutOfMemoryError("no room")

    tk.enable()
    library = Library(by_size)
    library(10)
    library.kernel.do_bench = no_room
    assert (library(100), tk.report().tunings) == (32, 1)
    assert "no room on the device" in tk.report().warnings[0]


def test_a_new_key_borrows_while_the_stream_is_captured(monkeypatch):
    tk.enable()
    library = Library(by_size)
    library(10)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert (library(100), library.timed) == (32, [10] * 3)


@pytest.mark.gpu
def test_a_real_capture_survives_a_new_key_in_the_warm_up():
    tk.enable()
    library = Library(do_bench=None)  # Triton's own timer, which synchronises
    block, x, out = library(10), torch.ones(100, device=DEVICE), torch.zeros(100, device=DEVICE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        library.launch(x, out)
    x.fill_(2), out.zero_()
    graph.replay()
    assert (out.tolist(), library.latest, tk.report().tunings) == ([3] * 100, (100, block), 1)


def launch_with_little_memory(rank, join):
    tk.enable(table="none")
    torch.cuda.set_per_process_memory_fraction(2**27 / torch.cuda.get_device_properties(0).total_memory)
    return Library(do_bench=None)(10), tk.report().warnings


@pytest.mark.gpu
def test_a_new_key_runs_with_under_256_mb_free():
    [(block, [warning])] = run_ranks(launch_with_little_memory, 1)
    assert (block, "no room on the device" in warning) == (16, True)


def test_an_output_to_be_zeroed_may_be_none():
    library = warmed_up(10)
    library.kernel.fn.run = lambda *args, block, **_: block  # as a kernel that skips an output which it is not given
    assert library.kernel[(1,)](torch.zeros(1), None, 20) == 32


def test_a_kernel_first_called_after_the_freeze_runs_its_first_config_with_one_warning():
    library = warmed_up()
    assert ([library(10), library(100)], library.timed) == ([16, 16], [])
    assert "autotuned.add_one was first called after the freeze" in tk.report().warnings[-1]
    assert sum("warmup_steps" in each for each in tk.report().warnings) == 1


def test_a_cache_that_another_library_has_replaced_is_left_alone():
    class NeverMisses(dict):
        def __contains__(self, key):
            return True

        def __missing__(self, key):
            return library.kernel.configs[-1]

    library = warmed_up(10)
    library.kernel.cache = NeverMisses()
    assert library(11) == 64


def test_two_autotuners_of_one_function_are_told_apart():
    tk.enable()
    first, second = Library(lambda count: 32), Library(lambda count: 64, key=["count", "block"])
    assert [first(10), second(10)] == [32, 64]
    tk.freeze()
    assert [first(11), second(11)] == [32, 64]


def job(counts, **settings):
    tk.disable()
    tk.enable(**{"table": None} | settings)
    library = Library(by_size)
    blocks = [library(count) for count in counts]
    tk.freeze()
    return blocks, sorted(set(library.timed)), tk.report()


@pytest.mark.parametrize("named", [False, True])
def test_a_saved_table_spares_the_next_run(named, tmp_path):
    settings = {"table": tmp_path / "table.json"} if named else {}
    first, second, third = (job(counts, **settings) for counts in ([10, 100], [100, 10], [10, 60]))
    assert [each[:2] for each in (first, second, third)] == [([32, 64], [10, 100]), ([64, 32], []), ([32, 64], [60])]
    assert first[2].table_digest == second[2].table_digest != third[2].table_digest


def test_deterministic_mode_times_nothing_and_reads_only_a_named_table(tmp_path):
    job([100]), job([100], table=tmp_path / "table.json")
    torch.use_deterministic_algorithms(True)
    try:
        assert job([100, 10])[:2] == ([16, 16], [])
        assert job([100, 10], table=tmp_path / "table.json")[:2] == ([64, 64], [])
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("old", "new"), [('"key":[', '"key":[[],'), ("]}\n", "")], ids=["invalid", "truncated"])
def test_a_spoilt_table_gets_one_warning_and_is_kept(old, new, tmp_path):
    job([10], table=(path := tmp_path / "table.json"))
    path.write_text(spoilt := path.read_text().replace(old, new))
    blocks, timed, report = job([10], table=path)
    assert (blocks, timed, len(report.warnings), path.read_text()) == ([32], [10], 1, spoilt)


def test_a_saved_config_that_the_kernel_does_not_have_is_tuned_again(tmp_path):
    job([10], table=(path := tmp_path / "table.json"))
    path.write_text(path.read_text().replace("block: 32", "block: 33"))
    blocks, timed, report = job([10], table=path)
    assert (blocks, timed, len(report.warnings), len(json.loads(path.read_text())["entries"])) == ([32], [10], 1, 1)


def test_disable_and_exclude_leave_it_to_tune_even_under_another_librarys_wrapper(monkeypatch):
    stock = Autotuner.run
    library = warmed_up(10)
    assert library(100) == 32
    ours = Autotuner.run
    Autotuner.run = lambda self, *args, **kwargs: ours(self, *args, **kwargs)
    try:
        tk.disable()
        assert (library(100), type(library.kernel.cache)) == (64, dict)
        tk.enable(exclude="triton.autotune")
        tk.freeze()
        assert (library(200), tk.report().tunings_after_freeze) == (64, 1)
        tk.enable(exclude="")
        assert (library(300), library.timed) == (16, [100] * 3 + [200] * 3)
    finally:
        tk.disable()
        Autotuner.run = stock


def test_threads_that_meet_new_keys_together_get_the_same_configs():
    library = warmed_up(
        10, 100, prune_configs_by={"early_config_prune": lambda configs, named, **_: configs[: named["count"] + 2]}
    )
    library.kernel.fn.run = lambda *args, block, **_: block  # the interpreter has one thread
    x, counts = torch.zeros(1), [*range(1, 400)] * 2
    with ThreadPoolExecutor(8) as pool:
        blocks = list(pool.map(lambda count: library.kernel[(1,)](x, x, count), counts))
    assert (blocks, library.timed) == ([32 if count < 32 else 64 for count in counts], [])


def beside_fla(rank, join, enabled_first):
    if enabled_first:
        tk.enable()
    from fla.ops.utils import cache

    cache.FLA_CACHE_MODE = cache.FlaCacheMode.STRICT
    from_file = {"kwargs": {"block": 128}, "num_warps": 4, "num_stages": 3, "num_ctas": 1}
    cache.load_cached_config = lambda name, key: from_file if key.autotune_key[0] == 70 else None
    libraries = [warmed_up(*counts, autotune=cache.fla_cache_autotune) for counts in ([10, 70], [10], [])]
    return [(library(70), library(100), library.timed) for library in libraries]


@pytest.mark.parametrize("enabled_first", [False, True])
def test_flas_autotuner_is_frozen_and_its_config_files_win(enabled_first):
    assert run_ranks(beside_fla, 1, enabled_first) == [[(128, 32, [])] * 3]


def beside_megatron(rank, join, enabled_first):
    if enabled_first:
        tk.enable()
    from megatron.core import tuning

    tuning.install({"mode": "pinned", "modules": ("other",)})
    frozen = warmed_up(10)(100)
    tuning.install({"mode": "pinned", "modules": ("autotuned",), "block_sizes": {"BLOCK_ANY": 1}})
    library = Library()
    return frozen, library(100), library.timed, tk.report().tunings_after_freeze, tk.report().warnings


@pytest.mark.parametrize("enabled_first", [False, True])
def test_a_config_that_megatron_pins_wins(enabled_first):
    [core] = importlib.util.find_spec("megatron.core").submodule_search_locations
    if not importlib.machinery.PathFinder.find_spec("tuning", [core]):
        pytest.skip("this megatron-core has no core/tuning")
    assert run_ranks(beside_megatron, 1, enabled_first) == [(32, 16, [], 0, [])]


def test_the_argument_that_causes_a_compile_is_named(tmp_path):
    """Real compiles, which the interpreter does not make."""
    source = """
        import json, triton, tuned_kernels as tk
        from autotuned import add_one
        from triton.backends.compiler import GPUTarget

        def compile(block, pointer="*fp32", attrs=None, warps=4):
            types = {"x": pointer, "out": "*fp32", "count": "i32", "block": "constexpr"}
            source = triton.compiler.ASTSource(triton.jit(add_one), types, {"block": block}, attrs)
            triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})

        tk.enable()
        compile(16)
        tk.freeze()
        compile(32), compile(64), compile(32, "*fp16"), compile(16, warps=2)
        compile(64, attrs={(2,): [["tt.divisibility", 16]]})
        print(json.dumps([tk.report().to_dict(), repr(tk.report())]))
    """
    done = run_python(source, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path, cwd=Path(__file__).parents[1])
    report, printed = json.loads(done.stdout)
    causes = {each["argument"]: each["count"] for each in report["recompiles"]}
    assert (report["compiles_after_freeze"], causes) == (5, {"block": 2, "x": 1, "(a launch option)": 1, "count": 1})
    assert "autotuned.add_one" in printed


VALUES = st.one_of(
    st.integers(-(2**70), 2**70), st.floats(), st.booleans(), st.none(), st.text(max_size=3), st.just((1, 2))
)


@given(st.lists(st.lists(VALUES, max_size=3), min_size=1, max_size=8), st.randoms())
def test_any_keys_cross_the_store_unchanged_and_their_order_of_arrival_does_not_matter(raw_keys, draw):
    kernel = foreign_choices.ForeignKernel("k", Platform("device", "triton", "source"))
    keys = list(dict.fromkeys(map(foreign_choices.as_key, raw_keys)))
    choices = [foreign_choices.ForeignChoice(kernel, key, str(number)) for number, key in enumerate(keys)]
    sent = msgspec.json.decode(msgspec.json.encode(exchange.Outcome([], choices)), type=exchange.Outcome).foreign
    assert sent == choices
    draw.shuffle(sent)
    orders = [foreign_choices.nearest_first(keys[0], foreign_choices.grouped(each)[kernel]) for each in (sent, choices)]
    assert orders[0] == orders[1]
    assert orders[0][0] == "0"


def test_a_message_holds_no_more_than_a_store_can():
    kernel = foreign_choices.ForeignKernel("k" * 5000, Platform("device", "triton", "source"))
    kept = exchange.fitting([foreign_choices.ForeignChoice(kernel, (count,), "") for count in range(4000)])
    assert 2**21 < len(msgspec.json.encode(kept)) < 2**22


def test_a_kernel_with_very_many_keys_crowds_out_neither_another_kernel_nor_rank_0():
    busy, quiet = (foreign_choices.ForeignKernel(name * 5000, Platform("", "", "")) for name in "bq")
    posts = [exchange.Post([], {}, [foreign_choices.ForeignChoice(busy, (rank,), "")]) for rank in range(1024)]
    posts[-1].foreign.append(foreign_choices.ForeignChoice(quiet, (), ""))
    outcome = decision.decide(current().tuner, posts, 0)
    assert {*posts[0].foreign, posts[-1].foreign[-1]} < set(outcome.foreign)
    assert "do not fit" in outcome.warnings[0]
