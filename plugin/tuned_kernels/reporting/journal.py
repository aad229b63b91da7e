"""What happened in this process: the counts and warnings that the report shows."""

import logging
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tuned_kernels.reporting.layer_calls import LayerCalls

_logger = logging.getLogger("tuned_kernels")
_logger.setLevel(logging.INFO)


class StrictError(RuntimeError):
    """What would have been a warning, under the setting `strict`."""


@dataclass
class Journal:
    strict: bool = False
    # By op, and by the reason why they went to PyTorch. The reason of the calls that ran on Triton is None.
    calls: defaultdict[tuple[str, str | None], int] = field(default_factory=lambda: defaultdict(int))
    tunings: int = 0
    tunings_after_freeze: int = 0
    compiles_after_freeze: int = 0
    recompiles: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kernel and argument
    misses: int = 0
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.by_layer = LayerCalls(self.calls)

    def warn(self, message: str) -> None:
        """Log each message once. It is no Python warning, since scripts filter those out, or make them fatal."""
        if not self.strict:
            self.note(message)
            return
        if message not in self.warnings:
            self.warnings.append(message)
        raise StrictError(f"tuned-kernels: {message}")

    def note(self, message: str) -> None:
        """Warn of something that is no fault, so that `strict` does not raise it."""
        if message not in self.warnings:
            self.warnings.append(message)
            log(logging.WARNING, message)


def log(level: int, message: str) -> None:
    if _logger.hasHandlers():
        _logger.log(level, "tuned-kernels: %s", message)
    elif _logger.isEnabledFor(level):
        say(message)


def say(message: str) -> None:
    """Write a line to standard error, wherever the script sends its logs."""
    print(f"tuned-kernels: {message}\n", end="", file=sys.stderr)  # one write, or the ranks' lines interleave


def summarize(error: BaseException) -> str:
    """Return one line of an error, since some run to pages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
