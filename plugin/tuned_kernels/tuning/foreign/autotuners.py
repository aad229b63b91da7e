"""The freeze of other libraries' `triton.autotune` kernels.

Triton finds the key and launches the kernel, as ever. The plugin steps in only where Triton's cache has no config for
the key. So a config that another patch has pinned, or has put in that cache, wins, whichever patch came first.
"""

import contextlib
import functools
import hashlib
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import triton

from tuned_kernels.patching.registry import Registry
from tuned_kernels.runtime import device as devices
from tuned_kernels.runtime import triton_internals
from tuned_kernels.tuning import foreign_choices
from tuned_kernels.tuning.families import Platform
from tuned_kernels.tuning.foreign.state import ForeignTunings
from tuned_kernels.tuning.foreign_choices import ForeignKernel, as_key, as_text

_PATCH = "triton.autotune"


class _Miss(Exception):
    """Carries the key out of Triton's `run`, before anything is timed."""


class _Thread(threading.local):
    watched: "_Cache | None" = None


class _Cache(dict[Any, Any]):
    """In place of an autotuner's own."""

    def __contains__(self, key: object) -> bool:
        if dict.__contains__(self, key):
            return True
        if _thread.watched is self:
            raise _Miss(key)
        return False


@dataclass
class _Guest:
    """One autotuner, as the plugin knows it."""

    kernel: ForeignKernel
    cache: _Cache
    met: set[Any]  # the keys whose config was timed or borrowed here, and not pinned by another library
    unproven: set[Any] = field(default_factory=set)  # those in its cache whose config this process has not timed
    agreed: object = None  # the outcome that its cache has been brought in line with

    def forget_unproven(self) -> None:
        for key in list(self.unproven):
            self.cache.pop(key, None)
        self.unproven.clear()


_thread = _Thread()
_lock = threading.Lock()  # never held during a launch, where fla takes a lock of its own
_guests: weakref.WeakKeyDictionary[Any, _Guest] = weakref.WeakKeyDictionary()


def register(registry: Registry, current: Callable[[], ForeignTunings]) -> None:
    registry.register(_PATCH, triton_internals.AUTOTUNER_RUN, functools.partial(_freezing, registry, current))


def release() -> None:
    """Give each autotuner a plain cache again, of what it has timed itself."""
    for autotuner, guest in list(_guests.items()):
        guest.forget_unproven()
        if autotuner.cache is guest.cache:
            autotuner.cache = dict(guest.cache)
    _guests.clear()


