"""Compiles run side by side, and no thread of theirs is in the way of a job's fork, signal or exit."""

import dataclasses
import inspect
import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import tuned_kernels as tk
from helpers import h100, randn
from processes import run_python
from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormForwardKey
from tuned_kernels.runtime import build, triton_internals
from tuned_kernels.state import current
from tuned_kernels.tuning import families, search

NORMS = [Norm("l2", width, "float32", "float32") for width in (64, 128, 256)]
KEYS = list(map(NormForwardKey, NORMS))
H100 = dataclasses.replace(h100(), place=torch.device("cpu"))  # nothing is loaded on it


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for Triton's, for an H100 on a host with `cores` cores. Each compile first calls `work`."""
    fake = SimpleNamespace(cores=1, work=lambda: None, compiled=[], launchers=[])

    def compile_variant(variant, device):
        fake.work()
        fake.compiled.append(variant)
        return SimpleNamespace(src=variant, metadata=None)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(fake.cores))
    monkeypatch.setattr(build, "compile_variant", compile_variant)
    monkeypatch.setattr(build, "is_compiled", lambda variant, device: variant in fake.compiled)
    monkeypatch.setattr(build, "build", lambda variant, device: None)
    monkeypatch.setattr(triton_internals, "launcher_class", lambda: lambda source, _: fake.launchers.append(source))
    return fake


def widths(variants):
    return [variant.spec.width for variant in variants]


def test_the_candidates_of_different_keys_compile_at_the_same_time_and_get_their_launchers(compiler, few_candidates):
    compiler.cores, compiler.work = 9, threading.Barrier(9, timeout=20).wait
    threads = threading.enumerate()
    search.compile_ahead(KEYS, H100, float("inf"), lambda: False)
    assert sorted(widths(compiler.launchers)) == [64] * 3 + [128] * 3 + [256] * 3
    assert set(threading.enumerate()) <= set(threads)


@pytest.mark.parametrize(
    ("budget", "signal_at", "expected"), [(8, 99, [64, 64, 64, 128]), (99, 2, [64, 64]), (0, 99, [])]
)
def test_compiling_ahead_keeps_the_order_and_ends_at_half_the_budget_or_at_a_signal(
    budget, signal_at, expected, compiler, few_candidates, monkeypatch
):
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: len(compiler.compiled)))
    search.compile_ahead(KEYS, H100, budget, lambda: len(compiler.compiled) >= signal_at)
    assert widths(compiler.compiled) == expected


def test_a_freeze_compiles_for_all_keys_before_it_times_any(compiler, few_candidates, monkeypatch):
    seen = []
    monkeypatch.setattr(search, "tune", lambda *_: seen.append(len(compiler.compiled)))
    for key in KEYS:
        current().tuner.slot(key, H100)
    tk.freeze()
    assert seen == [9] * 3


@pytest.mark.parametrize(("frozen", "kernels"), [(False, ["norm_forward", "norm_backward"]), (True, ["norm_forward"])])
def test_a_backward_is_compiled_with_its_forward_but_only_in_the_warm_up(frozen, kernels, compiler):
    tuner = current().tuner
    tuner.frozen = frozen
    tuner.slot(NormBackwardKey(NORMS[0], False, False), H100)
    tuner.build(tuner.slot(KEYS[0], H100))
    assert [variant.kernel.__name__ for variant in compiler.compiled] == kernels


def test_a_key_that_fails_does_not_take_the_keys_beside_it_to_pytorch(compiler, monkeypatch):
    variants, tuner = families.variants, current().tuner
    monkeypatch.setattr(families, "variants", lambda key, *rest: variants(key, *rest) if key == KEYS[0] else 1 / 0)
    sound, _ = (tuner.slot(key, H100) for key in KEYS[:2])
    assert tuner.build(sound) is not sound.reference
    assert (widths(compiler.compiled), tk.report().warnings) == ([64], [])


@pytest.mark.parametrize("step", ["compile_together", "make_launcher"])
def test_what_a_signals_handler_raises_during_a_compile_reaches_the_script_and_costs_no_kernel(step, monkeypatch):
    def handle(*_):
        raise RuntimeError("a data loader's worker was killed")

    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="worker was killed"):
            patch.setattr(families, step, lambda *_: signal.raise_signal(signal.SIGUSR1))
            tk.ops.l2_norm(randn(2, 8))
    finally:
        assert signal.signal(signal.SIGUSR1, previous) is handle
    tk.ops.l2_norm(randn(2, 8))
    assert (tk.report().calls["l2_norm"], tk.report().warnings) == ({"triton": 1, "torch": 0}, [])


def test_an_interrupt_waits_for_no_compile_that_has_not_begun(compiler):
    def interrupt():
        time.sleep(0.1)
        if not compiler.compiled:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    compiler.work, previous = interrupt, signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            search.compile_ahead(KEYS, H100, float("inf"), lambda: False)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert 256 not in widths(compiler.compiled)


HASHING = """
    import os, sys, threading, torch, tuned_kernels as tk
    from triton.runtime import cache
    from tuned_kernels.runtime import distributed_internals, triton_internals

    distributed_internals.has_gpu = lambda: True
    enabled, real = threading.Event(), triton_internals.hash_library
    triton_internals.hash_library = lambda: (enabled.wait(), real())
    tk.enable(table="none")
    print(cache.triton_key.cache_info().currsize, torch.cuda.is_initialized(), flush=True)
    enabled.set()
    if os.fork() == 0:
        os._exit(cache.triton_key.cache_info().currsize)
    print(os.waitstatus_to_exitcode(os.wait()[1]), threading.active_count())
"""


def test_tritons_hash_is_made_beside_the_job_and_a_fork_waits_for_it():
    assert run_python(HASHING, TRITON_INTERPRET=None).stdout.splitlines() == ["0 False", "1 1"]


def test_triton_still_makes_a_launcher_from_a_kernels_source_and_metadata():
    from triton.compiler import CompiledKernel

    assert "driver.active.launcher_cls(self.src, self.metadata)" in inspect.getsource(CompiledKernel)


@pytest.mark.gpu
def test_loading_a_kernel_that_was_compiled_in_a_thread_runs_no_compiler(tmp_path):
    source = """
        import subprocess
        from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey
        from tuned_kernels.runtime import device
        from tuned_kernels.tuning import families

        key, here = NormBackwardKey(Norm("rms", 64, "float32", "float32", "float32"), True, False), device.current()
        job = (key, families.candidates(key, here)[0], here)
        families.compile_together([job])
        subprocess.Popen = None
        families.make_launcher(*job)
    """
    run_python(source, TRITON_CACHE_DIR=tmp_path)
    assert len(list(tmp_path.rglob("*.cubin"))) == 2
