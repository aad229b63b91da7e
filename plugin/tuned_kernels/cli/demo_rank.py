"""A rank of the demo trains twice, stock and then tuned. Rank 0 prints the progress and all ranks' results."""

import random
import statistics
import sys
import time
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from rich.progress import track

from tuned_kernels import session, startup
from tuned_kernels.reporting.columns import tabulate

STEPS = 10
WARMUP_STEPS = 3

_ON_CPU = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_ON_GPU = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


class Step(NamedTuple):
    tokens: int
    loss: float
    seconds: float


def main(rank: int, world_size: int, gpus: int, folder: str) -> None:
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)
    backend = "nccl" if gpus >= world_size else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
    stock = _train("stock", rank, device)
    startup.enable(warmup_steps=WARMUP_STEPS, table="none")
    tuned = _train("tuned", rank, device)
    results: list[Any] = [None] * world_size
    dist.all_gather_object(results, (str(session.report()), stock, tuned))
    dist.destroy_process_group()
    if rank == 0:
        reports, stock_runs, tuned_runs = zip(*results, strict=True)
        print("", *reports, _losses(stock_runs, tuned_runs), sep="\n\n", end="")
        if gpus:
            print(f"Median step after the warm-up: stock {_median_ms(stock):.1f} ms, tuned {_median_ms(tuned):.1f} ms.")


def _losses(stock_runs: tuple[list[Step], ...], tuned_runs: tuple[list[Step], ...]) -> str:
    columns: dict[str, Any] = {"step": range(1, STEPS + 1)}
    for rank, (stock, tuned) in enumerate(zip(stock_runs, tuned_runs, strict=True)):
        columns |= {
            f"rank {rank} tokens": [step.tokens for step in stock],
            f"stock loss {rank}": [f"{step.loss:.4f}" for step in stock],
            f"tuned loss {rank}": [f"{step.loss:.4f}" for step in tuned],
        }
    return tabulate(list(columns), zip(*columns.values(), strict=True))


def _median_ms(steps: list[Step]) -> float:
    return 1000 * statistics.median(step.seconds for step in steps[WARMUP_STEPS:])


def _train(label: str, rank: int, device: torch.device) -> list[Step]:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    on_gpu = device.type == "cuda"
    torch.manual_seed(0)
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=256, use_cache=False, **(_ON_GPU if on_gpu else _ON_CPU)))
    model = torch.nn.parallel.DistributedDataParallel(model.to(device, torch.bfloat16 if on_gpu else torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4 if on_gpu else 3e-3)

    # Python's own reference manual, a byte to a token.
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    sequences, shortest = (64, 400) if on_gpu else (2, 24)
    draw = random.Random(rank)
    steps = []
    lengths = draw.sample(range(shortest + rank, 3 * shortest, 2), STEPS)  # odd on one rank, even on the other
    for length in track(lengths, label, disable=rank > 0 or not sys.stdout.isatty()):
        starts = [draw.randrange(len(text) - length) for _ in range(sequences)]
        ids = torch.stack([text[start : start + length] for start in starts])
        began = time.perf_counter()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append(Step(ids.numel(), loss.item(), time.perf_counter() - began))
        if rank == 0:
            print(f"{label} step {len(steps)}/{STEPS}: {ids.numel()} tokens, loss {steps[-1].loss:.4f}", flush=True)
    return steps
