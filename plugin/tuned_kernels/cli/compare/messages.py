"""What `compare` and the job's processes tell each other: a plan in a variable, and messages in the lines of a file."""

import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal
from urllib.parse import quote, unquote

import msgspec

from tuned_kernels import settings

PLAN_VARIABLE = "_TUNED_KERNELS_COMPARE"  # `tuned_kernels_autoload` spells it too, as it imports nothing of ours

Precision = Literal["bfloat16", "float16", "tf32", "float32", "float64"]


class Plan(msgspec.Struct, frozen=True):
    tuned: bool
    warmup_steps: int
    timed_steps: int
    file: str  # to which the processes append their messages

    @property
    def name(self) -> str:
        return "tuned" if self.tuned else "stock"

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.timed_steps

    @property
    def switch(self) -> dict[str, str]:
        """Nothing in the job turns the stock run on. In the tuned run it may still keep a process off."""
        if self.tuned:
            return {settings.SWITCH_VARIABLE: "1"}
        return {settings.SWITCH_VARIABLE: "0", settings.KEPT_OFF_VARIABLE: "1"}

    def encode(self) -> str:
        """Return one word, since Accelerate's DeepSpeed launcher drops a variable that holds a space."""
        return quote(json.dumps(msgspec.to_builtins(self)))

    @classmethod
    def decode(cls, text: str) -> "Plan":
        return msgspec.convert(json.loads(unquote(text)), cls)


class Progress(msgspec.Struct, tag=True):
    """A process has ended a step."""

    pid: int
    parent_pid: int
    rank: int
    local_ranks: int  # how many ranks the job has on this machine
    step: int


class Record(msgspec.Struct, tag=True):
    """All that a process has measured, sent after its last step."""

    pid: int
    rank: int
    device: str | None  # the GPU's name, or None for the CPU
    step_ms: list[float]  # of each step past the warm-up
    peak_bytes: int
    losses: list[float | None]  # of every step; None if it called backward on no scalar
    precisions: set[Precision]  # of the tensors and matrix products that led to the losses
    loss_precisions: set[Precision]  # of the losses themselves
    report: dict[str, Any] | None  # the plugin's, if it is on
    store_file: str | None  # of a process group that has met through a file


def send(file: str, message: Progress | Record) -> None:
    """Append a line in one write, so that the ranks' lines do not interleave. Unlike msgspec, `json` keeps NaN."""
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, json.dumps(msgspec.to_builtins(message)).encode() + b"\n")
    finally:
        os.close(descriptor)


def receive(file: BinaryIO) -> Iterator[Progress | Record]:
    """Yield the messages that have arrived whole since the last call."""
    while (line := file.readline()).endswith(b"\n"):
        yield msgspec.convert(json.loads(line), Progress | Record)
    file.seek(-len(line), os.SEEK_CUR)
