"""Rotary and gated activations on DTensors, on gloo ranks."""

import torch

from processes import run_ranks


def on_dtensors(rank, join):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    import tuned_kernels as tk
    from gates import exact_gated, exact_rotary
    from helpers import assert_rounded, randn

    join()
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))

    def check(op, exact_function, operands, dims):
        """Check all results. Returns how many calls the kernel took, and whether the ranks communicated."""
        placed = [
            distribute_tensor(each.detach(), mesh, [Replicate() if dim is None else Shard(dim)])
            for each, dim in zip(operands, dims, strict=True)
        ]
        wide = [each.detach().double() for each in operands]
        leaves = [
            (placed[at].requires_grad_(), wide[at].requires_grad_()) for at, x in enumerate(operands) if x.requires_grad
        ]
        before = tk.report().calls[op]["triton"]
        with CommDebugMode() as communication:
            results = getattr(tk.ops, op)(*placed)
        results, exact = (each if isinstance(each, tuple) else (each,) for each in (results, exact_function(*wide)))
        results = [each.full_tensor() for each in results]
        for outputs in (results, exact):
            sum(each.square().sum() for each in outputs).backward()
        for result, wanted in zip(results, exact, strict=True):
            assert_rounded(result.detach(), wanted.detach())
        for ours, theirs in leaves:
            assert_rounded(ours.grad.full_tensor(), theirs.grad)
        return tk.report().calls[op]["triton"] - before, bool(communication.get_total_counts())

    heads = [randn(2, 4, 5, 16), randn(2, 2, 5, 16), randn(5, 8, grad=False), randn(5, 8, grad=False)]
    learned = [*heads[:2], randn(5, 8), randn(5, 8)]
    gate, up = randn(3, 8), randn(3, 8)
    return {
        "heads": check("rotary", exact_rotary, heads, (1, 1, None, None)),
        "tokens, unevenly": check("rotary", exact_rotary, heads, (2, 2, 0, 0)),
        "tokens, with whole tables": check("rotary", exact_rotary, heads, (2, 2, None, None))[0],
        "columns": check("rotary", exact_rotary, heads, (3, 3, None, None))[0],
        "learned angles": check("rotary", exact_rotary, learned, (1, 1, None, None))[0],
        "gate by rows": check("gated_activation", exact_gated, [gate, up], (0, 0)),
        "gate by columns": check("gated_activation", exact_gated, [gate, up], (1, 1)),
        "packed by rows": check("gated_activation", exact_gated, [gate], (0,)),
        "packed by columns": check("gated_activation", exact_gated, [gate], (1,))[0],
        "gate and up unlike": check("gated_activation", exact_gated, [gate, up], (0, 1))[0],
    }


def test_kernels_take_the_local_shards_where_no_rank_needs_anothers_and_pytorch_takes_the_rest():
    local = {"heads": 2, "tokens, unevenly": 2, "gate by rows": 1, "gate by columns": 1, "packed by rows": 1}
    for outcomes in run_ranks(on_dtensors, 2, on_cpu=True):
        assert outcomes == {name: (local[name], False) if name in local else 0 for name in outcomes}
