"""GPU time of the norms, forward and backward, beside a device copy and the peers.

peers   the usual shapes, with the untuned default and every installed peer
widths  real models' widths at 64 MiB
ragged  fp32 LayerNorm at each width from 8170 to 8192
tokens  the frozen config beside every candidate, as the token count grows
"""

import argparse
import functools
import logging
import multiprocessing
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config

import tuned_kernels
from norm_cases import SUITES, Case
from norm_peers import PEERS, PYTORCH
from timing import Results, check, copy_us, gpu_us, sets_for
from tuned_kernels.ops.norms.keys import Norm, NormBackwardKey, NormForwardKey
from tuned_kernels.runtime import device as devices
from tuned_kernels.runtime.build import compile_variant
from tuned_kernels.state import current
from tuned_kernels.tuning import families

torch._functorch.config.donated_buffer = False  # or a compiled backward cannot run twice
torch._functorch.config.enable_autograd_cache = False
torch._inductor.config.compile_threads = 1


class Problem:
    """A case's tensors, in enough copies to outgrow the cache, and its result in float64."""

    def __init__(self, case: Case) -> None:
        parameters = case.parameters()
        self._sets = [([*case.inputs(), *parameters], case.upstream()) for _ in range(sets_for(case.moved_bytes[0]))]
        operands, upstream = self._sets[0]
        wide = [each.detach().double().requires_grad_() for each in operands]
        self._exact = self._results(PYTORCH[case.op], wide, [each.double() for each in upstream])
        self._tolerance = 1e-2 if case.dtype == "bfloat16" else 1e-4

    @staticmethod
    def _results(
        norm: Callable[..., Any], operands: list[torch.Tensor], upstream: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        outputs = norm(*operands)
        y = outputs[0] if isinstance(outputs, tuple) else outputs
        return [y.detach(), *torch.autograd.grad(outputs, operands, upstream)]

    def measure(self, norm: Callable[..., Any]) -> list[float]:
        """Forward and backward microseconds, once the results are known to be right."""
        for index, pair in enumerate(zip(self._results(norm, *self._sets[0]), self._exact, strict=True)):
            check(f"result {index}", *pair, self._tolerance)
        return [self.forward_us(norm), self.backward_us(norm)]

    def forward_us(self, norm: Callable[..., Any]) -> float:
        return gpu_us([functools.partial(norm, *operands) for operands, _ in self._sets])

    def backward_us(self, norm: Callable[..., Any]) -> float:
        grad = functools.partial(torch.autograd.grad, retain_graph=True)
        return gpu_us(
            [functools.partial(grad, norm(*operands), operands, upstream) for operands, upstream in self._sets]
        )


def measure(suite: str, case: Case) -> dict[str, Any]:
    tuned_kernels.disable()
    tuned_kernels.enable(route="always", table="none", include=(), strict=True)
    problem = Problem(case)
    times = {"copy": [copy_us(moved) for moved in case.moved_bytes], "default": problem.measure(case.ours)}
    tuned_kernels.freeze()
    times["ours"] = problem.measure(case.ours)
    row = {"us": times, "configs": [list(each["config"].values())[1:] for each in tuned_kernels.report().configs]}
    if suite == "tokens":
        times["best candidate"] = _best_candidates(problem, case)
    if suite == "peers":
        for name, (package, make) in PEERS.items():
            try:
                if find_spec(package) and (peer := make(case)):
                    times[name] = problem.measure(peer)
            except Exception as error:
                row.setdefault("failed", {})[name] = repr(error)[:200]
    return row


def _best_candidates(problem: Problem, case: Case) -> list[float]:
    best = []
    for time_us, slot in zip((problem.forward_us, problem.backward_us), current().tuner.slots.values(), strict=True):
        times = []
        for config in families.candidates(slot.key, slot.device):
            slot.use(config)
            times.append(time_us(case.ours))
        best.append(min(times))
    return best


def _candidate_jobs(case: Case, device: devices.Device) -> list[tuple[Any, ...]]:
    dtype, kind = case.dtype, case.op if case.op in ("layer", "l2") else "rms"
    fused = {
        "add": {"fusion": "add", "other": dtype, "total": dtype},
        "gated": {"fusion": "gate_after", "other": dtype},
    }
    norm = Norm(
        kind,
        case.width,
        dtype,
        dtype,
        None if kind == "l2" else dtype,
        dtype if kind == "layer" else None,
        **fused.get(case.op, {}),
    )
    keys = (NormForwardKey(norm), NormBackwardKey(norm, kind != "l2", kind == "layer"))
    return [(key, config, device) for key in keys for config in families.candidates(key, device)]


def _fill_triton_cache(job: tuple[Any, ...]) -> None:
    for variant in families.variants(*job):
        compile_variant(variant, job[-1])


def _compile_peers(case: Case) -> None:
    """Fill Triton's cache with the peers' kernels. What they tune here, on a busy GPU, is not kept."""
    os.environ["FLA_CACHE_RESULTS"] = "0"
    with torch._inductor.config.patch(fx_graph_cache=False, autotune_local_cache=False):
        for name in ("torch.compile", "Liger", "fla"):
            package, make = PEERS[name]
            if find_spec(package) and (peer := make(case)):
                torch.autograd.backward(peer(*case.inputs(), *case.parameters()), case.upstream())
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    options = parser.parse_args()
    results = Results(options.output)
    logging.getLogger("tuned_kernels").setLevel(logging.WARNING)
    device = devices.current()
    cases = [(suite, case) for suite in options.suites for case in SUITES[suite]]
    # Thousands of candidates: other processes compile them while this one measures.
    with multiprocessing.get_context("spawn").Pool(max(len(os.sched_getaffinity(0)) - 2, 1), os.nice, (10,)) as pool:
        pool.map_async(_compile_peers, [case for suite, case in reversed(cases) if suite == "peers"], 1).wait()
        compiles = [pool.map_async(_fill_triton_cache, _candidate_jobs(case, device), 1) for _, case in cases]
        for (suite, case), compiled in zip(cases, compiles, strict=True):
            compiled.wait()
            results.add(suite=suite, **vars(case), moved_bytes=case.moved_bytes, **measure(suite, case))


if __name__ == "__main__":
    main()
