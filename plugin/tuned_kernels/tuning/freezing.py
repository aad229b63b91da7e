"""The freeze: every rank posts its keys, rank 0 tunes them, and all adopt one outcome."""

import hashlib
import time
from collections.abc import Iterable

import msgspec
import torch

from tuned_kernels.journal import StrictError, summarize
from tuned_kernels.launchers import device as devices
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import Config, Key
from tuned_kernels.tuning import families, ranks, search, table
from tuned_kernels.tuning.exchange import MOST_KEYS, Choice, Exchange, Outcome, Post
from tuned_kernels.tuning.families import Platform
from tuned_kernels.tuning.tuner import Tuner

_LONGEST_MARGIN_S = 30  # for the compile that is under way when the budget ends, the table and the store
_ACKNOWLEDGE_S = 5


def freeze(tuner: Tuner, step: int) -> None:
    """Ends frozen whatever goes wrong, and raises only under `strict`."""
    began = time.monotonic()
    tuner.frozen = False  # what a later freeze compiles is not compiled after it
    outcome = Outcome([Choice(*place, config) for place, config in tuner.choices.items()])
    try:
        tuner.build_all()  # first, so that a kernel that only this rank cannot build is known to all
        post = _post(tuner)
        outcome = Outcome(_merge([*outcome.choices, *post.choices]))
        outcome = _agree(tuner, post, outcome)
    except StrictError:
        raise
    except Exception as error:
        outcome.warnings.append(
            f"the freeze failed, and rank {ranks.position().rank} keeps its configs: {summarize(error)}"
        )
    finally:
        try:
            _adopt(tuner, outcome.choices)
        finally:
            tuner.frozen, tuner.frozen_at_step, tuner.freeze_s = True, step, time.monotonic() - began
    for warning in outcome.warnings:
        tuner.journal.warn(warning)


def _agree(tuner: Tuner, post: Post, no_change: Outcome) -> Outcome:
    position, settings = ranks.position(), tuner.settings
    if position.world_size == 1:
        return _decide(tuner, [post], settings.tune_budget_s)
    if not ranks.in_group():
        warning = f"there are {position.world_size} ranks and no process group to agree through, so nothing is tuned"
        return Outcome(no_change.choices, [warning])
    membership = ranks.membership()
    patience_s = settings.sync_timeout_s + settings.tune_budget_s
    margin_s = min(2 + patience_s / 2, _LONGEST_MARGIN_S)
    # Some ranks may be waiting in a collective meanwhile, which must not time out.
    share = min(membership.group_timeout_s / 2 / (patience_s + margin_s), 1)
    wait_s = (patience_s + margin_s) * share

    exchange = Exchange(membership, wait_s)
    exchange.post(post)
    outcome = exchange.outcome(0 if position.rank == 0 else wait_s)
    if outcome is None and position.rank == 0:
        posts = exchange.collect(settings.sync_timeout_s * share)
        decision = Outcome(no_change.choices, ["rank 0 failed while it tuned, so nothing is tuned"])
        try:
            decision = _decide(tuner, posts, settings.tune_budget_s * share)
        finally:
            outcome = exchange.publish(decision)  # in any case, so that nobody waits in vain
    elif outcome is None:
        warning = f"rank {position.rank} had no table from rank 0 in {wait_s:.0f} s, so nothing is tuned"
        outcome = exchange.publish(Outcome(no_change.choices, [warning]))
    exchange.acknowledge(0 if outcome.warnings else _ACKNOWLEDGE_S * share)
    return outcome


def _post(tuner: Tuner) -> Post:
    slots = list(tuner.slots.values())[:MOST_KEYS]
    named = {device.name: _digest(tuner.named_table(device).items()) for device in {slot.device for slot in slots}}
    return Post([Choice(families.platform(slot.device), slot.key, slot.config) for slot in slots], named)


def _merge(choices: Iterable[Choice]) -> list[Choice]:
    """The first choice for each key; but a key that some rank cannot run goes to PyTorch on all."""
    merged: dict[tuple[Platform, Key], Choice] = {}
    for choice in choices:
        if choice.config is None or (choice.platform, choice.key) not in merged:
            merged[choice.platform, choice.key] = choice
    return list(merged.values())[:MOST_KEYS]


def _decide(tuner: Tuner, posts: list[Post | None], budget_s: float) -> Outcome:
    """Rank 0's part."""
    present = [post for post in posts if post is not None]
    earlier = [Choice(*place, config) for place, config in tuner.choices.items()]
    choices = _merge([*earlier, *(choice for post in present for choice in post.choices)])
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
    if torch.are_deterministic_algorithms_enabled():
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


def _adopt(tuner: Tuner, choices: list[Choice]) -> None:
    """Switch to the outcome, and compile all of it: a key that another rank met may come here later."""
    tuner.choices = {(choice.platform, choice.key): choice.config for choice in choices}
    for device in {slot.device for slot in tuner.slots.values()}:
        for choice in choices:
            if choice.platform == families.platform(device):
                tuner.slot(choice.key, device)
    for slot in list(tuner.slots.values()):
        config = tuner.choices.get(
            (families.platform(slot.device), slot.key), families.candidates(slot.key, slot.device)[0]
        )
        if slot.config is not None and slot.config != config:
            slot.config, slot.launcher = config, None
    tuner.build_all()
    # A rank that cannot build what it adopted no longer agrees with the others, and its digest must show that.
    unbuilt = [
        Choice(families.platform(slot.device), slot.key, None) for slot in tuner.slots.values() if not slot.config
    ]
    tuner.digest = _digest(_merge([*choices, *unbuilt]))


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256(b"\n".join(sorted(map(msgspec.json.encode, items)))).hexdigest()[:16]
