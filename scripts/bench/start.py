"""What a job's start costs: `enable()`, the first four steps of Qwen3-0.6B at 2048 tokens, and the freeze among them.

Each run is a new process, and the building of its model is not counted. A cold run has an empty Triton cache and no
table. A warm run has what the cold one left. The processes import PyTorch together, and then take the GPU in turn.
"""

import argparse
import contextlib
import cProfile
import importlib
import multiprocessing
import os
import pstats
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

TOKENS, STEPS = 2048, 4
# The first run reads CUDA's libraries from the disk, which no later one has to, so it is not counted.
RUNS = ("first", "cold", "stock", "warm", "stock", "warm")


def prepare() -> None:
    """Do what a script does with or without the plugin. The parent imports nothing heavy before this has begun."""
    import torch

    importlib.import_module("models")
    importlib.import_module("transformers.models.qwen3.modeling_qwen3")
    torch.zeros(1, device="cuda")


def run(ours: bool, profiled: bool) -> dict[str, Any]:
    import torch

    import models
    import tuned_kernels

    profile, seconds = cProfile.Profile(), []

    @contextlib.contextmanager
    def timed() -> Iterator[None]:
        torch.cuda.synchronize()
        began = time.perf_counter()
        with profile if profiled else contextlib.nullcontext():
            yield
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)

    with timed():
        if ours:
            tuned_kernels.enable(strict=True, fuse_head="always")
    model, ids = models.qwen3(), torch.randint(30000, (1, TOKENS), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    for _ in range(STEPS):
        with timed():
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    if profiled:
        stats = pstats.Stats(profile)
        stats.sort_stats("cumulative").print_stats("tuned_kernels|triton", 30)
        stats.strip_dirs().sort_stats("tottime").print_stats(12)
    row = {"s": sum(seconds), "enable_s": seconds[0], "steps_s": seconds[1:], "loss": loss.item()}
    if ours:
        report = tuned_kernels.report()
        row |= {"freeze_s": report.freeze_s, "keys": len(report.configs), "tunings": report.tunings}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--profile", action="store_true", help="also print where one more warm run spends its time")
    options = parser.parse_args()
    names = [*RUNS, "profiled"] if options.profile else RUNS
    seconds: dict[str, list[float]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", XDG_CACHE_HOME=folder)  # the default table is there
        pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in names]
        preparing = [pool.submit(prepare) for pool in pools]
        from timing import Results

        results, cached = Results(options.output), 0
        for each in preparing:
            each.result()
        for name, pool in zip(names, pools, strict=True):
            with pool:
                row = pool.submit(run, name not in ("first", "stock"), name == "profiled").result()
            before, cached = cached, len(list(Path(folder).rglob("*.cubin")))
            if name in ("cold", "stock", "warm"):
                results.add(run=name, **row, compiles=cached - before)
                seconds[name].append(row["s"])
    stock = statistics.fmean(seconds["stock"])
    results.add(over_stock_s={name: statistics.fmean(seconds[name]) - stock for name in ("cold", "warm")})


if __name__ == "__main__":
    main()
