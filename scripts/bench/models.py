"""Models of well-known shapes with random weights, in bf16 on the GPU."""

from typing import Any

import torch
import transformers

# cuDNN's attention builds a plan for each new length, which would drown what is measured.
torch.backends.cuda.enable_cudnn_sdp(False)


def _on_gpu(model_class: Any, config: Any) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return model_class(config).to(torch.bfloat16).train()


def qwen3(layers: int = 28) -> torch.nn.Module:
    """Qwen3-0.6B."""
    shape = {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    }
    config = transformers.Qwen3Config(
        vocab_size=151936, num_hidden_layers=layers, tie_word_embeddings=True, use_cache=False, **shape
    )
    return _on_gpu(transformers.Qwen3ForCausalLM, config)


def bert() -> torch.nn.Module:
    return _on_gpu(transformers.BertForMaskedLM, transformers.BertConfig())


def gpt2() -> torch.nn.Module:
    return _on_gpu(transformers.GPT2LMHeadModel, transformers.GPT2Config(use_cache=False))
