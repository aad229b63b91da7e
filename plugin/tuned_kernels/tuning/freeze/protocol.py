"""The freeze: every rank posts its keys, rank 0 tunes them, and all adopt one outcome."""

import hashlib
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec
import triton

from tuned_kernels.reporting import provenance
from tuned_kernels.reporting.journal import StrictError, summarize
from tuned_kernels.tuning import families, foreign_choices
from tuned_kernels.tuning.foreign.state import ForeignTunings
from tuned_kernels.tuning.freeze import decision
from tuned_kernels.tuning.freeze.agreement import Agreement
from tuned_kernels.tuning.freeze.exchange import MOST_KEYS, Outcome, Post, fitting
from tuned_kernels.tuning.freeze.ranks import Membership, in_group
from tuned_kernels.tuning.signals import Signals
from tuned_kernels.tuning.table import Entry
from tuned_kernels.tuning.tuner import Tuner

_LOCAL_SETTINGS = ("table", "report")  # paths may differ between nodes


class Freeze(NamedTuple):
    step: int
    seconds: float
    digest: str  # of the configs in force, which is equal on all ranks


def freeze(
    tuner: Tuner, others: ForeignTunings, membership: Membership, step: int, record: Callable[[Freeze], None]
) -> None:
    """Run one freeze. It ends frozen whatever goes wrong, and raises only under `strict` or for a signal's handler."""
    began, (rank, world_size) = time.monotonic(), membership.position()
    tuner.frozen = False  # what a later freeze compiles is not compiled after it
    tuner.traffic.end()
    foreign = fitting(foreign_choices.listed(others.choices))
    outcome = Outcome([Entry(*place, config) for place, config in tuner.choices.items()], foreign)
    with Signals() as signals:
        try:
            membership.join()  # a script may freeze without `enable()`
            tuner.build_all()  # first, so that a kernel that only this rank cannot build is known to all
            post = _post(tuner, others, foreign)
            outcome = Outcome(decision.merge([*outcome.choices, *post.choices]), foreign)
            if world_size == 1:
                outcome = decision.decide(tuner, [post], tuner.settings.tune_budget_s, signals)
                _build(tuner, outcome)
            elif in_group():
                agreement = Agreement(membership, tuner, signals)
                outcome = agreement.choose(post, outcome)
                outcome = agreement.confirm(outcome, _build(tuner, outcome))
            else:
                outcome.warnings.append(
                    f"there are {world_size} ranks and no process group to agree through, so nothing is tuned"
                )
        except StrictError:
            raise
        except Exception as error:
            outcome.warnings.append(f"the freeze failed, and rank {rank} keeps its configs: {summarize(error)}")
        finally:  # nothing compiles here, since a signal's handler may be ending the process
            others.adopt(outcome.foreign)
            tuner.adopt(outcome.choices)
            tuner.frozen = True
            record(Freeze(step, time.monotonic() - began, _digest_in_force(tuner, outcome)))
    if signals.arrived or outcome.interrupted:  # even under `strict`, the job must get to save its work
        for warning in ("a signal cut the freeze short, so keys may keep their defaults", *outcome.warnings):
            tuner.journal.note(warning)
    else:
        for warning in outcome.warnings:
            tuner.journal.warn(warning)


def _build(tuner: Tuner, outcome: Outcome) -> list[Entry]:
    """Adopt and compile the chosen configs. Return the keys whose config this rank cannot build."""
    tuner.adopt(outcome.choices)
    tuner.build_all()
    return [each for each in _entries(tuner) if not each.config and tuner.choices.get((each.platform, each.key))]


def _post(tuner: Tuner, others: ForeignTunings, foreign: list[foreign_choices.ForeignChoice]) -> Post:
    named = {device.name: _digest(tuner.named_table(device).items()) for device in tuner.devices()}
    choices = _entries(tuner)[:MOST_KEYS]
    traffic = [tuner.traffic.bytes[each.key] for each in choices]
    return Post(choices, named, foreign, _traits(tuner, others, choices), tuner.is_deterministic(), traffic=traffic)


def _entries(tuner: Tuner) -> list[Entry]:
    return [Entry(slot.platform, slot.key, slot.config) for slot in list(tuner.slots.values())]


def _traits(tuner: Tuner, others: ForeignTunings, choices: list[Entry]) -> dict[str, str]:
    """Return what should be the same on every rank. A rank leaves out what it cannot know."""
    devices = {each.platform.device for each in choices} | {each.platform.device for each in list(others.choices)}
    settings = msgspec.structs.asdict(tuner.settings)
    traits = {
        "Triton version": triton.__version__,
        "plugin version": provenance.version("tuned-kernels") or "",
        **{f"kernel source of the {families.family_of(each.key).name}": each.platform.source for each in choices},
        "device": ", ".join(sorted(devices)),
        **{f"setting {name}": str(value) for name, value in settings.items() if name not in _LOCAL_SETTINGS},
    }
    return {name: value for name, value in traits.items() if value}


def _digest_in_force(tuner: Tuner, outcome: Outcome) -> str:
    """A rank that came too late to say that it cannot build a config differs, and its digest must show that."""
    unbuilt = [each for each in _entries(tuner) if not each.config]
    return _digest([*decision.merge([*outcome.choices, *unbuilt]), *outcome.foreign])


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256(b"\n".join(sorted(map(msgspec.json.encode, items)))).hexdigest()[:16]
