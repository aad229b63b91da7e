"""The loss in plain PyTorch, which serves what no kernel takes, and checks the tuner's candidates."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.ops.losses import collectives
from tuned_kernels.ops.losses.formula import Formula, refuse_bad_labels

_BLOCK_ELEMENTS = 2**26  # that are widened to fp32 at a time


def loss(formula: Formula, logits: Tensor, target: Tensor) -> Tensor:
    """The whole formula on one rank, in operators that any transform or compiler can follow."""
    assert formula.ignore_index is not None, "Megatron's patch runs Megatron's own code on one rank"
    z, _ = _transform(formula, logits.reshape(-1, logits.shape[-1]))
    labels, log_p = target.reshape(-1).long(), z.log_softmax(-1)
    counted = labels != formula.ignore_index
    losses = F.nll_loss(log_p, labels, ignore_index=formula.ignore_index, reduction="none")
    if smoothing := formula.label_smoothing:
        losses = (1 - smoothing) * losses - smoothing * torch.where(counted, log_p.mean(-1), 0)
    if formula.z_loss:
        losses = losses + formula.z_loss * torch.where(counted, z.logsumexp(-1), 0).square()
    return _reduce(formula, losses.reshape(target.shape), counted)


def forward(
    _: Any, logits: Tensor, target: Tensor, formula: Formula, checksums: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """What `LossForward.run` does, with the same collective. It marks each row as having no checksum."""
    if checksums is not None:
        checksums.fill_(-1)
    classes, labels = logits.shape[-1], target.reshape(-1).long()
    partials = torch.cat([_summarize(formula, *block) for block in _blocks(logits.reshape(-1, classes), labels)])
    tops, totals, picked, sums = (collectives.gather(formula, partials) if len(labels) else partials[None]).unbind(-1)
    top = tops.amax(0)
    log_total = (totals * (tops - top).exp()).sum(0).log()

    all_classes, smoothing, counted = formula.shards * classes, formula.label_smoothing, _counted(formula, labels)
    is_class = (labels >= 0) & (labels < all_classes)
    if formula.ignore_index is not None:
        refuse_bad_labels((is_class | ~counted).all(), labels, formula, all_classes)
    gap = (1 - smoothing) * torch.where(is_class, top - picked.sum(0), 0) + smoothing * (
        top - sums.sum(0) / all_classes
    )
    losses = torch.where(counted, gap + log_total + formula.z_loss * (top + log_total) * (top + log_total), 0)
    moments = torch.where(counted[:, None], torch.stack([top, log_total], -1), 0)
    return _reduce(formula, losses.reshape(target.shape), counted).clone(), moments, counted.sum().clamp(min=1).float()


def backward(
    _: Any, logits: Tensor, target: Tensor, moments: Tensor, upstream: Tensor, formula: Formula, *options: Any
) -> Tensor:
    """What `LossBackward.run` does, in operators that autograd can follow. It overwrites and verifies nothing."""
    upstream = collectives.shared(formula, upstream) if _is_differentiated() else upstream
    rows = (logits.reshape(-1, logits.shape[-1]), target.reshape(-1).long(), moments)
    blocks = _blocks(*rows, upstream.expand(target.shape).reshape(-1))
    return torch.cat([_differentiate(formula, *block) for block in blocks]).reshape(logits.shape)


def _summarize(formula: Formula, logits: Tensor, labels: Tensor) -> Tensor:
    z, _ = _transform(formula, logits)
    top = z.amax(-1).clamp(min=torch.finfo(z.dtype).min)  # a shard's logits may all be -inf
    picked = torch.where(_is_label(formula, logits, labels), z, 0).sum(-1)
    summed = z.sum(-1) if formula.label_smoothing else torch.zeros_like(top)
    return torch.stack([top, (z - top[:, None]).exp().sum(-1), picked, summed], -1)


def _differentiate(formula: Formula, logits: Tensor, labels: Tensor, moments: Tensor, upstream: Tensor) -> Tensor:
    counted = _counted(formula, labels)[:, None]
    z, slope = _transform(formula, torch.where(counted, logits, 0))
    top, log_total = moments[:, :1], moments[:, 1:]
    if _is_differentiated():  # the saved sum does not know that it depends on the logits
        log_total = collectives.summed(formula, (z - top).exp().sum(-1, keepdim=True)).log()
    smoothing, all_classes = formula.label_smoothing, formula.shards * logits.shape[-1]
    shares = _is_label(formula, logits, labels).to(z.dtype) * (1 - smoothing) + smoothing / all_classes
    grad = (z - top - log_total).exp() * (1 + 2 * formula.z_loss * (top + log_total)) - shares
    return (grad * slope * torch.where(counted, upstream[:, None], 0)).to(logits.dtype)


def _transform(formula: Formula, logits: Tensor) -> tuple[Tensor, Tensor | float]:
    """The scaled and capped logits in at least fp32, and their derivative."""
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if formula.softcap is None:
        return z if formula.logit_scale == 1 else z * formula.logit_scale, formula.logit_scale
    tanh = torch.tanh(z * (formula.logit_scale / formula.softcap))
    return formula.softcap * tanh, formula.logit_scale * (1 - tanh * tanh)


def _reduce(formula: Formula, losses: Tensor, counted: Tensor) -> Tensor:
    if formula.reduction == "none":
        return losses
    # With no counted token the mean is NaN, and the mask keeps that out of the gradient.
    total = torch.where(counted.reshape(losses.shape), losses, 0).sum()
    return total / counted.sum() if formula.reduction == "mean" else total


def _counted(formula: Formula, labels: Tensor) -> Tensor:
    return torch.ones_like(labels, dtype=torch.bool) if formula.ignore_index is None else labels != formula.ignore_index


def _is_label(formula: Formula, logits: Tensor, labels: Tensor) -> Tensor:
    classes = logits.shape[-1]
    return torch.arange(classes, device=logits.device) + formula.shard * classes == labels[:, None]


def _is_differentiated() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling()


def _blocks(logits: Tensor, *others: Tensor) -> list[tuple[Tensor, ...]]:
    """The rows of these tensors, a block at a time. A compiler fuses the fp32 copies away, so it gets them whole."""
    if torch.compiler.is_dynamo_compiling():
        return [(logits, *others)]
    rows = max(_BLOCK_ELEMENTS // logits.shape[-1], 1)
    return list(zip(*(each.split(rows) for each in (logits, *others)), strict=True))
