import functools

import torch
from subject import Subject
from torch import nn
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama

from helpers import randn

TOKENS, WIDTH = 3, 16
HALF = torch.bfloat16


class Llama(nn.Module):
    def __init__(self, columns=WIDTH):
        super().__init__()
        self.register_buffer("cos", torch.randn(1, TOKENS, columns))
        self.register_buffer("sin", torch.randn(1, TOKENS, columns))

    def forward(self, q, k):
        return modeling_llama.apply_rotary_pos_emb(q, k, self.cos, self.sin)


class Glm(Llama):
    """It turns neighbours, in a part of each head, and its stock code saves copies of the tables."""

    def forward(self, q, k):
        return modeling_glm.apply_rotary_pos_emb(q, k, self.cos, self.sin)


def heads(dtype=torch.float32):
    return lambda: tuple(randn(2, count, TOKENS, WIDTH, dtype=dtype) for count in (4, 2))


FUNCTIONS = ("torch.cat", "transformers.models.llama.modeling_llama.rotate_half")
SUBJECTS = {
    "Llama's rotary": Subject("rotary", Llama, heads(), functions=FUNCTIONS, is_routed=False),
    "GLM's rotary in bf16": Subject(
        "rotary", functools.partial(Glm, WIDTH // 2), heads(HALF), HALF, ("torch.stack",), is_routed=False
    ),
}
