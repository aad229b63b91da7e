"""Models of well-known shapes with random weights, in bf16 on the GPU."""

from typing import Any

import torch
import transformers

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "use_cache": False}


def _on_gpu(model_class: Any, config: Any, dtype: torch.dtype = torch.bfloat16) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return model_class(config).to(dtype).train()


def _decoder(width: int, mlp_width: int, heads: int, key_heads: int, layers: int) -> dict[str, float]:
    return {
        "initializer_range": 0.005,  # or a floor, which has no norms, would overflow
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "num_hidden_layers": layers,
    }


def qwen3(layers: int = 28, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Qwen3-0.6B."""
    config = transformers.Qwen3Config(**_decoder(1024, 3072, 16, 8, layers), tie_word_embeddings=True, **_QWEN3)
    return _on_gpu(transformers.Qwen3ForCausalLM, config, dtype)


def qwen3_8b(layers: int = 12) -> Any:
    config = transformers.Qwen3Config(**_decoder(4096, 12288, 32, 8, layers), **_QWEN3)
    return _on_gpu(transformers.Qwen3ForCausalLM, config)


def qwen3_moe(layers: int = 4) -> Any:
    """Qwen3-30B-A3B."""
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(**_decoder(2048, 6144, 32, 4, layers), **experts, **_QWEN3)
    return _on_gpu(transformers.Qwen3MoeForCausalLM, config)


def llama(layers: int = 16) -> Any:
    """Llama-3.2-1B."""
    shape = _decoder(2048, 8192, 32, 8, layers)
    config = transformers.LlamaConfig(**shape, vocab_size=128256, tie_word_embeddings=True, use_cache=False)
    return _on_gpu(transformers.LlamaForCausalLM, config)


def llama_with_lora(layers: int = 16) -> Any:
    """With checkpointing, and adapters of rank 16 on each linear layer but the head."""
    import peft

    model = llama(layers)
    model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))


def gemma3(layers: int = 26) -> Any:
    """Gemma-3-1B."""
    shape = _decoder(1152, 6912, 4, 1, layers)
    config = transformers.Gemma3TextConfig(**shape, vocab_size=262144, sliding_window=512, use_cache=False)
    return _on_gpu(transformers.Gemma3ForCausalLM, config)


def gpt2(layers: int = 12) -> Any:
    return _on_gpu(transformers.GPT2LMHeadModel, transformers.GPT2Config(n_layer=layers, use_cache=False))


def bert(layers: int = 12) -> Any:
    return _on_gpu(transformers.BertForMaskedLM, transformers.BertConfig(num_hidden_layers=layers))


def t5(layers: int = 12) -> Any:
    """T5-base."""
    shape = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": layers}
    config = transformers.T5Config(**shape, decoder_start_token_id=0, use_cache=False)
    return _on_gpu(transformers.T5ForConditionalGeneration, config)


def vit(layers: int = 12) -> Any:
    """ViT-base, on 1000 classes."""
    config = transformers.ViTConfig(num_hidden_layers=layers, num_labels=1000)
    return _on_gpu(transformers.ViTForImageClassification, config)
