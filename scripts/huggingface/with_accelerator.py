"""An `Accelerator` script that knows nothing of the plugin. It resumes from its output folder's checkpoint, if any.

accelerate launch --config_file configs/accelerate/ddp.yaml scripts/huggingface/with_accelerator.py --output_dir out
"""

import argparse
import itertools
import json
from pathlib import Path

import torch
from accelerate import Accelerator

from tiny_task import Task, pad_to_longest

MICRO_BATCHES = 2


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--max_steps", type=int, default=6)
    parser.add_argument("--lora", action="store_true")
    accelerator = Accelerator(gradient_accumulation_steps=MICRO_BATCHES)
    train(accelerator, parser.parse_args())
    accelerator.free_memory()  # first: torch can deadlock if DDP is the last to hold a gloo group
    accelerator.end_training()


def train(accelerator: Accelerator, options: argparse.Namespace) -> None:
    checkpoint, log = options.output_dir / "checkpoint", options.output_dir / "losses.json"
    task = Task(lora=options.lora)
    model, loader = task.model(), torch.utils.data.DataLoader(task.samples(), 2, collate_fn=pad_to_longest)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2), loader)
    losses = json.loads(log.read_text()) if log.exists() else []
    if losses:
        accelerator.load_state(str(checkpoint))

    for batch in itertools.islice(loader, len(losses), options.max_steps * MICRO_BATCHES):
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())

    accelerator.save_state(str(checkpoint))
    if accelerator.is_main_process:
        log.write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
