"""The keys that this process has met, and the config and launcher of each."""

import functools
import itertools
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.reporting.journal import Journal, summarize
from tuned_kernels.runtime import compile_threads, torch_internals
from tuned_kernels.runtime.device import Device, backend
from tuned_kernels.settings import Settings
from tuned_kernels.tuning import families, table
from tuned_kernels.tuning.families import Config, Key, Platform
from tuned_kernels.tuning.signals import Signals
from tuned_kernels.tuning.traffic import Traffic
from tuned_kernels.tuning.trials import Run

UNBUILT = "its kernel cannot be built"


class Slot:
    """One key on one device. Bound calls keep the slot, and a freeze changes the config in it."""

    def __init__(self, tuner: "Tuner", key: Key, device: Device, config: Config | None) -> None:
        self.key, self.device, self.reference = key, device, families.reference(key)
        self.platform = families.platform(type(key), device)
        self._tuner, self._calls = tuner, tuner.journal.calls
        self._index = device.place.index
        self._current_index = (
            torch_internals.cuda_accessors()[0] if device.place.type == "cuda" else lambda: self._index
        )
        self.use(config)

    def use(self, config: Config | None) -> None:
        """Switch to a config, which is built when it is first needed. None sends the calls to the reference."""
        self.config = config
        self.run: Run | None = None if config else self.reference

    def runner(self, op: str, counted: bool = True) -> Run:
        """Return the kernel's `run` or, if it cannot be built, the reference. The report always counts a fallback."""
        run = self.run or self._tuner.build(self)
        if run is self.reference:
            self._calls[op, UNBUILT] += 1
            return run
        if counted:
            self._calls[op, None] += 1
        return run if self._current_index() == self._index else functools.partial(_on_device, self._index, run)


def _on_device(index: int, run: Run, *arguments: Any) -> Any:
    with torch.cuda.device(index):
        return run(*arguments)


class Tuner:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.settings, self.journal = settings, journal
        self.slots: dict[tuple[Key, Device], Slot] = {}
        self.choices: dict[tuple[Platform, Key], Config | None] = {}  # what the ranks agreed; other keys take defaults
        self.frozen = False
        self.deterministic = False  # a framework has a deterministic mode of its own, and it is on
        # What a file held for a device when this rank first needed it.
        self.table_at_start = functools.cache(lambda path, device: self.read_table(path, device) or table.Table())
        self.traffic = Traffic()
        self._lock = threading.RLock()
        if backend() == "cuda":
            compile_threads.begin_hash()

    def is_deterministic(self) -> bool:
        """Say whether nothing may be timed, since a timing differs from run to run."""
        return self.deterministic or torch.are_deterministic_algorithms_enabled()

    def slot(self, key: Key, device: Device) -> Slot:
        """Meet a key. This looks a config up, and neither tunes nor compiles."""
        with self._lock:
            if (key, device) not in self.slots:
                slot = self.slots[key, device] = Slot(self, key, device, self.config_for(key, device))
                self.journal.misses += self.frozen and (slot.platform, key) not in self.choices
            return self.slots[key, device]

    def config_for(self, key: Key, device: Device) -> Config | None:
        named = None if self.frozen else self.named_table(device).get(key)
        return self.choices.get(
            (families.platform(type(key), device), key), named or families.candidates(key, device)[0]
        )

    def named_table(self, device: Device) -> dict[Key, Config]:
        """Return the configs of the table that the user has named, which are in force from the first step."""
        return self.table_at_start(table.location(self.settings) if self.settings.table else None, device).configs

    def read_table(self, path: Path | None, device: Device | None) -> table.Table | None:
        """Read the file as it is now. If it cannot be used, warn and return None."""
        try:
            return table.read(path, device) if path else table.Table()
        except table.TableError as error:
            self.journal.warn(f"the table {path} is not used, and is left as it is: {error}")
            return None

    def build(self, slot: Slot) -> Run:
        with self._lock:
            if slot.run is None and slot.config is not None:
                self._build(slot, slot.config)
            return slot.run or slot.reference

    def _build(self, slot: Slot, config: Config) -> None:
        job = (slot.key, config, slot.device)
        if self.frozen:
            self.journal.compiles_after_freeze += len(families.uncompiled([job]))
        with Signals() as signals:
            try:
                # In the warm-up, a forward's backward is compiled beside it.
                families.compile_together([job] if self.frozen else [job, *self._untried()])
                slot.run = families.make_launcher(*job).run
                self.traffic.watch(slot)
            except Exception as error:
                if not signals.raised:
                    slot.use(None)
                    self.journal.warn(f"a kernel cannot be built, so PyTorch takes its calls: {summarize(error)}")

    def build_all(self) -> None:
        """Make every key ready for any token count, also those whose calls have all been small so far."""
        families.compile_together(self._untried())
        for slot in list(self.slots.values()):
            self.build(slot)

    def _untried(self) -> list[tuple[Key, Config, Device]]:
        slots = list(self.slots.values())
        return [(slot.key, slot.config, slot.device) for slot in slots if slot.config and slot.run is None]

    def adopt(self, entries: Iterable[table.Entry]) -> None:
        """Switch to these configs. Each gets a slot, since a key that another rank has met may come here later."""
        choices = self.choices = {(each.platform, each.key): each.config for each in entries}
        for device, (platform, key) in itertools.product(self.devices(), choices):
            if platform == families.platform(type(key), device):
                self.slot(key, device)
        for slot in list(self.slots.values()):
            config = choices.get((slot.platform, slot.key), families.candidates(slot.key, slot.device)[0])
            if slot.config is not None and slot.config != config:
                slot.use(config)

    def devices(self) -> Iterable[Device]:
        return dict.fromkeys(device for _, device in list(self.slots))
