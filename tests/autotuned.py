"""Another library's kernel: a real `triton.autotune`, whose key follows the token count, on a rigged clock."""

import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from helpers import DEVICE

BLOCKS = (16, 32, 64)


def add_one(x, out, count, block: tl.constexpr):
    places = tl.arange(0, block) + tl.program_id(0) * block
    held = places < count
    tl.store(out + places, tl.load(out + places, held) + tl.load(x + places, held) + 1, held)


class Library:
    """`favourite(count)` is the block that looks fastest. `unfit(count, block)` says which ones cannot be loaded."""

    def __init__(self, favourite=lambda count: 32, unfit=lambda count, block: False, autotune=None, **options):
        self.timed, self.favourite = [], favourite
        configs = options.pop("configs", None) or [triton.Config({"block": block}) for block in BLOCKS]
        options = {"key": ["count"], "reset_to_zero": ["out"], "do_bench": self._bench} | options
        self.kernel = (autotune or triton.autotune)(configs, **options)(triton.jit(add_one))
        launch = self.kernel.fn.run

        def run(*args, **kwargs):
            self.latest = (args[2], kwargs["block"])
            if unfit(*self.latest):
                raise OutOfResources(2, 1, "shared memory")
            return launch(*args, **kwargs)

        self.kernel.fn.run = run

    def _bench(self, call, quantiles):
        call()
        count, block = self.latest
        self.timed.append(count)
        return [1.0 + (block != self.favourite(count))] * len(quantiles)

    def launch(self, x, out):
        self.kernel[lambda meta: (triton.cdiv(len(x), meta["block"]),)](x, out, len(x))

    def __call__(self, count, dtype=torch.float32, start=0):
        """The block that the launch ran with."""
        x = torch.arange(count, device=DEVICE).to(dtype)
        out = torch.full_like(x, start)
        self.launch(x, out)
        assert torch.equal(out, x + 1)
        assert self.kernel.best_config.kwargs["block"] == self.latest[1]
        return self.latest[1]
