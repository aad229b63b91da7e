"""Rank 0's part of a freeze: from the ranks' posts to one config for each key."""

import time
from collections.abc import Iterable

import torch

from tuned_kernels.journal import summarize
from tuned_kernels.launchers import device as devices
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import Config, Key
from tuned_kernels.tuning import families, search, table
from tuned_kernels.tuning.exchange import MOST_KEYS, Choice, Outcome, Post
from tuned_kernels.tuning.families import Platform
from tuned_kernels.tuning.tuner import Tuner


def merge(choices: Iterable[Choice]) -> list[Choice]:
    """The first choice for each key; but a key that some rank cannot run goes to PyTorch on all."""
    merged: dict[tuple[Platform, Key], Choice] = {}
    for choice in choices:
        if choice.config is None or (choice.platform, choice.key) not in merged:
            merged[choice.platform, choice.key] = choice
    return list(merged.values())[:MOST_KEYS]


def decide(tuner: Tuner, posts: list[Post | None], budget_s: float) -> Outcome:
    present = [post for post in posts if post is not None]
    earlier = [Choice(*place, config) for place, config in tuner.choices.items()]
    choices = merge([*earlier, *(choice for post in present for choice in post.choices)])
    warnings = _disagreements(posts)
    if choices and (device := _tuning_device(tuner)):
        here = families.platform(device)
        keys = [
            each.key
            for each in choices
            if each.platform == here and each.config and (here, each.key) not in tuner.choices
        ]
        found = _look_up_or_tune(tuner, keys, device, time.monotonic() + budget_s, warnings)
        choices = [
            Choice(here, each.key, found[each.key]) if each.platform == here and each.key in found else each
            for each in choices
        ]
    unable = [rank for rank, post in enumerate(posts) if post and any(each.config is None for each in post.choices)]
    if unable and unable[0] != 0:  # each of them has warned in its own log
        tuner.journal.warn(f"{_name_ranks(unable)} cannot build a kernel, so PyTorch takes its calls on every rank")
    return Outcome(choices, warnings)


def _disagreements(posts: list[Post | None]) -> list[str]:
    warnings = []
    if missing := [rank for rank, post in enumerate(posts) if post is None]:
        warnings.append(
            f"no keys came from {_name_ranks(missing)} in time: keys that only they met keep their defaults"
        )
    first: dict[str, str] = {}
    differing = [
        rank
        for rank, post in enumerate(posts)
        if post and any(first.setdefault(name, digest) != digest for name, digest in post.named_table.items())
    ]
    if differing:
        warnings.append(
            f"{_name_ranks(differing)} read another table than the lowest rank, "
            "so the warm-up ran on different configs: put the table on shared storage"
        )
    return warnings


def _name_ranks(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers[:8]))}{more}"


def _tuning_device(tuner: Tuner) -> Device | None:
    """Rank 0 may hold no swapped layer, and still tunes for the others."""
    return next(iter(tuner.slots.values())).device if tuner.slots else devices.current()


def _look_up_or_tune(
    tuner: Tuner, keys: list[Key], device: Device, deadline: float, warnings: list[str]
) -> dict[Key, Config | None]:
    if tuner.deterministic or torch.are_deterministic_algorithms_enabled():
        return {key: tuner.config_for(key, device) for key in keys}  # a timing differs from run to run
    path = table.location(tuner.settings)
    saved = tuner.read_table(path, device) if keys else {}
    found: dict[Key, Config | None] = {key: saved[key] for key in keys if saved and key in saved}
    tuned: dict[Key, Config] = {}
    problems = []
    for key in (key for key in keys if key not in found):
        try:
            if config := search.tune(key, device, deadline):
                tuned[key] = config
                tuner.journal.tunings += 1
            else:
                problems.append("tune_budget_s ran out")
        except search.NoCandidateError as error:
            found[key] = None
            tuner.journal.warn(f"PyTorch takes the calls of {key}: {error}")
        except Exception as error:
            problems.append(summarize(error))
    if problems and tuner.settings.tune_budget_s:
        warnings.append(f"{len(problems)} of {len(keys)} keys keep their defaults: {problems[0]}")
    if path and tuned and saved is not None:
        try:
            table.add(path, device, tuned)
        except table.TableError as error:
            tuner.journal.warn(f"the table {path} cannot be written, so the next run tunes again: {error}")
    return found | tuned
