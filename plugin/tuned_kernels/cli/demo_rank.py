"""One rank of the demo: the same training twice, stock and then tuned."""

import random
import time
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist

from tuned_kernels import session, startup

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


@dataclass
class Step:
    tokens: int
    loss: float
    seconds: float


@dataclass
class Result:
    rank: int
    stock: list[Step]
    tuned: list[Step]
    report: str


def main(rank: int, world_size: int, gpus: int, folder: str, messages: Any) -> None:
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)
    backend = "nccl" if gpus >= world_size else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
    stock = _train("stock", rank, device, messages)
    startup.enable(warmup_steps=WARMUP_STEPS, table="none")
    tuned = _train("tuned", rank, device, messages)
    messages.put(Result(rank, stock, tuned, str(session.report())))
    dist.destroy_process_group()


def _train(label: str, rank: int, device: torch.device, messages: Any) -> list[Step]:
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
    for length in draw.sample(range(shortest + rank, 3 * shortest, 2), STEPS):  # odd on one rank, even on the other
        starts = [draw.randrange(len(text) - length) for _ in range(sequences)]
        ids = torch.stack([text[start : start + length] for start in starts])
        began = time.perf_counter()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append(Step(ids.numel(), loss.item(), time.perf_counter() - began))
        if rank == 0:
            messages.put(f"{label} step {len(steps)}/{STEPS}: {ids.numel()} tokens, loss {steps[-1].loss:.4f}")
    return steps
