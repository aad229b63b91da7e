"""Settings that were given while the plugin is off. They wait for the switch, and one line says if it never comes.

That line cannot come at once, since a file of arguments or a call of `enable()` may still turn the plugin on.
"""

import atexit
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from tuned_kernels import settings
from tuned_kernels.reporting.journal import log
from tuned_kernels.settings.errors import printable

# A process that has imported one of these may only be passing the flags on to a script, which may have the switch.
_LAUNCHERS = (
    "accelerate.commands.launch",
    "deepspeed.launcher.launch",
    "deepspeed.launcher.runner",
    "torch.distributed.run",
    "tuned_kernels.cli",
)


class IdleSettings:
    def __init__(self) -> None:
        self.flags: dict[str, str] = {}
        self._unsaid: dict[str, None] = {}  # each flag or key, as its user would write it
        self._hook: Any = None

    def add_flags(self, given: Mapping[str, str]) -> None:
        self.flags |= given
        self.add_names(settings.FLAG_PREFIX + name.replace("_", "-") for name in given)

    def add_names(self, names: Iterable[str]) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from tuned_kernels.runtime import torch_internals

        self._unsaid |= dict.fromkeys(names)
        if self._unsaid and self._hook is None:
            self._hook = register_optimizer_step_post_hook(torch_internals.never_traced(self._say))
            atexit.register(self._say_at_exit)

    def forget(self) -> None:
        if self._hook:
            self._hook.remove()
            atexit.unregister(self._say_at_exit)
        self.flags, self._unsaid, self._hook = {}, {}, None

    def _say_at_exit(self) -> None:
        spec = getattr(sys.modules.get("__main__"), "__spec__", None)
        if not any(name in sys.modules or name == getattr(spec, "name", None) for name in _LAUNCHERS):
            self._say()

    def _say(self, *_: Any) -> None:
        """One process speaks for the job: rank 0, or the one that spawns the others."""
        names, self._unsaid = self._unsaid, {}
        rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "0"
        if names and rank == "0" and multiprocessing.parent_process() is None:
            log(
                logging.WARNING,
                f"the plugin is off, so {printable(', '.join(names))} had no effect; "
                "add --use-tuned-kernels, or use_tuned_kernels: true in a file of arguments",
            )
