"""What the plugin adds to the building of a model in plain PyTorch, and to a small direct call of a norm.

python scripts/bench/building.py [--blocks N] [--turns N]

It needs no GPU: the model is built on the meta device, so that nothing but the host's own work is timed.
Each figure is the least CPU time of its turns.
"""

import argparse
import gc
import os
import time

import torch
import torch.nn.functional as F
from torch import nn

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # without it no call would come to the choice of a route

import tuned_kernels as tk
from tuned_kernels.state import Routing, current

WIDTH = 64


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(WIDTH, device="meta"))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([RMSNorm(), RMSNorm()])
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH, device="meta"), nn.GELU(), nn.Dropout())


class Direct(nn.Module):
    def forward(self, x):
        return F.layer_norm(x, (WIDTH,))


def seconds(work):
    gc.collect()
    start = time.thread_time()
    work()
    return time.thread_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, default=1000, help="of eight modules each")
    parser.add_argument("--turns", type=int, default=25)
    options = parser.parse_args()
    torch.set_num_threads(1)
    layer, x = Direct(), torch.randn(2, WIDTH, device="cuda" if torch.cuda.is_available() else "cpu")
    builds, calls = {False: [], True: []}, {False: [], True: []}
    for _ in range(options.turns):
        for is_on in (False, True):
            if is_on:
                tk.enable(table="none")
                current().configure(routing=Routing(in_interpreter=True))
                layer(x)
                tk.freeze()
            builds[is_on].append(seconds(lambda: nn.ModuleList(Block() for _ in range(options.blocks))))
            layer(x)
            calls[is_on].append(seconds(lambda: all(layer(x) is not None for _ in range(2000))) / 2000)
            tk.disable()
    for name, times, unit, scale in (
        (f"building {8 * options.blocks} modules", builds, "ms", 1e3),
        ("a small direct call", calls, "µs", 1e6),
    ):
        off, on = (scale * min(times[is_on]) for is_on in (False, True))
        print(f"{name}: {off:.1f} {unit} stock, {on:.1f} {unit} with the plugin")


if __name__ == "__main__":
    main()
