"""What the plugin has learnt of a job since its warm-up began, and who owns each part. `restart` discards it."""

import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tuned_kernels import settings as settings_module
from tuned_kernels.reporting.journal import Journal
from tuned_kernels.runtime.device import Device
from tuned_kernels.settings import Settings
from tuned_kernels.tuning.foreign.state import ForeignTunings
from tuned_kernels.tuning.freeze.protocol import Freeze
from tuned_kernels.tuning.tuner import Tuner


@dataclass(frozen=True)
class Routing:
    """What decides, beside the setting `route`, whether a small call goes to PyTorch."""

    limits: Mapping[str, int] = field(default_factory=dict)  # by name, in place of the families' own
    in_interpreter: bool = False  # it is there to run the kernels, so it usually takes calls of any size
    batch_invariant: bool = False  # a framework promises that a row's result does not depend on its batch


@dataclass(slots=True)
class Edits:
    """What `dispatch.in_place` has learnt of the tensors that one patch saves for backward."""

    operands: set[int] = field(default_factory=set)  # the indices of those that the job edits in place
    # By operand and device, whether a checksum has changed. The flags are read at the freeze, since that waits.
    flags: dict[tuple[int, torch.device], torch.Tensor] = field(default_factory=dict)
    widths: set[int] = field(default_factory=set)  # of all operands, by which an error is traced to the patch
    alarm: Any = None  # the `dispatch.writes.Alarm` that the patch's backward kernels set
    copying: bool = True  # false once a call after the freeze has found nothing to copy

    def add(self, operands: Iterable[int] = ()) -> None:
        self.operands.update(operands)
        self.copying = True


class State:
    def __init__(self, settings: Settings, routing: Routing) -> None:
        self.routing = routing
        self.journal = Journal(strict=settings.strict)
        self.tuner = Tuner(settings, self.journal)
        self.foreign = ForeignTunings(self.tuner)
        self.freeze: Freeze | None = None  # the latest
        self.edits: defaultdict[str, Edits] = defaultdict(Edits)  # by patch
        # The warm-up's latest. A tensor that is still in use after so many is likely to stay until its backward.
        self.checksums: deque[weakref.ref[Any]] = deque(maxlen=32)
        self.on_change: set[Callable[[], None]] = set()  # each call site that has bound a call adds its `forget`

    @property
    def settings(self) -> Settings:
        return self.tuner.settings

    def configure(self, settings: Settings | None = None, routing: Routing | None = None) -> None:
        self.tuner.settings, self.routing = settings or self.settings, routing or self.routing
        self.journal.strict = self.settings.strict
        while self.on_change:
            self.on_change.pop()()

    def record_freeze(self, freeze: Freeze) -> None:
        self.freeze = freeze
        for edits in list(self.edits.values()):
            edits.add([index for (index, _), differs in list(edits.flags.items()) if differs])

    def resume_warm_up(self) -> None:
        """Take back a freeze that came early for the sake of a graph capture. The configs stay."""
        self.tuner.frozen = self.foreign.frozen = False
        for edits in self.edits.values():
            edits.add()

    def limit(self, name: str, default: int, device: Device) -> int:
        """The size under which a call goes to PyTorch, or 0 if calls of any size go to Triton."""
        routing = self.routing
        if self.settings.route == "always" or routing.batch_invariant:
            return 0
        return routing.limits.get(name, default) if routing.in_interpreter or not device.interpreted else 0


_current: State | None = None


def current() -> State:
    """The ops work without `enable()`, and then take their settings from the environment."""
    return _current or restart(settings_module.load({}, {}, os.environ))


def restart(settings: Settings, routing: Routing | None = None) -> State:
    """Begin a new warm-up. The routing stays as it was unless one is given."""
    global _current
    if _current:
        _current.configure()
    _current = State(settings, routing or (_current.routing if _current else Routing()))
    return _current
