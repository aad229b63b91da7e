"""The freeze: every rank posts its keys, rank 0 tunes them, and all adopt one outcome."""

import hashlib
import time
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import NamedTuple

import msgspec
import triton

from tuned_kernels.reporting.journal import StrictError, summarize
from tuned_kernels.tuning import families, foreign_choices
from tuned_kernels.tuning.foreign.state import ForeignTunings
from tuned_kernels.tuning.freeze import decision
from tuned_kernels.tuning.freeze.exchange import MOST_KEYS, Exchange, Outcome, Post, fitting
from tuned_kernels.tuning.freeze.ranks import Membership, in_group
from tuned_kernels.tuning.table import Entry
from tuned_kernels.tuning.tuner import Tuner

_LONGEST_MARGIN_S = 30  # for the compile that is under way when the budget ends, the table and the store
_ACKNOWLEDGE_S = 5
_LOCAL_SETTINGS = ("table", "report")  # paths may differ between nodes


class Freeze(NamedTuple):
    step: int
    seconds: float
    digest: str  # of the configs in force, which is equal on all ranks


def freeze(
    tuner: Tuner, others: ForeignTunings, membership: Membership, step: int, record: Callable[[Freeze], None]
) -> None:
    """Run one freeze. It ends frozen whatever goes wrong, and raises only under `strict`."""
    began = time.monotonic()
    membership.join()  # a script may freeze without `enable()`
    tuner.frozen = False  # what a later freeze compiles is not compiled after it
    foreign = fitting(foreign_choices.listed(others.choices))
    outcome = Outcome([Entry(*place, config) for place, config in tuner.choices.items()], foreign)
    try:
        tuner.build_all()  # first, so that a kernel that only this rank cannot build is known to all
        post = _post(tuner, others, foreign)
        outcome = Outcome(decision.merge([*outcome.choices, *post.choices]), foreign)
        outcome = _agree(membership, tuner, post, outcome)
    except StrictError:
        raise
    except Exception as error:
        outcome.warnings.append(
            f"the freeze failed, and rank {membership.position().rank} keeps its configs: {summarize(error)}"
        )
    finally:
        try:
            others.adopt(outcome.foreign)
            tuner.adopt({(choice.platform, choice.key): choice.config for choice in outcome.choices})
        finally:
            tuner.frozen = True
            record(Freeze(step, time.monotonic() - began, _digest_in_force(tuner, outcome)))
    for warning in outcome.warnings:
        tuner.journal.warn(warning)


def _agree(membership: Membership, tuner: Tuner, post: Post, no_change: Outcome) -> Outcome:
    world_size = membership.position().world_size
    if world_size == 1:
        return decision.decide(tuner, [post], tuner.settings.tune_budget_s)
    if not in_group():
        return no_change.with_warning(
            f"there are {world_size} ranks and no process group to agree through, so nothing is tuned"
        )
    return agree_through_store(membership, tuner, post, no_change)


def agree_through_store(membership: Membership, tuner: Tuner, post: Post, no_change: Outcome) -> Outcome:
    position, settings = membership.position(), tuner.settings
    patience_s = settings.sync_timeout_s + settings.tune_budget_s
    margin_s = min(2 + patience_s / 2, _LONGEST_MARGIN_S)
    # Some ranks may be waiting in a collective meanwhile, which must not time out.
    share = min(membership.store.timeout.total_seconds() / 2 / (patience_s + margin_s), 1)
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


def _post(tuner: Tuner, others: ForeignTunings, foreign: list[foreign_choices.ForeignChoice]) -> Post:
    named = {device.name: _digest(tuner.named_table(device).items()) for device in tuner.devices()}
    choices = _entries(tuner)[:MOST_KEYS]
    return Post(choices, named, foreign, _traits(tuner, others, choices), tuner.is_deterministic())


def _entries(tuner: Tuner) -> list[Entry]:
    return [Entry(slot.platform, slot.key, slot.config) for slot in list(tuner.slots.values())]


def _traits(tuner: Tuner, others: ForeignTunings, choices: list[Entry]) -> dict[str, str]:
    """Return what should be the same on every rank. A rank leaves out what it cannot know."""
    devices = {each.platform.device for each in choices} | {each.platform.device for each in list(others.choices)}
    settings = msgspec.structs.asdict(tuner.settings)
    traits = {
        "Triton version": triton.__version__,
        "plugin version": next((each.version for each in metadata.distributions(name="tuned-kernels")), ""),
        **{f"kernel source of the {families.family_of(each.key).name}": each.platform.source for each in choices},
        "device": ", ".join(sorted(devices)),
        **{f"setting {name}": str(value) for name, value in settings.items() if name not in _LOCAL_SETTINGS},
    }
    return {name: value for name, value in traits.items() if value}


def _digest_in_force(tuner: Tuner, outcome: Outcome) -> str:
    """A rank that cannot build what it adopted no longer agrees with the others, and its digest must show that."""
    unbuilt = [each for each in _entries(tuner) if not each.config]
    return _digest([*decision.merge([*outcome.choices, *unbuilt]), *outcome.foreign])


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256(b"\n".join(sorted(map(msgspec.json.encode, items)))).hexdigest()[:16]
