"""The two rounds in which several ranks agree: first on the configs, and then on those that some rank cannot build."""

import contextlib

from msgspec.structs import replace

from tuned_kernels.reporting.journal import StrictError, summarize
from tuned_kernels.reporting.ranks import name_ranks
from tuned_kernels.tuning.freeze import decision
from tuned_kernels.tuning.freeze.exchange import Exchange, Outcome, Post
from tuned_kernels.tuning.freeze.ranks import Membership
from tuned_kernels.tuning.signals import Signals
from tuned_kernels.tuning.table import Entry
from tuned_kernels.tuning.tuner import Tuner

_LONGEST_MARGIN_S = 30  # for the compile that is under way when the budget ends, the table and the store
_LEAVE_S = 5


class Agreement:
    """A rank that is not in the freeze may be waiting in a collective, which must not time out.

    So the first round's waits shrink to fit half of the shortest timeout of any group, and the second's a quarter.
    """

    def __init__(self, membership: Membership, tuner: Tuner, signals: Signals) -> None:
        self._tuner, self._signals = tuner, signals
        self._rank, self._world_size = membership.position()
        self._timeout_s = membership.least_timeout_s()
        patience_s = tuner.settings.sync_timeout_s + tuner.settings.tune_budget_s
        self._margin_s = min(2 + patience_s / 2, _LONGEST_MARGIN_S)
        self._patience_s = patience_s + self._margin_s
        self._wait_s = self._patience_s * self._share(self._timeout_s)
        self._exchange = Exchange(membership, signals, self._wait_s, self._timeout_s)

    def choose(self, post: Post, no_change: Outcome) -> Outcome:
        """Every rank posts its keys, and rank 0 tunes them."""
        exchange, senders = self._exchange, range(1, self._world_size)
        post = replace(post, timeout_s=self._timeout_s)
        exchange.post("keys", post, senders)
        sync_s = self._tuner.settings.sync_timeout_s * self._share(self._timeout_s)
        if self._rank or (posts := exchange.collect("keys", senders, sync_s, no_change)) is None:
            warning = f"rank {self._rank} had no table from rank 0 in {self._wait_s:.0f} s, so nothing is tuned"
            return exchange.outcome("keys", self._wait_s, no_change, warning)
        try:
            proposal = self._decide(posts | {0: post}, no_change)
        except BaseException as error:
            with contextlib.suppress(RuntimeError, TimeoutError):  # so that nobody waits in vain
                stopped = no_change.with_warning(f"rank 0 stopped while it tuned: {summarize(error)}")
                exchange.publish("keys", replace(stopped, interrupted=not isinstance(error, StrictError)))
            raise
        return exchange.publish("keys", replace(proposal, absent=[rank for rank in senders if rank not in posts]))

    def confirm(self, outcome: Outcome, unbuilt: list[Entry]) -> Outcome:
        """Every rank says which of the chosen configs it cannot build, and those keys go to PyTorch on all."""
        if outcome.absent is None:
            return outcome
        exchange, senders = self._exchange, sorted(set(range(1, self._world_size)) - set(outcome.absent))
        wait_s = min(self._tuner.settings.sync_timeout_s + 2 * self._margin_s, self._timeout_s / 4)
        exchange.post("built", Post(unbuilt), senders)
        if self._rank or (posts := exchange.collect("built", senders, wait_s * 3 / 4, Outcome(unbuilt))) is None:
            verdict = exchange.outcome("built", wait_s, Outcome(unbuilt))
        else:
            failed = {rank: post.choices for rank, post in (posts | {0: Post(unbuilt)}).items() if post.choices}
            warning = f"{name_ranks(failed)} cannot build a chosen config, so PyTorch takes its calls on every rank"
            choices = decision.merge(choice for each in failed.values() for choice in each)
            verdict = exchange.publish("built", Outcome(choices, warnings=[warning] if failed else []))
        exchange.leave(senders, min(_LEAVE_S, wait_s))
        choices = decision.merge([*outcome.choices, *verdict.choices])
        return replace(outcome, choices=choices, warnings=outcome.warnings + verdict.warnings)

    def _decide(self, posts: dict[int, Post], no_change: Outcome) -> Outcome:
        """The budget follows the least patient rank, which may be in a group that rank 0 is not in."""
        budget_s = self._tuner.settings.tune_budget_s * self._share(min(each.timeout_s for each in posts.values()))
        try:
            return decision.decide(self._tuner, list(map(posts.get, range(self._world_size))), budget_s, self._signals)
        except StrictError:
            raise
        except Exception as error:
            return no_change.with_warning(f"rank 0 failed while it tuned, so nothing is tuned: {summarize(error)}")

    def _share(self, timeout_s: float) -> float:
        return min(timeout_s / 2 / self._patience_s, 1)
