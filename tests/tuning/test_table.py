import errno
import json
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import platformdirs
import pytest
import torch

import tuned_kernels as tk
from autotuned import Library
from helpers import h100, limit_candidates, randn, rig_timings
from processes import KILLED, run_ranks
from tuned_kernels.ops.norms.keys import Norm, NormForwardKey
from tuned_kernels.tuning import families, table

pytestmark = pytest.mark.usefixtures("few_candidates")


@pytest.fixture
def path(tmp_path, monkeypatch):
    rig_timings(1, monkeypatch.setattr)
    return tmp_path / "tables" / "table.json"


def job(**settings):
    """The configs in the warm-up, and the report after the freeze."""
    tk.disable()
    tk.enable(**{"table": None} | settings)
    tk.ops.rms_norm(randn(3, 64, grad=False))
    before = tk.report().configs
    tk.freeze()
    return before, tk.report()


def test_the_default_table_spares_the_next_run_its_tuning_from_the_freeze_on(path, tmp_path):
    (defaults, first), (before, second) = job(), job()
    assert (first.tunings, second.tunings, first.table_digest) == (1, 0, second.table_digest)
    assert before == defaults != second.configs
    assert (tmp_path / "cache" / "tuned-kernels" / "table.json").exists()


def test_a_named_table_is_in_force_from_the_first_step_also_in_deterministic_mode(path):
    _, first = job(table=path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    torch.use_deterministic_algorithms(True)
    try:
        before, second = job(table=path)
    finally:
        torch.use_deterministic_algorithms(False)
    assert before == first.configs == second.configs


def test_none_writes_no_file(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert job(table="none")[1].tunings == 1
    assert not list(tmp_path.iterdir())


def test_a_user_with_no_home_folder_trains_with_one_warning(path, monkeypatch):
    def homeless(name):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.setattr(platformdirs, "user_cache_path", homeless)
    tk.enable()
    assert Library()(10) == 32
    _, report = job()
    assert (report.tunings, ["no home folder" in each for each in report.warnings]) == (1, [True])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "",
        lambda text: text[:-9],
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"tile_rows":', '"tile_rows":3'),
        lambda text: text.replace('"width":64', '"width":0'),
        lambda text: text.replace('"x":"float32"', '"x":"floaty"').replace('"chunks":', '"chunks":-'),
        lambda text: text + " " * 2**24,
    ],
    ids=["empty", "truncated", "newer", "config", "width", "dtype", "large"],
)
def test_a_table_that_cannot_be_used_gets_one_warning_and_is_not_overwritten(spoil, path):
    job(table=path)
    path.write_text(spoiled := spoil(path.read_text()))
    _, report = job(table=path)
    assert (report.tunings, len(report.warnings), path.read_text()) == (1, 1, spoiled)
    assert str(path) in report.warnings[0]


def test_a_table_that_cannot_be_written_does_not_stop_the_job(path):
    path.with_name("table.json.lock").mkdir(parents=True)
    _, report = job(table=path)
    assert (report.tunings, len(report.warnings)) == (1, 1)
    assert "cannot be written" in report.warnings[0]


def entries(widths):
    keys = [NormForwardKey(Norm("rms", width, "float32", "float32")) for width in widths]
    return {key: families.candidates(key, h100())[-1] for key in keys}


def test_a_write_keeps_the_permissions_of_a_shared_table(path):
    table.add(path, h100(), entries([8]))
    path.chmod(0o660)
    table.add(path, h100(), entries([9]))
    assert path.stat().st_mode & 0o777 == 0o660


def write_one_by_one(rank, join, path):
    join()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda width: table.add(path, h100(), entries([width])), range(8 + rank, 32, 2)))


def test_jobs_that_write_at_the_same_time_lose_no_entry(path, monkeypatch):
    monkeypatch.undo()
    run_ranks(write_one_by_one, 2, path)
    assert table.read(path, h100()).configs == entries(range(8, 32))


def freeze_on_a_failing_disk(rank, join, path, fault):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    limit_candidates()
    job(table="none")  # so that Triton has no more files to write
    if fault == "read-only":
        os.open = refuse  # permissions would not stop root
    else:  # the write stops half way, with an error or with the process's end
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "killed" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2,) * 2)
    return job(table=path)[1].warnings


@pytest.mark.parametrize("fault", ["read-only", "full", "killed"])
def test_a_write_that_fails_leaves_the_table_whole_and_the_next_job_can_write(fault, path):
    table.add(path, h100(), entries(range(8, 24)))
    before = path.read_bytes()
    [result] = run_ranks(freeze_on_a_failing_disk, 1, path, fault)
    assert result == KILLED if fault == "killed" else ["cannot be written" in each for each in result] == [True]
    assert path.read_bytes() == before
    assert (job(table=path)[1].warnings, len(json.loads(path.read_text())["entries"])) == ([], 17)
