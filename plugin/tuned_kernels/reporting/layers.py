"""Who runs each op of each layer: the calls that were counted, joined with what the patches know of the layers."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from tuned_kernels.reporting.layer_calls import LayerCalls, Outcome
from tuned_kernels.reporting.ranks import list_ranks

OURS, PYTORCH, MIXED, NOT_SEEN = "tuned-kernels", "PyTorch", "mixed", "not seen"

_DRIFT = 0.05  # an evaluation, which recomputes no checkpoint, moves an outcome's share of the calls a little
_INDEX = re.compile(r"(?<![^.])(?:0|[1-9][0-9]*)(?![^.])")


class Claim(NamedTuple):
    """What a look at a layer says about the owner of one of its ops."""

    layer: Any
    op: str
    owner: str
    reason: str  # for another library, how to hand the op to us
    is_certain: bool = False  # if not, it is dropped where the layer has been seen to call us


class LayerRow(TypedDict):
    layer: str
    op: str
    owner: str
    triton: int
    torch: int
    reason: str


class OwnerRow(TypedDict):
    op: str
    owner: str
    layers: int
    reason: str


class Attribution:
    """The calls and the claims of some layers. `names` has the name of each by its id, in the model's order."""

    def __init__(self, names: Mapping[int, str], claims: Iterable[Claim], calls: LayerCalls) -> None:
        self._names, self._calls = names, calls
        self._counts: defaultdict[int, defaultdict[str, Counter[str | None]]] = defaultdict(
            lambda: defaultdict(Counter)
        )
        for layers, (op, reason), count in calls.seen():
            if key := next(filter(names.__contains__, map(id, layers)), None):
                self._counts[key][op][reason] += count
        self._claims = [each for each in claims if each.is_certain or not self._counts.get(id(each.layer))]

    def owners(self) -> list[OwnerRow]:
        """Return what is left to others without a call of ours, so that no count shows it."""
        counts = Counter((each.op, each.owner, each.reason) for each in self._claims if each.owner != NOT_SEEN)
        return [
            {"op": op, "owner": owner, "layers": layers, "reason": reason}
            for (op, owner, reason), layers in sorted(counts.items())
        ]

    def layers(self, ops: Collection[str]) -> list[LayerRow]:
        """Return a row for each op of each layer. `ops` names all that have a kernel."""
        claimed: defaultdict[int, dict[str, Claim]] = defaultdict(dict)
        for claim in self._claims:
            claimed[id(claim.layer)][claim.op] = claim
        # PEFT calls the forward of the model that it wraps, so that model's calls are counted for the wrapper.
        wrapped = {
            (self._names[id(each.layer)].rpartition(".")[0], each.op) for each in self._claims if each.is_certain
        }
        before, after = self._calls.before_and_after()
        rows = []
        for key, name in self._names.items():
            for op, counts in self._counts.get(key, {}).items():
                if op not in claimed[key] and (counts[None] or (name, op) not in wrapped):
                    rows.append(_counted_row(name, op, counts, _of_op(op, before, ops), _of_op(op, after, ops)))
            for _, op, owner, reason, _ in claimed[key].values():
                rows.append(LayerRow(layer=name, op=op, owner=owner, triton=0, torch=0, reason=reason))
        return rows


def _of_op(op: str, calls: Mapping[Outcome, int], ops: Collection[str]) -> Counter[str | None]:
    """A call that matches no formula is counted under a wider name than its op's, as "norm" is for "rms_norm"."""
    counts: Counter[str | None] = Counter()
    for (name, reason), count in calls.items():
        if name == op or (name not in ops and op.endswith(name)):
            counts[reason] += count
    return counts


def _counted_row(
    name: str, op: str, own: Counter[str | None], before: Counter[str | None], after: Counter[str | None]
) -> LayerRow:
    """`before` and `after` count the op's calls in all layers, up to the end of the layer's `own` counts and since."""
    triton, torch = own[None], own.total() - own[None]
    owner = MIXED if triton and torch else OURS if triton else PYTORCH
    reasons = [reason for reason, _ in own.most_common() if reason]
    grown = [
        reason
        for reason, count in after.most_common()
        if not before[reason] or count / after.total() > before[reason] / before.total() + _DRIFT
    ]
    since = f"of the {after.total()} calls of this op since the warm-up, in all layers,"
    if triton and (reason := next(filter(None, grown), None)):
        owner = MIXED if after[None] else PYTORCH
        reasons.append(f"{since} {after[reason]} went to PyTorch: {reason}")
    elif not triton and None in grown:
        reasons.append(f"{since} {after[None]} ran on Triton")
    return LayerRow(layer=name, op=op, owner=owner, triton=triton, torch=torch, reason="; ".join(reasons))


def folded(rows: Iterable[LayerRow]) -> list[tuple[object, ...]]:
    """Return the cells of a table, in which three or more like layers of a list share a row, as "layers.[0-9].mlp"."""
    groups: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
    for row in rows:
        name, *cells = row.values()
        before, *after = _INDEX.split(str(name), maxsplit=1)
        groups[(before, *after), tuple(cells)].append(str(name))
    table: list[tuple[object, ...]] = []
    for (parts, shared), names in groups.items():
        if len(names) > 2:
            numbers = [int(_INDEX.findall(each)[0]) for each in names]
            names = [f"[{list_ranks(numbers)}]".join(parts)]
        table += [(each or "(the model)", *shared) for each in names]
    return table
