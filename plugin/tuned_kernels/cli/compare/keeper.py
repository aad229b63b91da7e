"""A script that runs a job and outlives all of its processes: `keeper.py LIFELINE COMMAND...`.

It kills them when the command ends, or when the pipe LIFELINE closes, as it does even if `compare` is killed. They get
SIGKILL, since a job may answer any other signal by saving a checkpoint. The exit status is the command's.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05
_CLEAN_UP_S = 2


def main(lifeline: int, command: list[str]) -> int:
    # An orphan becomes our child, so not even a daemon leaves the tree.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        job = subprocess.Popen(command, process_group=0)  # so that a script's `kill 0` spares us
        while not select.select([lifeline], [], [], _POLL_S)[0]:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == job.pid:
                job.returncode = os.waitstatus_to_exitcode(status)
                return job.returncode if job.returncode >= 0 else 128 - job.returncode  # as a shell reports it
        return 0
    except OSError as error:
        print(f"tuned-kernels: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 126
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()


def _kill_descendants() -> None:
    """All are stopped first, or one could see another die and run its handler of errors."""
    stopped: set[psutil.Process] = set()
    while running := [each for each in psutil.Process().children(recursive=True) if each not in stopped]:
        _send(signal.SIGSTOP, running)
        stopped.update(running)
    trackers = list(filter(_is_resource_tracker, stopped))
    killed = _send(signal.SIGKILL, list(stopped.difference(trackers)))
    psutil.wait_procs(_send(signal.SIGCONT, trackers), _CLEAN_UP_S)
    # The next run needs their ports and their GPU memory.
    psutil.wait_procs(killed + _send(signal.SIGKILL, trackers))


def _is_resource_tracker(process: psutil.Process) -> bool:
    """Once the others have died, this helper of `multiprocessing` frees their shared memory and ends."""
    with contextlib.suppress(psutil.Error):
        return any(each.startswith("from multiprocessing.resource_tracker import") for each in process.cmdline())
    return False


def _send(number: int, processes: list[psutil.Process]) -> list[psutil.Process]:
    """Return the processes that got the signal."""
    reached = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
            reached.append(process)
    return reached


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
