"""The freeze of other libraries' `triton.autotune` kernels.

Triton finds the key and launches the kernel, as ever. The plugin steps in only where Triton's cache has no config for
the key. So a config that another patch has pinned, or has put in that cache, wins, whichever patch came first.
"""

import contextlib
import functools
import hashlib
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import triton

from tuned_kernels.patching.registry import Registry
from tuned_kernels.runtime import device as devices
from tuned_kernels.runtime import triton_internals
from tuned_kernels.tuning.families import Platform
from tuned_kernels.tuning.foreign.state import ForeignTunings
from tuned_kernels.tuning.foreign_choices import ForeignKernel, as_key, as_text, nearest_first

_PATCH = "triton.autotune"
_thread = threading.local()  # its `watched` is the cache of the launch that this thread is in


class _Miss(Exception):
    """Carries the key out of Triton's `run`, before anything is timed."""


class _Cache(dict[Any, Any]):
    """Takes the place of an autotuner's own cache. It reports a miss, and knows where each config came from."""

    def __init__(self, autotuner: Any) -> None:
        super().__init__(autotuner.cache)
        name, code, names = triton_internals.autotuned_source(autotuner)
        source = hashlib.sha256(repr((name, code, names, sorted(map(as_text, autotuner.configs)))).encode())
        self.kernel = ForeignKernel(name, Platform(devices.current_name(), triton.__version__, source.hexdigest()[:16]))
        # The keys that were timed or borrowed here, perhaps before the plugin was on. Others have pinned the rest.
        self.met = set(self) if triton_internals.has_launched(autotuner) else set()
        self.borrowed: set[Any] = set()  # the keys whose config this process has not timed
        self.epoch: object = None  # that of the choices which it is in line with

    def __contains__(self, key: object) -> bool:
        if not (found := dict.__contains__(self, key)) and getattr(_thread, "watched", None) is self:
            raise _Miss(key)
        return found

    def forget_borrowed(self) -> None:
        for key in list(self.borrowed):
            self.pop(key, None)
        self.borrowed.clear()


def register(registry: Registry, current: Callable[[], ForeignTunings], recorder: Callable[[], str | None]) -> None:
    """`recorder` names a library that is recording what Triton's own tuning finds, if one is."""
    registry.register(_PATCH, triton_internals.AUTOTUNER_RUN, functools.partial(_freezing, registry, current, recorder))


def release(tunings: ForeignTunings) -> None:
    """Give each autotuner a plain cache again, of what it has timed itself."""
    for autotuner in list(tunings.autotuners):
        if type(autotuner.cache) is _Cache:
            autotuner.cache.forget_borrowed()
            autotuner.cache = dict(autotuner.cache)


def _freezing(
    registry: Registry,
    current: Callable[[], ForeignTunings],
    recorder: Callable[[], str | None],
    original: Callable[..., Any],
) -> Callable[..., Any]:
    @functools.wraps(original)
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # fla and Megatron wrap `run` too, and then this function cannot be taken out again.
        if len(self.configs) < 2 or type(self.cache) not in (_Cache, dict) or not registry.is_in_force(_PATCH, run):
            return original(self, *args, **kwargs)
        tunings = current()
        if getattr(self.cache, "epoch", None) is not tunings.epoch:
            _bring_up_to_date(tunings, self)
        while True:
            _thread.watched = cache = self.cache
            try:
                return original(self, *args, **kwargs)
            except _Miss as miss:
                (key,) = miss.args
                break
            except triton_internals.BUILD_ERRORS:  # the key may leave out an argument that the config cannot take
                if not cache.borrowed:
                    raise
                cache.forget_borrowed()
            finally:
                _thread.watched = None
        if library := recorder():
            tunings.tuner.journal.note(
                f"{library} is recording its tunings, so other libraries' kernels are not frozen"
            )
            return original(self, *args, **kwargs)
        return _launch_new_key(tunings, key, functools.partial(original, self, *args, **kwargs))

    return run