def _freezing(
    registry: Registry, current: Callable[[], ForeignTunings], original: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(original)
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # fla and Megatron wrap `run` too, and then this function cannot be taken out again.
        if len(self.configs) < 2 or type(self.cache) not in (_Cache, dict) or not registry.is_in_force(_PATCH, run):
            return original(self, *args, **kwargs)
        tunings, guest = current(), _guests.get(self)
        if guest is None or guest.cache is not self.cache or guest.agreed is not tunings.agreed:
            guest = _bring_up_to_date(tunings, self)
        while True:
            _thread.watched = guest.cache
            try:
                return original(self, *args, **kwargs)
            except _Miss as miss:
                (key,) = miss.args
                break
            except triton_internals.BUILD_ERRORS:  # the key may leave out an argument that the config cannot take
                if not guest.unproven:
                    raise
                guest.forget_unproven()
            finally:
                _thread.watched = None
        return _NewKey(tunings, guest, key, self, args, kwargs).serve(original)

    return run


def _bring_up_to_date(tunings: ForeignTunings, autotuner: Any) -> _Guest:
    with _lock:
        guest = _guests.get(autotuner)
        if guest is None or guest.cache is not autotuner.cache:
            guest = _guests[autotuner] = _admit(tunings, autotuner)
        if guest.agreed is not tunings.agreed:
            _fall_in_line(tunings, guest)
        return guest


def _admit(tunings: ForeignTunings, autotuner: Any) -> _Guest:
    name, code, names = triton_internals.autotuned_source(autotuner)
    source = hashlib.sha256(repr((name, code, names, sorted(map(as_text, autotuner.configs)))).encode())
    kernel = ForeignKernel(name, Platform(devices.current_name(), triton.__version__, source.hexdigest()[:16]))
    autotuner.cache = _Cache(autotuner.cache)
    # It may have tuned before the plugin was on. Before its first launch, its cache holds only what others have pinned.
    earlier = dict(autotuner.cache) if triton_internals.has_launched(autotuner) else {}
    if tunings.agreed is None:
        tunings.choices.setdefault(kernel, {}).update({as_key(key): as_text(each) for key, each in earlier.items()})
    return _Guest(kernel, autotuner.cache, set(earlier))


def _fall_in_line(tunings: ForeignTunings, guest: _Guest) -> None:
    """After a freeze, drop what this rank chose for itself."""
    agreed = tunings.choices.get(guest.kernel, {})
    for key, config in list(guest.cache.items()):
        if key in guest.met and agreed.get(as_key(key)) != as_text(config):
            guest.cache.pop(key, None)
    guest.agreed = tunings.agreed


@dataclass
class _NewKey:
    """A launch for whose key Triton has no config."""

    tunings: ForeignTunings
    guest: _Guest
    key: Any
    autotuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def serve(self, run: Callable[..., Any]) -> Any:
        tunings, kernel, key = self.tunings, self.guest.kernel, as_key(self.key)
        launch = functools.partial(run, self.autotuner, *self.args, **self.kwargs)
        allowed = {
            as_text(each): each for each in triton_internals.allowed_configs(self.autotuner, self.args, self.kwargs)
        }
        known = tunings.choices.get(kernel, {})
        if tunings.agreed is not None:
            tunings.tuner.journal.misses += key not in known and self.key not in self.guest.met
            if kernel not in tunings.choices and len(allowed) > 1:
                tunings.tuner.journal.warn(
                    f"{kernel.name} was first called after the freeze, so it runs its first config, untuned: "
                    "raise warmup_steps, or call it once before the freeze"
                )
        elif key not in known and (saved := self._saved(allowed)):
            known[key] = saved
        elif known.get(key) not in allowed and self._may_time():
            return self._time(launch)
        preferred = [*foreign_choices.nearest_first(key, dict(known)), *allowed]
        return self._borrow(launch, [allowed[text] for text in dict.fromkeys(preferred) if text in allowed])

    def _saved(self, allowed: dict[str, Any]) -> str | None:
        kernel = self.guest.kernel
        saved = self.tunings.saved().get(kernel, {}).get(as_key(self.key))
        if saved and saved not in {*allowed, *map(as_text, self.autotuner.configs)}:
            self.tunings.tuner.journal.warn(
                f"the table names a config that {kernel.name} does not have, which is not used"
            )
        return saved if saved in allowed else None

    def _may_time(self) -> bool:
        tunings = self.tunings
        if tunings.tuner.is_deterministic() or not tunings.tuner.settings.tune_budget_s:
            return False
        if tunings.spent_s >= tunings.tuner.settings.tune_budget_s:
            tunings.tuner.journal.warn(
                "other libraries' kernels have used up tune_budget_s, so their remaining keys are not tuned: "
                "raise it, or run again with the same table, which goes on from here"
            )
            return False
        return True

    def _time(self, launch: Callable[[], Any]) -> Any:
        self.guest.met.add(self.key)
        began = time.monotonic()
        try:
            result = launch()
        finally:
            self.tunings.spent_s += time.monotonic() - began
        if winner := self.guest.cache.get(self.key):
            self.tunings.choices[self.guest.kernel][as_key(self.key)] = as_text(winner)
        return result

    def _borrow(self, launch: Callable[[], Any], configs: list[Any]) -> Any:
        """Launch the first of these that builds."""
        guest = self.guest
        if self.key not in guest.met:
            triton_internals.reset_outputs(self.autotuner, self.args, self.kwargs, configs[0])
            guest.met.add(self.key)
        guest.unproven.add(self.key)
        for config in configs[:-1]:
            guest.cache[self.key] = config
            with contextlib.suppress(*triton_internals.BUILD_ERRORS):
                return launch()
        guest.cache[self.key] = configs[-1]
        return launch()
