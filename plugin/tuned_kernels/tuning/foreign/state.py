"""What this process knows of the tunings of other libraries' kernels."""

import threading

from torch.utils.weak import WeakIdKeyDictionary

from tuned_kernels.runtime import device as devices
from tuned_kernels.tuning import foreign_choices, table
from tuned_kernels.tuning.tuner import Tuner


class ForeignTunings:
    def __init__(self, tuner: Tuner) -> None:
        self.tuner = tuner
        self.choices: foreign_choices.Choices = {}  # this rank's own in the warm-up, and then the job's
        self.frozen = False
        self.epoch = object()  # a new one at each freeze, by which an autotuner's cache knows that it is out of date
        self.spent_s = 0.0
        self.autotuners = WeakIdKeyDictionary()  # those with our cache
        self.lock = threading.Lock()  # never held during a launch, where fla takes a lock of its own

    def saved(self, kernel: foreign_choices.ForeignKernel, key: foreign_choices.ForeignKey) -> str | None:
        """These kernels tune in the warm-up, so each rank reads the default table too, unless runs must repeat."""
        tuner = self.tuner
        path = table.location(tuner.settings) if tuner.settings.table or not tuner.is_deterministic() else None
        saved = tuner.table_at_start(path, devices.current()).foreign
        return next((each.config for each in saved if each.key == key and each.kernel == kernel), None)

    def adopt(self, choices: list[foreign_choices.ForeignChoice]) -> None:
        self.choices = {kernel: {} for kernel in list(self.choices)} | foreign_choices.grouped(choices)
        self.frozen, self.epoch = True, object()
