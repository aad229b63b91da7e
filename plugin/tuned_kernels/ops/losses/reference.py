"""The loss in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels.ops.losses.formula import Formula


def loss(formula: Formula, logits: Tensor, target: Tensor) -> Tensor:
    z = logits.reshape(-1, logits.shape[-1]).to(torch.promote_types(logits.dtype, torch.float32)) * formula.logit_scale
    if formula.softcap is not None:
        z = formula.softcap * torch.tanh(z / formula.softcap)
    labels = target.reshape(-1).long()
    counted = labels != formula.ignore_index
    losses = F.cross_entropy(
        z, labels, ignore_index=formula.ignore_index, reduction="none", label_smoothing=formula.label_smoothing
    )
    losses = losses + formula.z_loss * torch.where(counted, z.logsumexp(-1) ** 2, 0)
    if formula.reduction == "none":
        return losses.reshape(target.shape)
    return losses.sum() / counted.sum() if formula.reduction == "mean" else losses.sum()
