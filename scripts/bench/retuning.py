"""Two kernels whose autotune key follows the token count, over steps of changing lengths, with and without the plugin.

One is fla's RMSNorm. The other has the key of MindSpeed's L2Norm, ceil(tokens / 2048), and as many configs.
Each run is a new process with a cold Triton cache, and checks every output against float64.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import tuned_kernels as tk
from timing import Results, check

WIDTH, LONGEST, EPS = 128, 16384, 1e-6
CONFIGS = [triton.Config({"rows": 8 << more}, num_warps=1 << warps) for more in range(5) for warps in range(5)]


@triton.autotune(CONFIGS, key=["width", "blocks"])
@triton.jit(do_not_specialize=["count"])
def unit_rows(
    x: tl.tensor,
    y: tl.tensor,
    count: tl.int32,
    eps: tl.float32,
    width: tl.constexpr,
    blocks: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    places = numbers * width + tl.arange(0, width)[None, :]
    values = tl.load(x + places, numbers < count, 0.0).to(tl.float32)
    tl.store(y + places, values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) + eps), numbers < count)


def l2_norm(x: torch.Tensor) -> torch.Tensor:
    y, count = torch.empty_like(x), len(x)
    unit_rows[lambda meta: (triton.cdiv(count, meta["rows"]),)](x, y, count, EPS, WIDTH, triton.cdiv(count, 2048))
    return y


def run(frozen: bool, steps: int) -> dict[str, Any]:
    from fla.modules import RMSNorm

    tk.enable(table="none", include="triton.autotune" if frozen else ())  # the other run only counts
    draw, layer = random.Random(0), RMSNorm(WIDTH, eps=EPS).to("cuda", torch.bfloat16).requires_grad_(False)
    tokens, seconds = [draw.randint(1, LONGEST) for _ in range(steps)], []
    for count in tokens:
        x = torch.randn(count, WIDTH, device="cuda", dtype=torch.bfloat16)
        torch.cuda.synchronize()
        began = time.perf_counter()
        theirs, mine = layer(x), l2_norm(x)
        tk.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
        check("fla", theirs, F.rms_norm(x.double(), (WIDTH,), eps=EPS), 1e-2)
        check("L2 norm", mine, F.normalize(x.double()), 1e-2)
    report = tk.report().to_dict()
    counts = {name: report[name] for name in ("tunings", "tunings_after_freeze", "compiles_after_freeze", "recompiles")}
    return {"total_s": sum(seconds), **counts, "tokens": tokens, "s": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    results = Results(options.output)
    for label in ("frozen", "stock"):
        with (
            tempfile.TemporaryDirectory() as cache,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            os.environ["TRITON_CACHE_DIR"] = cache
            results.add(run=label, **pool.submit(run, label == "frozen", options.steps).result())


if __name__ == "__main__":
    main()
