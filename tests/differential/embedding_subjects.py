import functools

import torch
from subject import Subject
from torch import nn

from helpers import DEVICE


def ids():
    return (torch.tensor([[1, 4, 4], [0, 8, 1]], device=DEVICE),)


SUBJECTS = {
    "Embedding": Subject(
        "embedding",
        functools.partial(nn.Embedding, 9, 16, padding_idx=0),
        ids,
        functions=("torch.nn.functional.embedding", "torch.embedding"),
    ),
    "EmbeddingBag": Subject(
        "embedding_bag",
        functools.partial(nn.EmbeddingBag, 9, 16),
        ids,
        functions=("torch.nn.functional.embedding_bag", "torch.embedding_bag"),
    ),
}