def _bring_up_to_date(tunings: ForeignTunings, autotuner: Any) -> None:
    """Give the autotuner our kind of cache and, after a freeze, drop what this rank chose for itself."""
    with tunings.lock:
        tunings.autotuners[autotuner], cache = None, autotuner.cache
        if type(cache) is dict:
            cache = autotuner.cache = _Cache(autotuner)
            if not tunings.frozen:
                earlier = {as_key(key): as_text(cache[key]) for key in cache.met}
                tunings.choices.setdefault(cache.kernel, {}).update(earlier)
        if cache.epoch is not tunings.epoch:
            for key, config in list(cache.items()):
                if key in cache.met and tunings.choices.get(cache.kernel, {}).get(as_key(key)) != as_text(config):
                    cache.pop(key, None)
            cache.epoch = tunings.epoch


def _launch_new_key(tunings: ForeignTunings, key: Any, launch: functools.partial[Any]) -> Any:
    """Time a key for which Triton has no config, or give it the table's config or a borrowed one."""
    autotuner, *args = launch.args
    cache, journal, stored_key = autotuner.cache, tunings.tuner.journal, as_key(key)
    allowed = {as_text(each): each for each in triton_internals.allowed_configs(autotuner, args, launch.keywords)}
    known = tunings.choices.get(cache.kernel, {}) if tunings.frozen else tunings.choices.setdefault(cache.kernel, {})
    if tunings.frozen:
        journal.misses += stored_key not in known and key not in cache.met
        if cache.kernel not in tunings.choices and len(allowed) > 1:
            journal.warn(
                f"{cache.kernel.name} was first called after the freeze, so it runs its first config, untuned: "
                "raise warmup_steps, or call it once before the freeze"
            )
    else:
        saved = None if stored_key in known else tunings.saved(cache.kernel, stored_key)
        if saved in allowed:
            known[stored_key] = saved
        elif saved and saved not in map(as_text, autotuner.configs):
            journal.warn(f"the table names a config that {cache.kernel.name} does not have, which is not used")
        can_borrow = not allowed.keys().isdisjoint(list(known.values()))
        if known.get(stored_key) not in allowed and _may_time(tunings, cache.kernel, can_borrow):
            with contextlib.suppress(torch.OutOfMemoryError):  # Triton's timer needs 256 MB, to flush the L2 cache
                return _time(tunings, cache, key, launch)
            journal.warn(f"there is no room on the device to tune {cache.kernel.name}, so it borrows a config")
    preferred = dict.fromkeys([*nearest_first(stored_key, dict(known)), *allowed])
    configs = [allowed[text] for text in preferred if text in allowed]
    if key not in cache.met:
        triton_internals.reset_outputs(autotuner, args, launch.keywords, configs[0])
    return _borrow(cache, key, configs, launch)


def _may_time(tunings: ForeignTunings, kernel: ForeignKernel, can_borrow: bool) -> bool:
    """The budget holds back only a kernel with a tuned config to borrow, since its first one can be very slow."""
    journal, budget_s = tunings.tuner.journal, tunings.tuner.settings.tune_budget_s
    if tunings.tuner.is_deterministic() or not budget_s:
        return False
    if devices.is_capturing():
        journal.warn(f"{kernel.name} met a new key inside a graph capture, so it borrows a config")
        return False
    if can_borrow and tunings.spent_s >= budget_s:
        journal.warn(
            "other libraries' kernels have used up tune_budget_s, so their remaining keys are not tuned: "
            "raise it, or run again with the same table, which goes on from here"
        )
        return False
    return True


def _time(tunings: ForeignTunings, cache: _Cache, key: Any, launch: Callable[[], Any]) -> Any:
    began = time.monotonic()
    try:
        return launch()
    finally:
        tunings.spent_s += time.monotonic() - began
        if winner := cache.get(key):
            cache.met.add(key)
            tunings.choices[cache.kernel][as_key(key)] = as_text(winner)


def _borrow(cache: _Cache, key: Any, configs: list[Any], launch: Callable[[], Any]) -> Any:
    """Launch with the first of these configs that builds. The last one's error is the caller's."""
    cache.met.add(key)
    cache.borrowed.add(key)
    for config in configs[:-1]:
        cache[key] = config
        with contextlib.suppress(*triton_internals.BUILD_ERRORS):
            return launch()
    cache[key] = configs[-1]
    return launch()
