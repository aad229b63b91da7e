"""What the tests of the loss share: the formula in float64, and checks that prove that the kernels ran."""

import torch
import torch.nn.functional as F

from helpers import DEVICE


def labels(*shape, classes, ignored=0.0):
    drawn = torch.randint(classes, shape, device=DEVICE)
    return drawn.masked_fill(torch.rand(shape, device=DEVICE) < ignored, -100)


def widened(tensor):
    return None if tensor is None else tensor.detach().double().requires_grad_()


def exact_loss(logits, target, ignore_index=-100, reduction="mean", logit_scale=1.0, softcap=None, z_loss=0.0, **more):
    """`ops.cross_entropy` of float64 logits."""
    z = logits.reshape(-1, logits.shape[-1]) * logit_scale
    z = z if softcap is None else softcap * (z / softcap).tanh()
    flat = target.reshape(-1).long()
    counted = flat != ignore_index
    losses = F.cross_entropy(z, flat, ignore_index=ignore_index, reduction="none", **more)
    losses = (losses + z_loss * counted * z.logsumexp(-1) ** 2 if z_loss else losses).reshape(target.shape)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum().clamp(min=1)}[reduction]


def assert_gradient(result, exact, slack=2e-5):
    """Each entry is rounded once, however small it is. Only an entry in which terms cancel has the slack of its row."""
    info = torch.finfo(result.dtype)
    assert result.shape == exact.shape
    allowed = (info.eps / 2 + slack) * exact.abs() + slack * exact.abs().mean(-1, keepdim=True) + info.tiny * info.eps
    cancelled = 1e-6 * exact.abs().max()
    assert ((result.double() - exact).abs() <= allowed + cancelled).all(), (result.double() - exact).abs().max()


def error(result, exact):
    return ((result.double() - exact).norm() / exact.norm().clamp(min=1e-300)).item()


def counts(op):
    import tuned_kernels as tk

    return tk.report().calls[op]


def reasons(op):
    from tuned_kernels.state import current

    return {reason for name, reason in current().journal.calls if name == op and reason}


def check_loss(logits, target, upstream=None, **options):
    """Run `ops.cross_entropy` forward and backward, prove that Triton ran it, and compare with float64."""
    import tuned_kernels as tk

    before, original = counts("cross_entropy"), logits.detach().clone()
    loss = tk.ops.cross_entropy(logits, target, **options)
    upstream = torch.randn_like(loss) if upstream is None else upstream
    (grad,) = torch.autograd.grad(loss, logits, upstream)
    assert counts("cross_entropy") == {"triton": before["triton"] + 1, "torch": before["torch"]}
    assert torch.equal(logits, original)

    wide = widened(logits)
    exact = exact_loss(wide, target, **options)
    assert (loss.dtype, grad.dtype) == (torch.float32, logits.dtype)
    torch.testing.assert_close(loss.double(), exact, rtol=1e-5, atol=1e-5)
    assert_gradient(grad, torch.autograd.grad(exact, wide, upstream.double())[0])
    return loss, grad


def check_head(x, weight, target, bias=None, upstream=None, dtype=None, **options):
    """Likewise `ops.linear_cross_entropy`, whose logits and their gradient are rounded to `dtype`, as a layer's are."""
    import tuned_kernels as tk

    before = counts("linear_cross_entropy")
    with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
        loss = tk.ops.linear_cross_entropy(x, weight, target, bias=bias, **options)
    upstream = torch.randn_like(loss) if upstream is None else upstream
    operands = (x, weight, bias)
    places = [place for place, each in enumerate(operands) if each is not None and each.requires_grad]
    grads = torch.autograd.grad(loss, [operands[place] for place in places], upstream)
    assert counts("linear_cross_entropy") == {"triton": before["triton"] + 1, "torch": before["torch"]}

    wide = list(map(widened, operands))
    exact = exact_loss(F.linear(*wide), target, **options)
    exact_grads = torch.autograd.grad(exact, [wide[place] for place in places], upstream.double())
    tolerance = max(2 * torch.finfo(dtype or x.dtype).eps, 1e-5)
    assert (loss.dtype, loss.shape) == (torch.float32, exact.shape)
    assert error(loss, exact) < tolerance
    for place, grad, exact_grad in zip(places, grads, exact_grads, strict=True):
        assert grad.dtype == operands[place].dtype
        assert error(grad, exact_grad) < tolerance, place
    return loss, grads


def limit_chunks(tokens, classes, dtype):
    """Give the fused head about so many tokens a chunk: exactly in fp32, and down to half as many in 16 bits."""
    from tuned_kernels.state import Routing, current

    current().configure(routing=Routing({"head chunk bytes": tokens * -(-classes // 64) * 64 * dtype.itemsize}))
