"""Fine-tune a pretrained Llama-like model in bf16 with every family on, and see whether its loss follows stock's.

All runs take the same batches of Python's documentation, and their optimizers keep fp32 weights. A bf16 run has a mean
distance from an fp32 run's loss, and the figure is the ratio of our distance to stock's.

There are two fp32 runs. Much of a bf16 run's distance from the plain one comes from rounding the weights, which is the
same with any kernels. The other computes with weights that are rounded likewise, so the distance from it is that of the
arithmetic alone. Each batch is new text and the learning rate is low, so that each step is another sample of the
rounding, and not of how far the runs have drifted apart.
"""

import argparse
import functools
import multiprocessing
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download

import tuned_kernels
from timing import Results

MODEL = "HuggingFaceTB/SmolLM2-135M"
OURS, STOCK, REFERENCES = "bf16, ours", "bf16", ("fp32", "fp32, rounded weights")
RUNS = (*REFERENCES, STOCK, OURS)
OPS = ("embedding", "rms_norm", "rotary", "gated_activation", "linear_cross_entropy")


@dataclass(frozen=True)
class Job:
    model: str  # a folder
    steps: int = 300
    sequences: int = 2
    length: int = 144  # so that the text lasts for all steps
    lr: float = 1e-4
    tune_budget_s: float = 30


def batches(job: Job, tokenizer: Any) -> torch.Tensor:
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # many are under several topics
    ids = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False).input_ids)
    pieces, needed = ids.unfold(0, job.length, job.length), job.steps * job.sequences
    if needed > len(pieces):
        raise ValueError(f"steps is {job.steps}, and the text lasts for {len(pieces) // job.sequences}")
    return pieces[random.Random(0).sample(range(len(pieces)), needed)].view(job.steps, job.sequences, job.length)


def train(job: Job, run: str) -> list[float]:
    import transformers  # only in the runs' processes, since it takes seconds

    transformers.logging.disable_progress_bar()
    if run == OURS:
        settings = {"route": "always", "fuse_head": "always", "tune_budget_s": job.tune_budget_s}
        tuned_kernels.enable(table="none", strict=True, **settings)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float32 if run in REFERENCES else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, use_cache=False)
    weights = list(model.to(device).train().parameters())
    masters = [each.detach().to(torch.float32, copy=True) for each in weights]
    rounded = [torch.empty_like(each, dtype=torch.float32 if run == "fp32" else torch.bfloat16) for each in weights]
    for each in masters:
        each.grad = torch.empty_like(each)
    optimizer = torch.optim.AdamW(masters, job.lr, weight_decay=0.0, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=job.steps // 10)
    losses = []
    for ids in batches(job, transformers.AutoTokenizer.from_pretrained(job.model)).to(device):
        loss = model(ids, labels=ids).loss
        losses.append(loss.detach())
        torch._foreach_copy_([each.grad for each in masters], torch.autograd.grad(loss, weights))
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        warm_up.step()
        with torch.no_grad():
            torch._foreach_copy_(rounded, masters)
            torch._foreach_copy_(weights, rounded)
    if run == OURS:
        check_kernels_ran(job.steps)
    return torch.stack(losses).tolist()


def check_kernels_ran(steps: int) -> None:
    report = tuned_kernels.report()
    for op in OPS:
        if report.calls[op]["triton"] < steps or report.calls[op]["torch"]:
            raise RuntimeError(f"{op} did not run on Triton in each of {steps} steps:\n{report}")


def folder_of(model: str) -> str:
    return model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])


def curves(job: Job) -> dict[str, list[float]]:
    """Each run's losses. The host bounds a step, so the runs go side by side."""
    with ProcessPoolExecutor(len(RUNS), multiprocessing.get_context("spawn")) as pool:
        return dict(zip(RUNS, pool.map(functools.partial(train, job), RUNS), strict=True))


def distance(losses: list[float], exact: list[float]) -> float:
    return statistics.fmean(abs(each - other) for each, other in zip(losses, exact, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=Job.steps)
    parser.add_argument("--lr", type=float, default=Job.lr)
    options = parser.parse_args()
    results, job = Results(options.output), Job(folder_of(options.model), options.steps, lr=options.lr)
    losses = curves(job)
    for run, curve in losses.items():
        results.add(run=run, loss=curve)
    results.add(**asdict(job) | {"model": Path(options.model).name})
    for reference in REFERENCES:
        distances = {run: distance(losses[run], losses[reference]) for run in (STOCK, OURS)}
        results.add(reference=reference, distance=distances, ratio=distances[OURS] / distances[STOCK])


if __name__ == "__main__":
    main()
