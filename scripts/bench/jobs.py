"""The training jobs that `steps.py` times."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import models

Batch = dict[str, torch.Tensor]

_IMAGE_TOKENS = 197


def text(tokens: int, longest: int = 2048, ignored: float = 0.0) -> Batch:
    """At least two sequences. The first `ignored` share of each is a prompt, which has no labels."""
    length = min(tokens // 2, longest)
    ids = torch.randint(30000, (tokens // length, length), device="cuda")
    labels = ids.clone()
    labels[:, : int(length * ignored)] = -100
    return {"input_ids": ids, "labels": labels}


def images(tokens: int) -> Batch:
    count = tokens // _IMAGE_TOKENS
    pixels = torch.randn(count, 3, 224, 224, device="cuda", dtype=torch.bfloat16)
    return {"pixel_values": pixels, "labels": torch.randint(1000, (count,), device="cuda")}


@dataclass(frozen=True)
class Job:
    title: str
    build: Callable[..., Any]
    tokens: tuple[int, ...]  # in a step
    draw: Callable[[int], Batch] = text
    autocast: bool = False
    is_gated_decoder: bool = True  # which has a floor, and which Liger patches

    def stepper(self, model: Any, optimizer: torch.optim.Optimizer) -> Callable[[Batch], torch.Tensor]:
        def step(batch: Batch) -> torch.Tensor:
            with torch.autocast("cuda", torch.bfloat16, self.autocast):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step


def adamw(model: Any) -> torch.optim.Optimizer:
    """It does all its work and changes no weight, so that every variant must give the same loss."""
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.0, fused=True)


_short_text = functools.partial(text, longest=512)
JOBS = {
    "qwen3": Job("Qwen3-0.6B", models.qwen3, (512, 2048, 8192, 16384)),
    "llama": Job("Llama-3.2-1B", models.llama, (512, 2048, 16384)),
    "qwen3-8b": Job("12 layers of Qwen3-8B", models.qwen3_8b, (512, 8192)),
    "gemma3": Job("Gemma-3-1B", models.gemma3, (512, 8192)),
    "experts": Job("4 layers of Qwen3-30B-A3B", models.qwen3_moe, (512, 8192)),
    "lora": Job("Llama-3.2-1B, LoRA", models.llama_with_lora, (512, 8192), functools.partial(text, ignored=0.6), True),
    "autocast": Job(
        "Qwen3-0.6B, fp32 weights", functools.partial(models.qwen3, dtype=torch.float32), (512, 8192), autocast=True
    ),
    "gpt2": Job("GPT-2", models.gpt2, (512, 8192), _short_text, is_gated_decoder=False),
    "bert": Job("BERT-base", models.bert, (512, 8192, 32768), _short_text, is_gated_decoder=False),
    "t5": Job("T5-base", models.t5, (512, 8192), _short_text, is_gated_decoder=False),
    "vit": Job("ViT-base", models.vit, tuple(n * _IMAGE_TOKENS for n in (8, 48, 256)), images, is_gated_decoder=False),
}
