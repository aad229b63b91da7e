import functools
import importlib

import torch
from subject import Subject
from torch import nn

from helpers import randn

WIDTH = 16
HALF = torch.bfloat16


def of_transformers(model, name):
    return lambda: getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)(WIDTH)


def rows(dtype=torch.float32, count=1):
    return lambda: tuple(randn(2, 3, WIDTH, dtype=dtype) for _ in range(count))


RMS = ("torch.nn.functional.rms_norm", "torch.rms_norm")
LAYER = ("torch.nn.functional.layer_norm", "torch.layer_norm")
SUBJECTS = {
    "RMSNorm": Subject("rms_norm", functools.partial(nn.RMSNorm, WIDTH, 0.5), rows(), functions=RMS),
    "RMSNorm in bf16": Subject("rms_norm", functools.partial(nn.RMSNorm, WIDTH, 0.5), rows(HALF), HALF, RMS),
    "LayerNorm": Subject("layer_norm", functools.partial(nn.LayerNorm, WIDTH, 0.5), rows(), functions=LAYER),
    "Llama's norm": Subject("rms_norm", of_transformers("llama", "LlamaRMSNorm"), rows(HALF), HALF, ("torch.rsqrt",)),
    "Gemma's norm": Subject(
        "rms_norm", of_transformers("gemma", "GemmaRMSNorm"), rows(), functions=("torch.rsqrt",), is_routed=False
    ),
    "a gated norm": Subject(
        "gated_rms_norm",
        of_transformers("qwen3_next", "Qwen3NextRMSNormGated"),
        rows(count=2),
        functions=("torch.rsqrt",),
        is_routed=False,
    ),
}
