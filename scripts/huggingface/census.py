"""Build each causal LM of the installed Transformers tiny, and compare a step under the plugin with a stock step.

python scripts/huggingface/census.py --workers 8                  # every type
python scripts/huggingface/census.py llama gemma2 --verbose       # these types, each with its fallback reasons
python scripts/huggingface/census.py --also fuse_head=always      # one more step of each, under this setting

For each op of the report it prints how many types ran the kernel, and how many of those are wrong. A type is wrong if
its step raises an error, or if its loss or any gradient differs from stock's. The exit status is then 1.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"  # some models fetch kernels or a backbone as they are built

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tuned_kernels as tk
from tuned_kernels.reporting.journal import summarize
from tuned_kernels.settings import Settings
from tuned_kernels.state import restart

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES = 67
TOLERANCE = 2e-4  # of a tensor's largest entry, in fp32
MOST_PARAMETERS = 30_000_000

# A config's field gets the size whose names have it. Fields that are not listed keep their defaults.
_NAMES_BY_SIZE = {
    CLASSES: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab",
    64: "max_position_embeddings n_positions max_seq_len max_target_positions context_length mamba_d_ssm",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner n_inner d_ff dff dim_ff ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size""",
    32: """hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim d_embed word_embed_proj_dim
        lru_width attention_hidden_size input_embedding_size output_embedding_size mm_embed_dim
        hidden_size_global adapter_in_dim""",
    16: """head_dim dim_head d_head d_kv kv_channels global_head_dim swa_head_dim v_head_dim swa_v_head_dim
        kv_lora_rank q_lora_rank o_lora_rank index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size hidden_size_per_layer_input shared_experts_intermediate_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_chunk_size
        chunk_size laurel_rank adapter_rank""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads
        mamba_num_heads""",
    2: """num_attention_heads num_key_value_heads n_head n_heads num_heads num_kv_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads attention_heads
        num_global_key_value_heads swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads num_experts_per_tok moe_topk moe_k top_k_experts
        n_mamba_heads o_groups num_experts_per_token""",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_DEPTHS = "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_blocks depth"
_NEEDED = "num_key_value_heads head_dim num_experts_per_tok n_routed_experts"  # even where the default is None

