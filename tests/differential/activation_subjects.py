import importlib
from types import SimpleNamespace

import torch
from subject import Subject

from helpers import randn

WIDTH = 16
HALF = torch.bfloat16


def mlp(model, name, activation):
    def make():
        module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
        config = SimpleNamespace(hidden_size=WIDTH, intermediate_size=24, hidden_act=activation, mlp_bias=False)
        return getattr(module, name)(config)

    return make


def gelu(name):
    """The plugin looks at Transformers' activations once a model has been imported."""
    return lambda: importlib.import_module("transformers.models.gpt2.modeling_gpt2").ACT2FN[name]


def rows(dtype=torch.float32):
    return lambda: (randn(2, 3, WIDTH, dtype=dtype),)


OP = "gated_activation"
SUBJECTS = {
    "Llama's MLP": Subject(OP, mlp("llama", "LlamaMLP", "silu"), rows(), functions=("torch.nn.functional.silu",)),
    "Phi-3's MLP with GELU in bf16": Subject(OP, mlp("phi3", "Phi3MLP", "gelu_pytorch_tanh"), rows(HALF), HALF),
    "GPT-2's GELU": Subject("gelu", gelu("gelu_new"), rows(), functions=("torch.tanh",), is_routed=False),
    "FastGELU in bf16": Subject("gelu", gelu("gelu_fast"), rows(HALF), HALF, is_routed=False),
}
