"""Another library's autotuned kernel. The stored table knows it by its name and its code, so neither may change."""

import torch
import triton
import triton.language as tl


def double(x, out, count, block: tl.constexpr):
    places = tl.arange(0, block) + tl.program_id(0) * block
    tl.store(out + places, 2 * tl.load(x + places, places < count), places < count)


def run_double(x, timings):
    """Return the result and the block size that ran. The autotuner takes its three timings from `timings`."""
    configs = [triton.Config({"block": block}) for block in (16, 32, 64)]
    kernel = triton.autotune(configs, ["count"], do_bench=lambda call, quantiles: [timings.pop(0)] * 3)(
        triton.jit(double)
    )
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["block"]),)](x, out, len(x))
    return out, kernel.best_config.kwargs["block"]
