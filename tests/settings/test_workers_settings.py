"""The settings that a process passes to its workers."""

import multiprocessing
import os
from unittest import mock

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tuned_kernels as tk
from processes import run_ranks
from tuned_kernels import settings
from tuned_kernels.settings import Settings, workers
from tuned_kernels.state import current

globs = st.lists(st.text("ab.*?", min_size=1), max_size=3).map(tuple)
paths = st.text("ab $%{}'\"é", min_size=1).map(lambda name: f"/{name}.json")


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def in_worker(packed):
    return settings.load({}, workers.unpack(packed), os.environ)


@given(st.builds(Settings, include=globs, table=st.none() | paths | st.just("none"), report=st.none() | paths))
def test_named_settings_arrive_whole_in_one_word_and_beat_the_variables_that_they_beat_here(chosen):
    os.environ |= {"TUNED_KERNELS_TABLE": "/other.json", "TUNED_KERNELS_ROUTE": "always"}
    (parent := workers.Workers()).offer(chosen, msgspec.structs.asdict(chosen))
    assert (in_worker(parent.packed), set(parent.packed) & set(" $'\"")) == (chosen, set())


def test_a_worker_needs_neither_the_parents_variables_nor_its_file_and_a_variable_of_its_own_wins(tmp_path):
    (tmp_path / "a.yaml").write_text("warmup_steps: 5\nreport: /parent")
    os.environ["TUNED_KERNELS_CONFIG"] = str(tmp_path / "a.yaml")
    (parent := workers.Workers()).offer(settings.load({}, {}, os.environ), [])
    del os.environ["TUNED_KERNELS_CONFIG"], os.environ["TUNED_KERNELS_ROUTE"]
    os.environ["TUNED_KERNELS_REPORT"] = "/own"
    assert in_worker(parent.packed) == Settings(warmup_steps=5, route="always", report="/own")


def test_disable_leaves_the_environment_and_multiprocessing_as_they_were():
    before = dict(os.environ), multiprocessing.Process.start
    tk.enable()
    assert dict(os.environ) != before[0] and multiprocessing.Process.start is not before[1]
    tk.disable()
    assert (dict(os.environ), multiprocessing.Process.start) == before


def warmup_steps(rank, join):
    return current().settings.warmup_steps if tk.report().enabled else None


def test_the_workers_of_a_fork_server_that_is_already_running_follow_enable_and_disable():
    assert run_ranks(warmup_steps, 1) == [None]
    tk.enable(warmup_steps=7)
    assert run_ranks(warmup_steps, 1) == [7]
    tk.disable()
    assert run_ranks(warmup_steps, 1) == [None]