# What the sizes above do not settle for a type of config.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": 64,
    "attention_head_dim": 32,
}
SPECIAL: dict[str, dict[str, Any]] = {
    "big_bird": {"attention_type": "original_full"},
    "codegen": {"n_head": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [], "kv_source_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


@dataclass
class Outcome:
    model_type: str
    not_built: str | None = None  # why stock Transformers cannot take a step of the tiny model
    wrong: str | None = None
    kernels: set[str] = field(default_factory=set)  # the ops that ran on Triton
    fallbacks: set[tuple[str, str]] = field(default_factory=set)  # op and reason


def tiny_config(default: Any) -> Any:
    """A config of the same class, with small sizes and one layer of each kind."""
    return type(default)(**_tiny_fields(default))


def _tiny_fields(default: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    held = vars(default)
    depth = next((held[name] for name in _DEPTHS.split() if isinstance(held.get(name), int)), 0)
    by_layer = {name: each for name, each in held.items() if isinstance(each, list | tuple) and len(each) == depth > 2}
    kinds = {str([each[layer] for each in by_layer.values()]): layer for layer in reversed(range(depth))}
    kept = sorted(kinds.values())[:4] if len(kinds) > 1 else range(min(depth, 2))
    for name, value in held.items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = _tiny_fields(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif name in by_layer:
            fields[name] = [SIZES.get(name, value[layer]) for layer in kept]
        elif type(value) is int and name in _DEPTHS.split():
            fields[name] = len(kept)
        elif type(value) is int and name in SIZES:
            fields[name] = SIZES[name]
        elif type(value) is int and name.endswith(("token_id", "token_index", "pad_index")) and value >= CLASSES:
            fields[name] = CLASSES - 1
        elif name == "is_decoder" or (name == "use_cache" and value):
            fields[name] = name == "is_decoder"
        elif name in _NEEDED.split() and value is None:
            fields[name] = SIZES[name]
    if "qk_rope_head_dim" in fields:  # such a config works its head's size out
        fields.pop("head_dim", None)
    return fields | SPECIAL.get(default.model_type, {})


def tiny_model(model_type: str) -> Any:
    """In fp32 and in training, with vectors that are not all ones or zeros, as those would hide a wrong formula."""
    config = tiny_config(transformers.CONFIG_MAPPING[model_type]())
    build = functools.partial(transformers.AutoModelForCausalLM.from_config, config, dtype=torch.float32)
    with torch.device("meta"):
        if (count := build().num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = build()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(DEVICE).train()


def step(model: Any) -> dict[str, torch.Tensor | None]:
    """The loss and every gradient."""
    torch.manual_seed(1)  # for dropout too
    ids = torch.randint(4, CLASSES - 1, (2, 8)).to(DEVICE)
    labels = ids.clone()
    labels[0, :3] = -100
    buffers = {name: each.clone() for name, each in model.named_buffers()}
    model.zero_grad()
    loss = model(input_ids=ids, labels=labels).loss
    loss.backward()
    for name, each in model.named_buffers():  # a router may keep running statistics
        if name in buffers and each.shape == buffers[name].shape:
            each.detach().copy_(buffers[name])
    return {"the loss": loss.detach()} | {name: each.grad for name, each in model.named_parameters()}


def difference(results: Mapping[str, torch.Tensor | None], stock: Mapping[str, torch.Tensor | None]) -> str | None:
    # A gradient that cancels to zero, as that of a key's bias does, holds only the rounding of the others.
    floor = 1e-2 * max(each.abs().max().item() for name, each in stock.items() if each is not None and each.ndim)
    for name, expected in stock.items():
        result = results[name]
        if result is None or expected is None:
            if result is not expected:
                return f"{name} has a gradient in only one of the two steps"
        elif (result.dtype, result.shape) != (expected.dtype, expected.shape):
            return f"{name} has another dtype or shape"
        elif not (error := (result - expected).abs().max() / expected.abs().max().clamp(min=floor)) <= TOLERANCE:
            return f"{name} is off by {error:.1e} of its largest entry"
    return None


def examine(model_type: str, settings: Sequence[Mapping[str, str]] = ({},)) -> Outcome:
    """One stock step, and one with the plugin on under each of the settings."""
    outcome = Outcome(model_type)
    try:
        model = tiny_model(model_type)
        stock = step(model)
        if unsteady := difference(step(model), stock):
            raise ValueError(f"two stock steps differ: {unsteady}")
    except Exception as error:
        outcome.not_built = summarize(error)
        return outcome
    for each in settings:
        restart(Settings())  # or the settings of the last step would stay
        tk.enable(**{"route": "always", "table": "none", **each})
        try:
            wrong = difference(step(model), stock)
        except Exception as error:
            wrong = summarize(error)
        report = tk.report()
        tk.disable()
        outcome.wrong = outcome.wrong or wrong
        outcome.kernels |= {op for op, calls in report.calls.items() if calls["triton"]}
        outcome.fallbacks |= {(fallback["op"], fallback["reason"]) for fallback in report.fallbacks}
    return outcome


def _prepare_process() -> None:
    torch.set_num_threads(1)
    if DEVICE == "cpu":
        sys.modules["fla"] = None  # where it is installed, Transformers 5.17 calls its GPU kernels even on a CPU
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")


def _print_outcome(outcome: Outcome, verbose: bool) -> None:
    if outcome.not_built:
        print(f"{outcome.model_type}: not built: {outcome.not_built}")
    elif outcome.wrong:
        print(f"{outcome.model_type}: WRONG: {outcome.wrong}")
    if verbose and not outcome.not_built:
        print(f"{outcome.model_type}: ran {', '.join(sorted(outcome.kernels)) or 'no kernel'}")
        for op, reason in sorted(outcome.fallbacks):
            print(f"    {op} left to PyTorch: {reason}")
    sys.stdout.flush()


def _print_table(outcomes: Sequence[Outcome]) -> None:
    built = [each for each in outcomes if not each.not_built]
    print(f"\nTransformers {transformers.__version__} on {DEVICE}: {len(built)} of {len(outcomes)} types ", end="")
    print(f"take a stock step when built tiny, and {sum(bool(each.wrong) for each in built)} of those are wrong.\n")
    print("| op | types that ran its kernel | wrong |\n|---|---|---|")
    for op in sorted({op for each in built for op in each.kernels}):
        ran = [each for each in built if op in each.kernels]
        print(f"| `{op}` | {len(ran)} | {sum(bool(each.wrong) for each in ran)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="model types, such as qwen3; all of them by default")
    parser.add_argument("--workers", type=int, default=1, help="processes that examine types side by side")
    parser.add_argument("--also", action="append", default=[], metavar="SETTING=VALUE", help="take a step under this")
    parser.add_argument("--verbose", action="store_true", help="print each type's kernels and fallback reasons")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"Transformers {transformers.__version__} has no causal LM of type {', '.join(sorted(unknown))}")
    settings = [{}, *(dict([each.split("=", 1)]) for each in arguments.also)]
    types = arguments.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    outcomes = []
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"), _prepare_process) as pool:
        for outcome in pool.map(functools.partial(examine, settings=settings), types):
            _print_outcome(outcome, arguments.verbose)
            outcomes.append(outcome)
    _print_table(outcomes)
    sys.exit(any(each.wrong for each in outcomes))


if __name__ == "__main__":
    main()
