"""The model and the data of the two example scripts: a small Qwen3 learns bytes, in samples of many lengths."""

import random
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

PADDING = 0
REAL_LENGTH = 2048


@dataclass
class Task:
    width: int = 32
    longest_sample: int = 24
    lora: bool = False
    real_size: bool = False  # Qwen3-0.6B's shape in bf16, with random weights, and samples of 2048 tokens

    def model(self) -> torch.nn.Module:
        torch.manual_seed(0)
        model = _real_model() if self.real_size else _tiny_model(self.width)
        if not self.lora:
            return model
        import peft

        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["model.norm"])
        )

    def samples(self) -> list[dict[str, list[int]]]:
        text, draw = list(topics["assignment"].encode()), random.Random(0)
        shortest, longest = (REAL_LENGTH, REAL_LENGTH) if self.real_size else (2, self.longest_sample)
        starts = draw.sample(range(len(text) - longest), 256)
        return [{"input_ids": text[start : start + draw.randint(shortest, longest)]} for start in starts]


def _tiny_model(width: int) -> torch.nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": width, "head_dim": width // 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return Qwen3ForCausalLM(
        Qwen3Config(vocab_size=256, num_hidden_layers=1, pad_token_id=PADDING, use_cache=False, **sizes, **heads)
    )


def _real_model() -> torch.nn.Module:
    sizes = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = Qwen3Config(num_hidden_layers=28, tie_word_embeddings=True, use_cache=False, **sizes, **heads)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a GPU draws the weights far sooner
        return Qwen3ForCausalLM(config).to(torch.bfloat16)


def pad_to_longest(samples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in samples], True, PADDING)
    return {"input_ids": ids, "attention_mask": (ids != PADDING).long(), "labels": ids.where(ids != PADDING, -100)}
