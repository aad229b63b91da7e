"""The freeze: every rank posts its keys, rank 0 tunes them, and all adopt one outcome."""

import hashlib
import time
from collections.abc import Iterable
from importlib import metadata

import msgspec
import triton

from tuned_kernels.journal import StrictError, summarize
from tuned_kernels.tuning import decision, families, foreign_choices, ranks
from tuned_kernels.tuning.exchange import MOST_KEYS, Choice, Exchange, Outcome, Post, fitting
from tuned_kernels.tuning.tuner import Tuner

_LONGEST_MARGIN_S = 30  # for the compile that is under way when the budget ends, the table and the store
_ACKNOWLEDGE_S = 5
_LOCAL_SETTINGS = ("table", "report")  # paths may differ between nodes


def freeze(tuner: Tuner, step: int) -> None:
    """Ends frozen whatever goes wrong, and raises only under `strict`."""
    began = time.monotonic()
    tuner.frozen = False  # what a later freeze compiles is not compiled after it
    foreign = fitting(foreign_choices.listed(tuner.foreign))
    outcome = Outcome([Choice(*place, config) for place, config in tuner.choices.items()], foreign)
    try:
        tuner.build_all()  # first, so that a kernel that only this rank cannot build is known to all
        post = _post(tuner, foreign)
        outcome = Outcome(decision.merge([*outcome.choices, *post.choices]), foreign)
        outcome = _agree(tuner, post, outcome)
    except StrictError:
        raise
    except Exception as error:
        outcome.warnings.append(
            f"the freeze failed, and rank {ranks.position().rank} keeps its configs: {summarize(error)}"
        )
    finally:
        try:
            _adopt(tuner, outcome)
        finally:
            tuner.frozen, tuner.frozen_at_step, tuner.freeze_s = True, step, time.monotonic() - began
    for warning in outcome.warnings:
        tuner.journal.warn(warning)


def _agree(tuner: Tuner, post: Post, no_change: Outcome) -> Outcome:
    position = ranks.position()
    if position.world_size == 1:
        return decision.decide(tuner, [post], tuner.settings.tune_budget_s)
    if not ranks.in_group():
        warning = f"there are {position.world_size} ranks and no process group to agree through, so nothing is tuned"
        return no_change.with_warning(warning)
    return agree_through_store(ranks.membership(), tuner, post, no_change)


def agree_through_store(membership: ranks.Membership, tuner: Tuner, post: Post, no_change: Outcome) -> Outcome:
    position, settings = membership.position, tuner.settings
    patience_s = settings.sync_timeout_s + settings.tune_budget_s
    margin_s = min(2 + patience_s / 2, _LONGEST_MARGIN_S)
    # Some ranks may be waiting in a collective meanwhile, which must not time out.
    share = min(membership.group_timeout_s / 2 / (patience_s + margin_s), 1)
    wait_s = (patience_s + margin_s) * share

    exchange = Exchange(membership, wait_s)
    exchange.post(post)
    outcome = exchange.outcome(0 if position.rank == 0 else wait_s)
    all_came = False
    if outcome is None and position.rank == 0:
        posts = exchange.collect(settings.sync_timeout_s * share)
        all_came = all(posts)
        proposal = no_change.with_warning("rank 0 failed while it tuned, so nothing is tuned")
        try:
            proposal = decision.decide(tuner, posts, settings.tune_budget_s * share)
        finally:
            outcome = exchange.publish(proposal)  # in any case, so that nobody waits in vain
    elif outcome is None:
        warning = f"rank {position.rank} had no table from rank 0 in {wait_s:.0f} s, so nothing is tuned"
        outcome = exchange.publish(no_change.with_warning(warning))
    exchange.acknowledge(_ACKNOWLEDGE_S * share if all_came else 0)
    return outcome


def _post(tuner: Tuner, foreign: list[foreign_choices.ForeignChoice]) -> Post:
    slots = list(tuner.slots.values())[:MOST_KEYS]
    named = {device.name: _digest(tuner.named_table(device).items()) for device in {slot.device for slot in slots}}
    choices = [Choice(families.platform(slot.device), slot.key, slot.config) for slot in slots]
    return Post(choices, named, foreign, _traits(tuner, choices), tuner.is_deterministic())


def _traits(tuner: Tuner, choices: list[Choice]) -> dict[str, str]:
    traits = {"Triton version": triton.__version__}
    for installed in metadata.distributions(name="tuned-kernels"):  # none, if it is only on the path
        traits.setdefault("plugin version", installed.version)
    if choices:
        traits["kernel source"] = choices[0].platform.source
    platforms = [each.platform for each in choices] + [each.platform for each in list(tuner.foreign)]
    if devices := {platform.device for platform in platforms}:
        traits["device"] = ", ".join(sorted(devices))
    for name, value in msgspec.structs.asdict(tuner.settings).items():
        if name not in _LOCAL_SETTINGS:
            traits[f"setting {name}"] = str(value)
    return traits


def _adopt(tuner: Tuner, outcome: Outcome) -> None:
    """Switch to the outcome, and compile all of it: a key that another rank met may come here later."""
    choices = outcome.choices
    tuner.foreign = {kernel: {} for kernel in list(tuner.foreign)} | foreign_choices.grouped(outcome.foreign)
    tuner.foreign_agreed = object()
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
    tuner.digest = _digest([*decision.merge([*choices, *unbuilt]), *outcome.foreign])


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256(b"\n".join(sorted(map(msgspec.json.encode, items)))).hexdigest()[:16]
