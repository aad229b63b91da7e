"""The kernels of bags in plain PyTorch: they serve what no kernel takes, and check the tuner's candidates."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.bags import inputs
from tuned_kernels.ops.bags.batches import Bags, Dotted, Listing, Span, Step, key_count, lay_out
from tuned_kernels.ops.bags.groups import Group
from tuned_kernels.ops.bags.keys import BagBackwardKey, BagForwardKey, Pooling
from tuned_kernels.ops.embeddings.reference import embedding_sums


def forward(
    key: BagForwardKey | Group, tables: Sequence[Tensor], batches: Sequence[Bags]
) -> tuple[list[Tensor], Listing]:
    """Return what `BagForward.run` does. A group that has no kernels stands in for the key."""
    outputs = checked_pool(tables, batches, "mean" if key.pooling == "mean" else "sum")
    return outputs, list_ids(tables, batches, key.pooling)


def backward(
    key: BagBackwardKey | Group,
    listing: Listing,
    grads: Sequence[Tensor | None],
    step: Step | None = None,
    dotted: Dotted | None = None,
) -> tuple[Sequence[Tensor | None], Sequence[Tensor] | None, Tensor | None]:
    """Do what `BagBackward.run` does. With no `step`, it uses only operators that autograd can follow."""
    if step:
        for index, (span, grad) in enumerate(zip(listing.spans, grads, strict=True)):
            if grad is not None and span.id_count:
                _update(step, index, span, *_terms(listing, span, grad, key.pooling))
        return step.tables, step.states, None
    table_grads = [
        None
        if grad is None
        else embedding_sums(*_terms(listing, span, grad, key.pooling), span.rows, 0, -1).to(grad.dtype)
        for span, grad in zip(listing.spans, grads, strict=True)
    ]
    return table_grads, None, _dots(listing, *dotted) if dotted else None


def checked_pool(tables: Sequence[Tensor], batches: Sequence[Bags], mode: str) -> list[Tensor]:
    """Values are checked where they exist, and in a compiled or exported graph. Other tracers get no checks."""
    plain = not fallback.call_reason(*tables, *(bags.ids for bags in batches))
    if (plain or torch.compiler.is_compiling()) and not tables[0].is_meta:
        inputs.enforce(inputs.judge(tables, batches), tables, batches)
    return [_pool(table, bags, mode) for table, bags in zip(tables, batches, strict=True)]


def _pool(table: Tensor, bags: Bags, mode: str) -> Tensor:
    if not table.shape[1] or not bags.size:  # PyTorch's CUDA backward faults on a width of 0
        # Nothing to compute, but each operand is owed a gradient. A named dtype keeps autocast off the sums.
        zero = sum(each[:0].sum(dtype=table.dtype) for each in (table, bags.sample_weights) if each is not None)
        return table.new_zeros(bags.size, table.shape[1]) + zero
    offsets, padding = _offsets(bags), None if bags.padding_id < 0 else bags.padding_id
    # Ids after the last bag's end make one more bag: with `include_last_offset`, PyTorch's paths disagree on them.
    pooled = F.embedding_bag(
        bags.ids, table, offsets, mode=mode, per_sample_weights=bags.sample_weights, padding_idx=padding
    )
    return pooled if offsets.shape[0] == bags.size else pooled[:-1].clone()


def _offsets(bags: Bags) -> Tensor:
    if bags.offsets is not None:
        return bags.offsets
    return torch.arange(bags.size, device=bags.ids.device) * (bags.ids.shape[0] // max(bags.size, 1))


def list_ids(tables: Sequence[Tensor], batches: Sequence[Bags], pooling: Pooling) -> Listing:
    spans, keys, owners, scales = lay_out(tables, batches), [], [], []
    for table, bags, span in zip(tables, batches, spans, strict=True):
        ids, exact = bags.ids.long(), torch.promote_types(table.dtype, torch.float32)
        owner = torch.searchsorted(_offsets(bags), torch.arange(span.id_count, device=ids.device), right=True) - 1
        counted = (owner < bags.size) & (ids != bags.padding_id)
        keys.append(span.first_key + torch.where(counted, ids, span.rows))
        owners.append(torch.where(counted, span.first_bag + owner, -1))
        if pooling == "mean":
            sizes = ids.new_zeros(bags.size + 1).index_add_(0, owner, counted.long())[:-1]
            scales.append(1 / sizes.clamp(min=1).to(exact))
        elif bags.sample_weights is not None:
            scales.append(bags.sample_weights.to(exact))
    largest = max(spans[-1].first_key + key_count(spans[-1].rows), spans[-1].bags.stop)
    dtype = torch.int32 if largest < 2**31 else torch.int64
    return Listing(torch.cat(keys).to(dtype), torch.cat(owners).to(dtype), torch.cat(scales) if scales else None, spans)


def _terms(listing: Listing, span: Span, grad: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
    """Return one table's ids and the gradient of each. Those that get none have the id after its last row."""
    bags = (listing.owners[span.ids] - span.first_bag).clamp(min=0)
    terms = grad.to(torch.promote_types(grad.dtype, torch.float32))[bags]
    if listing.scales is not None:
        terms = terms * (listing.scales[span.bags][bags] if pooling == "mean" else listing.scales[span.ids])[:, None]
    return listing.keys[span.ids] - span.first_key, terms


def _dots(listing: Listing, table: Tensor, grad: Tensor) -> Tensor:
    counted = listing.owners >= 0
    products = table[listing.keys * counted].float() * grad[listing.owners * counted].float()
    return torch.where(counted, products.sum(1), 0).to(grad.dtype)


def _update(step: Step, index: int, span: Span, ids: Tensor, terms: Tensor) -> None:
    """Take row-wise Adagrad's step if there are states, and otherwise SGD's, on one table's rows in the batch."""
    table, (rows, places) = step.tables[index], ids.long().unique(return_inverse=True)
    rows = rows[rows < span.rows]
    sums = embedding_sums(places, terms, len(rows), 0, -1)
    if step.states:
        squares = step.states[index][rows] + sums.square().mean(1)
        step.states[index][rows] = squares.to(step.states[index].dtype)
        sums = sums / (squares.sqrt() + step.eps)[:, None]
    exact = table[rows] - step.lr * sums
    table[rows] = (
        _round_at_random(exact, table.dtype, int(step.seed) + 2**20 * index)
        if table.itemsize == 2
        else exact.to(table.dtype)
    )


def _round_at_random(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round to either neighbour, with the chances that keep the expected value. The kernel draws other bits."""
    nearest = exact.to(dtype)
    other = nearest.nextafter(torch.where(exact > nearest, torch.inf, -torch.inf).to(dtype))
    chance = (exact - nearest) / (other.float() - nearest)
    generator = torch.Generator(exact.device).manual_seed(seed)
    draw = torch.rand(exact.shape, generator=generator, dtype=torch.float32, device=exact.device)
    return torch.where(draw < chance, other, nearest)
