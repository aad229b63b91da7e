"""Models in plain PyTorch, with their norms written in the ways that well-known training scripts write them."""

import itertools
import sys
import textwrap
import types

_numbers = itertools.count()

PRELUDE = """
import torch
import torch.nn.functional as F
from torch import nn
"""

NORMS = """
class LayerNorm(nn.Module):  # as in nanoGPT
    def __init__(self, width, bias=False):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.5, 2, width))
        self.bias = nn.Parameter(torch.linspace(-1, 1, width)) if bias else None

    def forward(self, input):
        return F.layer_norm(input, self.weight.shape, self.weight, self.bias, 1e-5)

class RMSNorm(nn.Module):  # as in Llama's reference code
    def __init__(self, width, eps=1e-2):
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.linspace(0.5, 2, width))

    def _norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self._norm(x.float()).type_as(x) * self.weight

class WideLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x.float(), self.normalized_shape, self.weight.float(), self.bias.float(), 0.1).to(x.dtype)

def norm(x):  # as in modded-nanogpt
    return F.rms_norm(x, (x.size(-1),))

class WithHelper(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(norm(x))

class Inline(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(F.rms_norm(x, (x.size(-1),), eps=0.1))
"""

GPT = """
class Block(nn.Module):
    def __init__(self, width, make_norm):
        super().__init__()
        self.ln_1, self.ln_2 = make_norm(width), make_norm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in self.qkv(self.ln_1(x)).chunk(3, -1))
        y = F.scaled_dot_product_attention(norm(q), norm(k), v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))

class GPT(nn.Module):
    def __init__(self, make_norm, width=16, layers=1):
        super().__init__()
        self.wte, self.ln_f = nn.Embedding(50, width), make_norm(width)
        self.h = nn.ModuleList(Block(width, make_norm) for _ in range(layers))

    def forward(self, ids):
        x = self.wte(ids[:, :-1])
        for block in self.h:
            x = block(x)
        return F.cross_entropy(F.linear(self.ln_f(x), self.wte.weight).flatten(0, 1), ids[:, 1:].flatten())
"""


def load(source, folder, monkeypatch, name=None):
    """A new module, so that no earlier test has met its classes. It has a file, which TorchScript needs."""
    module = types.ModuleType(name or f"own_model_{next(_numbers)}")
    path = folder / f"{module.__name__}.py"
    path.write_text(PRELUDE + textwrap.dedent(source))
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module
