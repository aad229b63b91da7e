import functools

import torch
from subject import Subject
from torch import nn

from helpers import DEVICE, randn

FUNCTIONS = ("torch.nn.functional.cross_entropy",)


def rows():
    return randn(3, 11), torch.tensor([4, -100, 10], device=DEVICE)


def sequences():
    """The classes are the second dimension, and adjacent in memory, as in a language model's transposed logits."""
    logits = randn(2, 3, 11, dtype=torch.bfloat16).transpose(1, 2).detach().requires_grad_()
    return logits, torch.tensor([[4, -100, 10], [0, 0, 7]], device=DEVICE)


SUBJECTS = {
    "CrossEntropyLoss": Subject(
        "cross_entropy", functools.partial(nn.CrossEntropyLoss, reduction="sum"), rows, functions=FUNCTIONS
    ),
    "CrossEntropyLoss of sequences": Subject(
        "cross_entropy",
        functools.partial(nn.CrossEntropyLoss, reduction="none", label_smoothing=0.1),
        sequences,
        torch.bfloat16,
    ),
}
