"""Real processes: a script in a new Python, and the ranks of a gloo group."""

import contextlib
import importlib
import multiprocessing
import os
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta
from pathlib import Path

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

KILLED = "killed"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"])


def run(*command, stdin=None, status=0, cwd=None, **variables):
    """Run a command of this environment. A variable given as None is unset."""
    environment = {
        name: str(value) for name, value in (os.environ | {"PATH": PATH} | variables).items() if value is not None
    }
    done = subprocess.run(
        list(map(str, command)), env=environment, input=stdin, cwd=cwd, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_python(source, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), *arguments, **options)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_ranks(program, world_size, *arguments, port=None, on_cpu=False, timeout_s=90):
    """What `program(rank, join, *arguments)` returns on each rank, or KILLED. It calls `join()` to enter the group."""
    environment = dict(
        os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port or free_port()), WORLD_SIZE=str(world_size)
    )
    if on_cpu:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    name = (program.__module__, program.__name__)
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, _context)) for _ in range(world_size)]
        futures = [pool.submit(_rank, name, rank, environment, arguments, timeout_s) for rank, pool in enumerate(pools)]
        return [KILLED if isinstance(each.exception(), BrokenProcessPool) else each.result() for each in futures]


def _rank(name, rank, environment, arguments, timeout_s):
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank))
    import torch.distributed as dist

    def join(backend="gloo"):
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_s))

    return getattr(importlib.import_module(name[0]), name[1])(rank, join, *arguments)
