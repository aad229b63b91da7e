"""The model and the data of the two example scripts: a small Qwen3 learns bytes, in samples of many lengths."""

import random
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

PADDING = 0


@dataclass
class Task:
    width: int = 32
    longest_sample: int = 24
    lora: bool = False

    def model(self) -> torch.nn.Module:
        torch.manual_seed(0)
        sizes = {"hidden_size": self.width, "intermediate_size": self.width, "head_dim": self.width // 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        model = Qwen3ForCausalLM(
            Qwen3Config(vocab_size=256, num_hidden_layers=1, pad_token_id=PADDING, use_cache=False, **sizes, **heads)
        )
        if not self.lora:
            return model
        import peft

        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["model.norm"])
        )

    def samples(self) -> list[dict[str, list[int]]]:
        text, draw = list(topics["assignment"].encode()), random.Random(0)
        starts = draw.sample(range(len(text) - self.longest_sample), 256)
        return [{"input_ids": text[start : start + draw.randint(2, self.longest_sample)]} for start in starts]


def pad_to_longest(samples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in samples], True, PADDING)
    return {"input_ids": ids, "attention_mask": (ids != PADDING).long(), "labels": ids.where(ids != PADDING, -100)}
