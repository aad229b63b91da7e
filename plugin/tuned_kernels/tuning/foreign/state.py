"""What this process knows of the tunings of other libraries' kernels."""

from pathlib import Path

from tuned_kernels.runtime import device as devices
from tuned_kernels.tuning import foreign_choices, table
from tuned_kernels.tuning.tuner import Tuner


class ForeignTunings:
    def __init__(self, tuner: Tuner) -> None:
        self.tuner = tuner
        self.choices: foreign_choices.Choices = {}  # this rank's own in the warm-up, and then the job's
        self.agreed: object = None  # a new object at each freeze
        self.spent_s = 0.0
        self._saved: dict[Path | None, foreign_choices.Choices] = {}

    def saved(self) -> foreign_choices.Choices:
        """These kernels tune in the warm-up, so each rank reads the default table too, unless runs must repeat."""
        tuner = self.tuner
        path = table.location(tuner.settings) if tuner.settings.table or not tuner.is_deterministic() else None
        if path not in self._saved:
            saved = tuner.read_table(path, devices.current()) or table.Table()
            self._saved[path] = foreign_choices.grouped(saved.foreign)
        return self._saved[path]

    def adopt(self, choices: list[foreign_choices.ForeignChoice]) -> None:
        self.choices = {kernel: {} for kernel in list(self.choices)} | foreign_choices.grouped(choices)
        self.agreed = object()
