"""A step of Megatron's GPT under its DDP, on the local spec: eight micro-batches, with no optimizer.

The fusions that Megatron's command line turns on are on, as far as they run without Apex.
"""

import argparse
import copy
import functools
import gc
import logging
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import tuned_kernels
import turns
from timing import Results, check

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 4, 2048, 16, 128256, 512
MICRO_BATCHES = 8
TOKENS = (512, 4096, 16384)


def make_model(tied: bool, fused_loss: bool = False) -> Any:
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        normalization="RMSNorm",
        qk_layernorm=True,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        transformer_impl="local",
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=fused_loss,
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=True)
    gpt = GPTModel(
        config, spec, VOCABULARY, LENGTH, position_embedding_type="rope", share_embeddings_and_output_weights=tied
    )
    table = gpt.embedding.word_embeddings  # the linear layers would need Apex for this option; the embedding does not
    table.config = copy.copy(config)
    table.config.gradient_accumulation_fusion = True
    return DistributedDataParallel(
        config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), Float16Module(config, gpt.cuda())
    )


def step(model: Any, batches: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(LENGTH, device=batches.device).expand_as(batches[0])
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=batches.device).triu(1)
    model.zero_grad_buffer()
    total = 0
    for ids in batches:
        loss = model(ids, positions, mask, labels=ids.roll(-1, 1)).float().mean()
        loss.backward()
        total += loss.detach()
    model.finish_grad_sync()
    return total / len(batches)


def draw(tokens: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, (MICRO_BATCHES, tokens // LENGTH, LENGTH)).cuda()


def follow(variants: dict[str, tuple[turns.Swaps, Any]], steps: int) -> dict[str, list[float]]:
    """Each variant's losses under SGD on one batch, through the freeze. Their first gradients must agree."""
    losses, batches = {name: [] for name in variants}, draw(TOKENS[1])[:2]
    for turn in range(steps):
        for name, (swaps, model) in variants.items():
            turns.use(swaps)
            losses[name].append(step(model, batches).item())
            for parameter in model.parameters():
                parameter.data.sub_(parameter.main_grad, alpha=0.03)
        tuned_kernels.step()
        if turn == 0:
            for (name, stock), ours in zip(
                variants["stock"][1].named_parameters(), variants["ours"][1].parameters(), strict=True
            ):
                check(name, ours.main_grad, stock.main_grad.double(), 0.05)
    return losses


def measure(results: Results, tied: bool, token_counts: list[int]) -> None:
    stock = {"stock": make_model(tied), "stock with its fused loss": make_model(tied, fused_loss=True)}
    resident = torch.cuda.memory_allocated()
    tuned_kernels.enable(table="none", strict=True)
    ours = make_model(tied)
    variants = {name: (turns.patched("*"), model) for name, model in stock.items()} | {"ours": (turns.patched(), ours)}
    results.add(suite="loss", tied=tied, losses=follow(variants, 6))
    for tokens in token_counts:
        batches = draw(tokens)
        runs = {name: (swaps, functools.partial(step, model, batches)) for name, (swaps, model) in variants.items()}
        row = turns.take(runs, 8 if tokens == TOKENS[0] else 3)  # a step that the host bounds is noisy
        peaks = {name: peak - resident for name, peak in row["peak_bytes"].items()}  # less the other models
        results.add(suite="step", tied=tied, tokens=tokens, **row | {"peak_bytes": peaks})
    report = tuned_kernels.report()
    results.add(suite="calls", tied=tied, calls=report.calls, compiles_after_freeze=report.compiles_after_freeze)
    turns.use(variants["ours"][0])
    tuned_kernels.disable()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS, help="in a micro-batch")
    parser.add_argument("--tables", nargs="+", choices=("untied", "tied"), default=("untied", "tied"))
    arguments = parser.parse_args()
    results = Results(arguments.output)
    logging.getLogger("tuned_kernels").setLevel(logging.WARNING)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    for tables in arguments.tables:
        measure(results, tables == "tied", arguments.tokens)
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
