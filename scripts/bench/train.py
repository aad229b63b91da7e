"""A training script that knows nothing of the plugin: Qwen3-0.6B's shape in bf16, another length at every step.

It writes each step's loss and time, and how many kernels Triton has compiled by then. `end_to_end.py` runs it.
"""

import json
import random
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import triton

from models import qwen3

STEPS = 50


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length
    compiled = []
    triton.knobs.compilation.listener = lambda **details: compiled.append(details["src"].name)
    model = qwen3()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    text = torch.tensor(list("".join(topics.values()).encode()), device="cuda")
    draw = random.Random(0)

    def batch(sequences: int, length: int) -> torch.Tensor:
        starts = [draw.randrange(len(text) - length) for _ in range(sequences)]
        return torch.stack([text[start : start + length] for start in starts])

    def train(ids: torch.Tensor) -> dict[str, float]:
        began = time.perf_counter()
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        warm_up.step()
        optimizer.zero_grad()
        return {"tokens": ids.numel(), "loss": loss.item(), "s": time.perf_counter() - began, "compiles": len(compiled)}

    steps = [train(batch(8, length)) for length in draw.sample(range(770, 1280), STEPS)]
    with torch.no_grad():
        model.eval()(batch(3, 2001))
    model.train()(batch(1, 1)).logits.float().sum().backward()
    after_the_rest = len(compiled)
    torch.nn.RMSNorm(320, device="cuda")(torch.randn(2**15, 320, device="cuda"))  # a new width: the count can rise
    Path(sys.argv[1]).write_text(
        json.dumps({"steps": steps, "compiles_at_end": after_the_rest, "compiles_with_new_width": len(compiled)})
    )


if __name__ == "__main__":
    main()
