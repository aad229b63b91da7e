"""The vocabulary-parallel losses, on two gloo ranks."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

from processes import run_ranks

SHARD = 19
OPTIONS = {"label_smoothing": 0.1, "logit_scale": 1.3, "softcap": 4.0, "z_loss": 0.01}


def operands(rank):
    """Whole tensors that both ranks draw alike, and this rank's classes."""
    from helpers import randn
    from losses import labels

    torch.manual_seed(0)
    target = labels(2, 5, classes=2 * SHARD)
    target[0, :4] = target.new_tensor([-100, 0, SHARD - 1, SHARD])
    return randn(2, 5, 8), randn(2 * SHARD, 8), randn(2 * SHARD), target, slice(rank * SHARD, (rank + 1) * SHARD)


@contextlib.contextmanager
def collectives():
    """The names of those that are called."""
    names = []
    with contextlib.ExitStack() as stack:
        for name in filter(vars(dist).get, ("all_gather_single", "all_gather_into_tensor", "all_reduce")):
            real = getattr(dist, name)

            def noting(*args, name=name, real=real, **kwargs):
                names.append(name)
                return real(*args, **kwargs)

            stack.enter_context(mock.patch.object(dist, name, noting))
        yield names


def check_stored(rank, around=contextlib.nullcontext, masked=False, **options):
    import tuned_kernels as tk
    from losses import assert_gradient, exact_loss, widened

    x, weight, _, target, own = operands(rank)
    whole = (x @ weight.T).detach()
    if masked:
        whole[0, 1, SHARD:] = -torch.inf
    shard, wide = whole[..., own].requires_grad_(), widened(whole)
    exact = exact_loss(wide, target, **options)
    upstream = torch.randn_like(exact)
    with collectives() as names:
        with around():
            loss = tk.ops.cross_entropy(shard, target, group=dist.group.WORLD, **options)
        (grad,) = torch.autograd.grad(loss, shard, upstream.float())
    assert names == ["all_reduce"]
    torch.testing.assert_close(loss, exact.float())
    assert_gradient(grad, torch.autograd.grad(exact, wide, upstream)[0][..., own])


def check_fused(rank, chunks, around=contextlib.nullcontext, **options):
    import tuned_kernels as tk
    from losses import error, exact_loss, limit_chunks, widened

    limit_chunks(9 // chunks, SHARD, torch.float32)
    x, weight, bias, target, own = operands(rank)
    leaves, wide = (x, weight[own], bias[own]), [widened(each) for each in (x, weight, bias)]
    exact = exact_loss(F.linear(*wide), target, **options)
    upstream = torch.randn_like(exact)
    with collectives() as names:
        with around():
            loss = tk.ops.linear_cross_entropy(*leaves[:2], target, bias=leaves[2], group=dist.group.WORLD, **options)
        grads = torch.autograd.grad(loss, leaves, upstream.float())
    assert names == ["all_reduce"] * chunks
    dist.all_reduce(grads[0])
    grad_x, grad_weight, grad_bias = torch.autograd.grad(exact, wide, upstream)
    assert max(map(error, (loss, *grads), (exact, grad_x, grad_weight[own], grad_bias[own]))) < 1e-5


def both_ranks_have_the_one_rank_loss_from_one_collective(rank):
    from losses import counts

    check_stored(rank, masked=True)
    for reduction in ("mean", "none"):
        check_stored(rank, reduction=reduction, **OPTIONS)
    assert counts("cross_entropy") == {"triton": 3, "torch": 0}


def the_fused_head_has_one_collective_for_each_chunk(rank):
    from losses import counts

    for chunks, reduction in [(1, "mean"), (3, "mean"), (3, "none")]:
        check_fused(rank, chunks, reduction=reduction, **OPTIONS)
    assert counts("linear_cross_entropy") == {"triton": 3, "torch": 0}


def a_rank_that_falls_back_keeps_in_step_with_one_that_does_not(rank):
    from losses import counts

    around = torch.overrides.BaseTorchFunctionMode if rank else contextlib.nullcontext
    check_stored(rank, around, masked=True)
    check_stored(rank, around, **OPTIONS)
    check_fused(rank, 3, around, **OPTIONS)
    assert [counts(op)["triton"] for op in ("cross_entropy", "linear_cross_entropy")] == ([0, 0] if rank else [2, 1])


def a_double_backward_has_the_terms_of_the_other_shard(rank):
    import tuned_kernels as tk
    from losses import error, exact_loss, widened

    def second(loss, leaf):
        (grad,) = torch.autograd.grad(loss.square(), leaf, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), leaf)[0]

    x, weight, _, target, own = operands(rank)
    shard, wide, options = weight[own], widened(weight), OPTIONS | {"group": dist.group.WORLD}
    exact = second(exact_loss(x.double() @ wide.T, target, **OPTIONS), wide)[own]
    assert error(second(tk.ops.cross_entropy(x @ shard.T, target, **options), shard), exact) < 1e-5
    assert error(second(tk.ops.linear_cross_entropy(x, shard, target, **options), shard), exact) < 1e-5


def torch_compile_has_no_graph_break(rank):
    import tuned_kernels as tk
    from losses import error, exact_loss, widened

    x, weight, _, target, own = operands(rank)
    shard, wide, group = weight[own].detach().requires_grad_(), widened(weight), dist.group.WORLD

    def both(x, shard):
        stored = tk.ops.cross_entropy(x @ shard.T, target, group=group)
        return stored + tk.ops.linear_cross_entropy(x, shard, target, group=group)

    loss = torch.compile(both, backend="aot_eager", fullgraph=True)(x, shard)
    exact = 2 * exact_loss(x.double() @ wide.T, target)
    assert error(loss, exact) < 1e-5
    assert error(torch.autograd.grad(loss, shard)[0], torch.autograd.grad(exact, wide)[0][own]) < 1e-5


CASES = [
    both_ranks_have_the_one_rank_loss_from_one_collective,
    the_fused_head_has_one_collective_for_each_chunk,
    a_rank_that_falls_back_keeps_in_step_with_one_that_does_not,
    a_double_backward_has_the_terms_of_the_other_shard,
    torch_compile_has_no_graph_break,
]


def run_cases(rank, join):
    from tuned_kernels.settings import Settings
    from tuned_kernels.state import Routing, restart

    join()
    for case in CASES:
        restart(Settings(route="always", table="none"), Routing())
        case(rank)
    return "passed"


def test_two_shards_give_the_loss_and_the_gradients_of_one_rank():
    assert run_ranks(run_cases, 2, timeout_s=60) == ["passed"] * 2
