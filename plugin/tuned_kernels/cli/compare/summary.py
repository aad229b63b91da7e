"""The two runs side by side: as a few lines of text, and as JSON."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from tuned_kernels.cli.compare.losses import Verdict, is_finite
from tuned_kernels.cli.compare.messages import Plan, Record
from tuned_kernels.reporting.columns import tabulate


class Run:
    """A job's ranks, summed up. It is as slow as its slowest rank, and needs the memory of its largest."""

    def __init__(self, records: list[Record], timed_steps: int) -> None:
        self.records = records
        self.step_ms = max(statistics.median(each.step_ms[:timed_steps]) for each in records)
        self.peak_bytes = max(each.peak_bytes for each in records)
        # In a pipeline only the last stage has a loss.
        self.with_loss = next((each for each in records if set(each.losses) != {None}), records[0])
        self.reports = [each.report for each in records if each.report]

    def to_dict(self) -> dict[str, Any]:
        fields = ("rank", "device", "step_ms", "peak_bytes", "losses", "report")
        return {
            "step_ms": self.step_ms,
            "peak_bytes": self.peak_bytes,
            "losses": self.with_loss.losses,
            "ranks": [{name: getattr(each, name) for name in fields} for each in self.records],
        }


class Summary:
    def __init__(self, plan: Plan, stock: list[Record], tuned: list[Record], verdict: Verdict) -> None:
        self._plan, self._verdict = plan, verdict
        self._timed_steps = min(len(each.step_ms) for each in (*stock, *tuned))
        self._last_step = plan.warmup_steps + self._timed_steps
        self._stock, self._tuned = Run(stock, self._timed_steps), Run(tuned, self._timed_steps)

    def to_dict(self) -> dict[str, Any]:
        return {
            "stock": self._stock.to_dict(),
            "tuned": self._tuned.to_dict(),
            "warmup_steps": self._plan.warmup_steps,
            "timed_steps": self._timed_steps,
            "precision": self._verdict.precision,
            "losses_agree": self._verdict.agree,
            "notes": list(self._notes()),
        }

    def __str__(self) -> str:
        ranks, first = len(self._stock.records), self._plan.warmup_steps + 1
        steps = f"Steps {first} to {self._last_step}" if first < self._last_step else f"Step {first}"
        device = self._stock.records[0].device or "the CPU"
        return (
            f"{steps} on {device}{f', {ranks} ranks' if ranks > 1 else ''}\n\n"
            + tabulate(("", "stock", "tuned", ""), self._figures())
            + tabulate(("swapped", "calls on our kernels", "left to PyTorch", ""), self._swapped())
            + tabulate(("not swapped", "left to", ""), self._left_to_others())
            + "\n".join([*self._notes(), self._conclusion()])
        )

    def _figures(self) -> Iterator[tuple[str, ...]]:
        stock, tuned = self._stock, self._tuned
        speed = stock.step_ms / tuned.step_ms
        change = f"{speed:.2f} times as fast" if speed >= 1 else f"{1 / speed:.2f} times as slow"
        yield "step time", f"{stock.step_ms:.1f} ms", f"{tuned.step_ms:.1f} ms", change
        growth = round(100 * (tuned.peak_bytes / max(stock.peak_bytes, 1) - 1))
        change = f"{abs(growth)}% {'more' if growth > 0 else 'less'}" if growth else "the same"
        yield "peak memory", _size(stock.peak_bytes), _size(tuned.peak_bytes), change
        for step in (1, self._last_step):
            yield f"loss at step {step}", *(_loss(run.with_loss.losses[step - 1]) for run in (stock, tuned)), ""

    def _swapped(self) -> Iterator[tuple[object, ...]]:
        """The calls of all ranks, with each op's most common fallback reason."""
        reports = self._tuned.reports
        fallbacks = [each for report in reports for each in report["fallbacks"]]
        # A call that matches no formula, such as one of an unknown norm, is only among the fallbacks.
        ops = [op for report in reports for op in report["calls"]] + [each["op"] for each in fallbacks]
        for op in dict.fromkeys(ops):
            ours = sum(report["calls"].get(op, {}).get("triton", 0) for report in reports)
            reasons: Counter[str] = Counter()
            for fallback in (each for each in fallbacks if each["op"] == op):
                reasons[fallback["reason"]] += fallback["calls"]
            if ours or reasons:
                yield op, ours, reasons.total(), max(reasons, key=reasons.__getitem__, default="")

    def _left_to_others(self) -> Iterable[tuple[str, ...]]:
        """The ops of layers that never call us, such as Liger's."""
        rows = (row for report in self._tuned.reports for row in report["owners"])
        return dict.fromkeys((row["op"], row["owner"], row["reason"]) for row in rows)

    def _notes(self) -> Iterator[str]:
        plan, reports = self._plan, self._tuned.reports
        if not any(calls["triton"] for report in reports for calls in report["calls"].values()):
            yield "No layer has run on our kernels."
        elif any(report["backend"] == "interpreter" for report in reports):
            yield "The kernels ran in Triton's interpreter, which shows their results and not their speed."
        if self._timed_steps < plan.timed_steps:
            yield f"The job ended by itself, so {self._timed_steps} of {plan.timed_steps} steps were timed."
        if any((report["frozen_at_step"] or math.inf) > plan.warmup_steps for report in reports):
            yield (
                f"The plugin was not frozen after step {plan.warmup_steps}, so the times include its warm-up. "
                "If the job sets warmup_steps itself, give compare the same --warmup-steps."
            )
        losses = enumerate(self._stock.with_loss.losses, start=1)
        if broken := [step for step, loss in losses if loss is not None and not is_finite(loss)]:
            yield f"The stock run's loss is not finite in {len(broken)} of its steps, first in step {broken[0]}."

    def _conclusion(self) -> str:
        precision, gap = self._verdict
        if gap is None:
            return "The losses were not compared: the job has called backward on no finite scalar."
        allowance = f"rounding in {precision} explains {_percent(gap.allowed)}"
        if self._verdict.agree:
            largest = f"they differ by at most {_percent(gap.difference)}, and {allowance}"
            return f"The losses agree: {largest if gap.difference else 'they are equal'}."
        where = f"At step {gap.step}" + (f" on rank {gap.rank}" if len(self._stock.records) > 1 else "")
        size = f": they differ by {_percent(gap.difference)}, and {allowance}" if is_finite(gap.difference) else ""
        return (
            "FAILED: the losses differ by more than rounding explains.\n"
            f"{where} the stock loss is {_loss(gap.stock)} and the tuned one {_loss(gap.tuned)}{size}.\n"
            "An unseeded job does so too, and so does one that resumes from what the stock run has saved.\n"
            "To check the job alone, compare it again with --exclude '*', which swaps nothing."
        )


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _loss(loss: float | None) -> str:
    return "none" if loss is None else f"{loss:#.6g}"


def _percent(share: float) -> str:
    """Two digits, and no exponent."""
    return format(Decimal(f"{share:.2g}"), "%")
