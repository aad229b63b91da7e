"""GPU time of rotary and of the gated activations, forward and backward, beside a device copy and the peers.

rotary       real models' heads, beside Transformers, Liger and torch.compile
activations  real models' widths, beside PyTorch, Liger and torch.compile
forms        the other forms of both ops, beside the copy alone
"""

import argparse
import functools
import logging
import multiprocessing
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor

import tuned_kernels
from timing import Results, check, copy_us, gpu_us, sets_for
from tuned_kernels import ops

torch._functorch.config.donated_buffer = False  # or a compiled backward cannot run twice
torch._functorch.config.enable_autograd_cache = False
torch._inductor.config.compile_threads = 1
torch._inductor.config.autotune_local_cache = False  # so that it tunes on an idle GPU, just before it is timed

Function = Callable[..., Any]
_BATCH = 4
_ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@dataclass(frozen=True)
class Rotary:
    """Transposed views of two projections, as in Transformers. `mib` is the least size of both together."""

    q_heads: int
    k_heads: int
    width: int
    mib: int = 64
    dtype: str = "bfloat16"
    turned: int | None = None
    interleaved: bool = False
    per_sample: bool = False

    @property
    def length(self) -> int:
        return -(-self.mib * 2**20 // (_BATCH * self._token_bytes))

    @property
    def _token_bytes(self) -> int:
        return (self.q_heads + self.k_heads) * self.width * getattr(torch, self.dtype).itemsize

    @property
    def moved_bytes(self) -> list[int]:
        """The angles are not counted."""
        return [2 * _BATCH * self.length * self._token_bytes] * 2

    def upstream(self) -> list[Tensor]:
        shapes = [(_BATCH, self.length, heads, self.width) for heads in (self.q_heads, self.k_heads)]
        return [_normal(self.dtype, *shape).transpose(1, 2) for shape in shapes]

    def operands(self) -> list[Tensor]:
        half = 6 * torch.rand(_BATCH if self.per_sample else 1, self.length, (self.turned or self.width) // 2)
        angles = (half.repeat_interleave(2, -1) if self.interleaved else half.repeat(1, 1, 2)).cuda()
        tables = [table.to(getattr(torch, self.dtype)) for table in (angles.cos(), angles.sin())]
        return [*(each.requires_grad_() for each in self.upstream()), *tables]

    def ours(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return ops.rotary(q, k, cos[:, None], sin[:, None], interleaved=self.interleaved)

    def formula(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        def turn(x: Tensor, rest: Tensor) -> Tensor:
            a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
            turned = torch.stack((-b, a), -1 if self.interleaved else -2).flatten(-2)
            return torch.cat((x * cos[:, None] + turned * sin[:, None], rest), -1)

        return tuple(turn(*x.tensor_split([cos.shape[-1]], -1)) for x in (q, k))

    def peers(self) -> dict[str, Function]:
        from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

        peers = {"stock": apply_rotary_pos_emb, "torch.compile": torch.compile(apply_rotary_pos_emb)}
        if find_spec("liger_kernel"):
            from liger_kernel.ops import LigerRopeFunction

            peers["Liger"] = LigerRopeFunction.apply
        return peers


@dataclass(frozen=True)
class Gated:
    """`mib` is the least size of gate and up together."""

    activation: str
    width: int
    mib: int = 64
    dtype: str = "bfloat16"
    packed: bool = False

    @property
    def rows(self) -> int:
        return -(-self.mib * 2**20 // (2 * self.width * getattr(torch, self.dtype).itemsize))

    @property
    def moved_bytes(self) -> list[int]:
        return [tensors * self.rows * self.width * getattr(torch, self.dtype).itemsize for tensors in (3, 5)]

    def upstream(self) -> list[Tensor]:
        return [_normal(self.dtype, self.rows, self.width)]

    def operands(self) -> list[Tensor]:
        widths = [2 * self.width] if self.packed else [self.width] * 2
        return [_normal(self.dtype, self.rows, width).requires_grad_() for width in widths]

    def ours(self, *operands: Tensor) -> Tensor:
        return ops.gated_activation(*operands, activation=self.activation)

    def formula(self, *operands: Tensor) -> Tensor:
        gate, up = operands[0].chunk(2, -1) if self.packed else operands
        return _ACTIVATIONS[self.activation](gate) * up

    def peers(self) -> dict[str, Function]:
        peers = {"stock": self.formula, "torch.compile": torch.compile(self.formula)}
        if find_spec("liger_kernel") and self.activation in ("silu", "gelu_tanh") and not self.packed:
            from liger_kernel.ops import LigerGELUMulFunction, LigerSiLUMulFunction

            peers["Liger"] = (LigerSiLUMulFunction if self.activation == "silu" else LigerGELUMulFunction).apply
        return peers


Case = Rotary | Gated
SUITES: dict[str, list[Case]] = {
    "rotary": [
        *(Rotary(32, 8, width) for width in (64, 80, 96, 128)),
        Rotary(16, 8, 256),
        Rotary(28, 4, 128),
        Rotary(32, 8, 128, mib=512),
    ],
    "activations": [
        *(Gated(activation, 14336) for activation in _ACTIVATIONS),
        Gated("silu", 3072),
        Gated("silu", 768, packed=True),
        Gated("silu", 14336, mib=896),
    ],
    "forms": [
        Rotary(32, 8, 128, dtype="float32"),
        Rotary(32, 8, 128, dtype="float16"),
        Rotary(32, 8, 128, per_sample=True),
        Rotary(32, 8, 128, interleaved=True),
        Rotary(16, 2, 256, turned=64),
        Rotary(32, 32, 80, turned=20),
        Gated("silu", 11008, dtype="float32"),
        Gated("silu", 11008, dtype="float16"),
        Gated("gelu_tanh", 14336, packed=True),
        Gated("silu", 2730),
        Gated("silu", 5461),
    ],
}


def _normal(dtype: str, *shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))


def _gradients(outputs: Any, operands: list[Tensor], upstream: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(outputs, [each for each in operands if each.requires_grad], upstream, retain_graph=True)


def _results(function: Function, operands: list[Tensor], upstream: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """On copies, since Liger overwrites its inputs and the upstream gradients."""
    operands = [each.detach().to(dtype, copy=True).requires_grad_(each.requires_grad) for each in operands]
    outputs = function(*operands)
    kept = [each.detach().clone() for each in (outputs if isinstance(outputs, tuple) else (outputs,))]
    return [*kept, *_gradients(outputs, operands, [each.to(dtype, copy=True) for each in upstream])]


def measure(suite: str, case: Case) -> dict[str, Any]:
    sets = [(case.operands(), case.upstream()) for _ in range(sets_for(case.moved_bytes[0]))]
    exact, dtype = _results(case.formula, *sets[0], torch.float64), getattr(torch, case.dtype)

    def time_us(function: Function) -> list[float]:
        """Forward and backward, once the results are known to be right."""
        for index, pair in enumerate(zip(_results(function, *sets[0], dtype), exact, strict=True)):
            check(f"result {index}", *pair, 1e-5 if dtype is torch.float32 else 1e-2)
        return [
            gpu_us([functools.partial(function, *operands) for operands, _ in sets]),
            gpu_us([functools.partial(_gradients, function(*each[0]), *each) for each in sets]),
        ]

    tuned_kernels.disable()
    tuned_kernels.enable(table="none", include=(), strict=True)
    times = {"copy": [copy_us(moved) for moved in case.moved_bytes], "default": time_us(case.ours)}
    tuned_kernels.freeze()
    times["ours"] = time_us(case.ours)
    report = tuned_kernels.report()
    if any(calls["torch"] for calls in report.calls.values()):
        raise RuntimeError(f"PyTorch took a call:\n{report}")
    row = {"us": times, "configs": [list(each["config"].values())[1:] for each in report.configs]}
    torch.compiler.reset()  # so that it compiles for this shape alone
    for name, peer in ({} if suite == "forms" else case.peers()).items():  # Liger is last, as it spoils the sets
        try:
            times[name] = time_us(peer)
        except Exception as error:
            row.setdefault("failed", {})[name] = repr(error)[:200]
    return {"ours_over_copy": sum(times["ours"]) / sum(times["copy"]), **row}


def _fill_caches(suite: str, case: Case) -> None:
    """Compile our candidates and the peers' kernels. What is tuned here, on a busy GPU, is not kept."""
    logging.getLogger("tuned_kernels").setLevel(logging.WARNING)
    torch.compiler.reset()
    tuned_kernels.enable(table="none", include=())
    for function in (case.ours, *({} if suite == "forms" else case.peers()).values()):
        _results(function, case.operands(), case.upstream(), getattr(torch, case.dtype))
    tuned_kernels.freeze()
    tuned_kernels.disable()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    options = parser.parse_args()
    results = Results(options.output)
    logging.getLogger("tuned_kernels").setLevel(logging.WARNING)
    cases = [(suite, case) for suite in options.suites for case in SUITES[suite]]
    with multiprocessing.get_context("spawn").Pool(min(len(os.sched_getaffinity(0)), len(cases))) as pool:
        filled = pool.starmap_async(_fill_caches, cases, 1)
        SUITES["rotary"][0].peers()  # their imports take seconds too
        filled.wait()
    for suite, case in cases:
        op = "rotary" if isinstance(case, Rotary) else "gated_activation"
        results.add(suite=suite, op=op, **vars(case), moved_bytes=case.moved_bytes, **measure(suite, case))


if __name__ == "__main__":
    main()
