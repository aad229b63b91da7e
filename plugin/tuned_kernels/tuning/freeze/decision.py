"""Rank 0's part of a freeze: from the ranks' posts to one config for each key."""

import time
from collections.abc import Iterable
from pathlib import Path

from tuned_kernels.reporting.journal import summarize
from tuned_kernels.reporting.ranks import name_ranks
from tuned_kernels.runtime import device as devices
from tuned_kernels.runtime.device import Device
from tuned_kernels.tuning import families, foreign_choices, search, table
from tuned_kernels.tuning.families import Config, Key, Platform
from tuned_kernels.tuning.foreign_choices import ForeignChoice
from tuned_kernels.tuning.freeze.exchange import MOST_KEYS, Outcome, Post, fitting
from tuned_kernels.tuning.signals import Signals
from tuned_kernels.tuning.table import Entry
from tuned_kernels.tuning.tuner import Tuner


def merge(choices: Iterable[Entry]) -> list[Entry]:
    """Keep the first choice for each key; but a key that some rank cannot run goes to PyTorch on all."""
    merged: dict[tuple[Platform, Key], Entry] = {}
    for choice in choices:
        if choice.config is None or (choice.platform, choice.key) not in merged:
            merged[choice.platform, choice.key] = choice
    return list(merged.values())[:MOST_KEYS]


def decide(tuner: Tuner, posts: list[Post | None], budget_s: float, signals: Signals | None = None) -> Outcome:
    present = [post for post in posts if post is not None]
    earlier = [Entry(*place, config) for place, config in tuner.choices.items()]
    choices = merge([*earlier, *(choice for post in present for choice in post.choices)])
    warnings = _disagreements(posts)
    foreign = _merge_foreign(present, warnings)
    # Rank 0 may hold no swapped layer, and still tunes for the others.
    device = (next(iter(tuner.devices()), None) or devices.current()) if choices or foreign else None
    here = [each for each in choices if device and each.platform == families.platform(type(each.key), device)]
    keys = [each.key for each in here if each.config and (each.platform, each.key) not in tuner.choices]
    if any(post.deterministic for post in present):
        found = {key: tuner.config_for(key, device) for key in keys if device}
    else:
        path = table.location(tuner.settings)
        if (keys or foreign) and not (path or tuner.settings.table):
            tuner.journal.warn("there is no home folder for the table, so the next run tunes again: set table")
        saved = tuner.read_table(path, device) if keys or foreign else table.Table()
        found = {key: saved.configs[key] for key in keys if saved and key in saved.configs}
        missing = _costliest_first([key for key in keys if key not in found], present)
        tuned = _tune(tuner, missing, device, time.monotonic() + budget_s, warnings, signals) if device else {}
        if path and saved:
            _save(tuner, path, device, tuned, sorted(set(foreign) - set(saved.foreign), key=repr))
        found |= tuned
    decided = {each: Entry(each.platform, each.key, found[each.key]) for each in here if each.key in found}
    unable = [rank for rank, post in enumerate(posts) if post and any(each.config is None for each in post.choices)]
    if unable and unable[0] != 0:  # each of them has warned in its own log
        tuner.journal.warn(f"{name_ranks(unable)} cannot build a kernel, so PyTorch takes its calls on every rank")
    return Outcome([decided.get(each, each) for each in choices], foreign, warnings)


def _costliest_first(keys: list[Key], posts: list[Post]) -> list[Key]:
    """A key costs what it moves on the rank where that is most, since the others wait for the slowest."""
    costs: dict[Key, int] = {}
    for post in posts:
        for choice, moved in zip(post.choices, post.traffic, strict=False):
            costs[choice.key] = max(moved, costs.get(choice.key, 0))
    return sorted(keys, key=lambda key: -costs.get(key, 0))


def _merge_foreign(posts: list[Post], warnings: list[str]) -> list[ForeignChoice]:
    """Keep the lowest rank's choice for each key."""
    merged = foreign_choices.listed(foreign_choices.grouped(each for post in posts for each in post.foreign))
    kept = fitting(merged)
    if len(kept) < len(merged):
        warnings.append(f"{len(merged) - len(kept)} keys of other libraries' kernels do not fit, and borrow a config")
    return kept


def _disagreements(posts: list[Post | None]) -> list[str]:
    warnings = []
    if missing := [rank for rank, post in enumerate(posts) if post is None]:
        warnings.append(
            f"no keys came from {name_ranks(missing)} in time (late, dead, or with another release or warmup_steps): "
            "keys that only they met keep their defaults"
        )
    if differing := _differing([post.named_table if post else {} for post in posts]):
        warnings.append(
            f"{name_ranks(rank for each in differing.values() for rank in each)} read another table than "
            "the lowest rank, so the warm-up ran on different configs: put the table on shared storage"
        )
    for trait, numbers in _differing([post.traits if post else {} for post in posts]).items():
        first, other = (
            next(post.traits[trait] for post in posts[rank:] if post and trait in post.traits)
            for rank in (0, numbers[0])
        )
        warnings.append(f"the {trait} differs on {name_ranks(numbers)}: {other}, where the lowest rank has {first}")
    return warnings


def _differing(facts: list[dict[str, str]]) -> dict[str, list[int]]:
    """List, for each fact, the ranks that state it otherwise than the first that states it."""
    first: dict[str, str] = {}
    differing: dict[str, list[int]] = {}
    for rank, stated in enumerate(facts):
        for name, value in stated.items():
            if first.setdefault(name, value) != value:
                differing.setdefault(name, []).append(rank)
    return differing


def _tune(
    tuner: Tuner, keys: list[Key], device: Device, deadline: float, warnings: list[str], signals: Signals | None
) -> dict[Key, Config | None]:
    """Return the winners, with None for a key that no config can run. A key that is left out keeps its default."""
    tuned: dict[Key, Config | None] = {}
    problems = []

    def interrupted() -> bool:
        return bool(signals and signals.arrived)

    search.compile_ahead(keys, device, deadline, interrupted)
    for key in keys:
        if interrupted():
            break
        try:
            if config := search.tune(key, device, deadline):
                tuned[key] = config
                tuner.journal.tunings += 1
            else:
                problems.append("tune_budget_s ran out")
        except search.NoCandidateError as error:
            tuned[key] = None
            tuner.journal.warn(f"PyTorch takes the calls of {key}: {error}")
        except Exception as error:
            problems.append(summarize(error))
    if problems and tuner.settings.tune_budget_s:
        warnings.append(f"{len(problems)} of {len(keys)} keys keep their defaults: {problems[0]}")
    return tuned


def _save(
    tuner: Tuner, path: Path, device: Device | None, tuned: dict[Key, Config | None], foreign: list[ForeignChoice]
) -> None:
    configs = {key: config for key, config in tuned.items() if config}
    try:
        if configs or foreign:
            table.add(path, device, configs, foreign)
    except table.TableError as error:
        tuner.journal.warn(f"the table {path} cannot be written, so the next run tunes again: {error}")
