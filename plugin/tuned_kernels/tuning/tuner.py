"""The owner of all that lasts: the keys met, their configs and launchers, and the counts."""

import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tuned_kernels import settings as settings_module
from tuned_kernels.journal import Journal, summarize
from tuned_kernels.launchers import device as devices
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import Config, Key
from tuned_kernels.settings import Settings
from tuned_kernels.tuning import families, foreign_choices, table
from tuned_kernels.tuning.families import Platform


@dataclass(slots=True, eq=False)
class Slot:
    """One key on one device. Callers keep the slot, and a freeze changes what is in it."""

    key: Key
    device: Device
    config: Config | None  # None if its calls go to PyTorch
    launcher: Any = None  # None until it is built


class Tuner:
    def __init__(self, settings: Settings) -> None:
        self.journal = Journal()
        self.slots: dict[tuple[Key, Device], Slot] = {}
        self.plans: dict[Hashable, Any] = {}  # what the ops have decided for each signature of a call
        self.kinds: dict[int, list[Any]] = {}  # the calls of norm layers that have a shortcut, by width
        self.unexplained: set[int] = set()  # the ids of norm layers that were tried for one in vain
        self.routed_widths: set[int] = set()  # of the embeddings whose small calls have one
        self.choices: dict[tuple[Platform, Key], Config | None] = {}  # the table in force; other keys take defaults
        self.foreign: foreign_choices.Choices = {}  # other libraries' kernels: this rank's choices, then the job's
        self.foreign_agreed: object = None  # a new object at each freeze
        self.foreign_s = 0.0  # that they have spent on tuning
        self.deterministic = False  # a framework has a deterministic mode of its own, and it is on
        self.frozen = False
        self.frozen_at_step: int | None = None
        self.freeze_s: float | None = None
        self.digest: str | None = None
        self._named_tables: dict[tuple[Path | None, Device], dict[Key, Config]] = {}
        self._saved_foreign: dict[Path | None, foreign_choices.Choices] = {}
        self._lock = threading.RLock()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.journal.strict = settings.strict
        self.plans.clear()
        self.kinds.clear()
        self.unexplained.clear()
        self.routed_widths.clear()

    def is_deterministic(self) -> bool:
        """Whether nothing may be timed, since a timing differs from run to run."""
        return self.deterministic or torch.are_deterministic_algorithms_enabled()

    def routes(self, device: Device) -> bool:
        """Whether small calls go to PyTorch. The interpreter is there to run the kernels, so it takes them all."""
        return self.settings.route == "auto" and not device.interpreted

    def slot(self, key: Key, device: Device) -> Slot:
        """Meet a key. This looks a config up, and neither tunes nor compiles."""
        with self._lock:
            if (key, device) not in self.slots:
                config = self.config_for(key, device)
                self.journal.misses += self.frozen and (families.platform(device), key) not in self.choices
                self.slots[key, device] = Slot(key, device, config)
            return self.slots[key, device]

    def config_for(self, key: Key, device: Device) -> Config | None:
        named = None if self.frozen else self.named_table(device).get(key)
        return self.choices.get((families.platform(device), key), named or families.candidates(key, device)[0])

    def named_table(self, device: Device) -> dict[Key, Config]:
        """What a table that the user named held when this rank first needed it."""
        path = table.location(self.settings) if self.settings.table else None
        if (path, device) not in self._named_tables:
            self._named_tables[path, device] = (self.read_table(path, device) or table.Table()).configs
        return self._named_tables[path, device]

    def saved_foreign(self) -> foreign_choices.Choices:
        """These tune in the warm-up, so each rank reads the default table too, unless runs must repeat."""
        path = table.location(self.settings) if self.settings.table or not self.is_deterministic() else None
        if path not in self._saved_foreign:
            saved = self.read_table(path, devices.current()) or table.Table()
            self._saved_foreign[path] = foreign_choices.grouped(saved.foreign)
        return self._saved_foreign[path]

    def read_table(self, path: Path | None, device: Device | None) -> table.Table | None:
        """None if there is a file that cannot be used."""
        try:
            return table.read(path, device) if path else table.Table()
        except table.TableError as error:
            self.journal.warn(f"the table {path} is not used, and is left as it is: {error}")
            return None

    def build(self, slot: Slot) -> Any:
        """The slot's launcher, or None if its calls go to PyTorch."""
        with self._lock:
            if slot.launcher is None and slot.config is not None:
                job = (slot.key, slot.config, slot.device)
                if self.frozen:
                    self.journal.compiles_after_freeze += len(families.uncompiled([job]))
                try:
                    families.compile_together([job])
                    slot.launcher = families.make_launcher(*job)
                except Exception as error:
                    slot.config = None
                    self.journal.warn(f"a kernel cannot be built, so PyTorch takes its calls: {summarize(error)}")
            return slot.launcher

    def build_all(self) -> None:
        """Make every key ready for any token count, also those whose calls have all been small so far."""
        slots = list(self.slots.values())
        families.compile_together((slot.key, slot.config, slot.device) for slot in slots if slot.config)
        for slot in slots:
            self.build(slot)


_current: Tuner | None = None


def current() -> Tuner:
    """The ops work without `enable()`, and then take their settings from the environment."""
    return _current or start_afresh(settings_module.load({}, {}, os.environ))


def start_afresh(settings: Settings) -> Tuner:
    global _current
    _current = Tuner(settings)
    return _current
