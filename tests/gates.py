"""Float64 formulas of rotary and of the gated activations that owe nothing to the product, and checks against them."""

import torch
import torch.nn.functional as F

import tuned_kernels as tk
from helpers import assert_rounded

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


def exact_turn(
    x, cos, sin, source="halves", target="halves", angles="halves", reverse=False, at_end=False, axis=None, **_
):
    """One input's result, by lists of columns."""
    if axis is not None:
        cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    half = cos.shape[-1] if angles == "half_width" else cos.shape[-1] // 2
    pair, start = torch.arange(half), x.shape[-1] - 2 * half if at_end else 0
    places = {"halves": (pair, pair + half), "interleaved": (2 * pair, 2 * pair + 1)}
    a, b = (x[..., start + columns] for columns in places[source])
    first, second = places.get(angles, (pair, pair))
    sin = -sin if reverse else sin
    y = x.expand(*torch.broadcast_shapes(x.shape[:-1], cos.shape[:-1], sin.shape[:-1]), -1).clone()
    y[..., start + places[target][0]] = a * cos[..., first] - b * sin[..., first]
    y[..., start + places[target][1]] = b * cos[..., second] + a * sin[..., second]
    return y


def exact_rotary(q, k, cos, sin, interleaved=False, **form):
    if interleaved:
        form = dict.fromkeys(("source", "target", "angles"), "interleaved")
    return tuple(None if x is None else exact_turn(x, cos, sin, **form) for x in (q, k))


def exact_gated(gate, up=None, activation="silu"):
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return ACTIVATIONS[activation](gate) * up


def check_call(op, function, exact_function, *operands, upstream=None, kernel=True, slack=2e-5):
    """Run forward and backward, prove who computed them, and compare all results with float64."""

    def present(results):
        return [each for each in (results if isinstance(results, tuple) else (results,)) if each is not None]

    before = tk.report().calls[op]
    kept = [each.detach().clone() for each in operands if each is not None]
    outputs = present(function(*operands))
    live = [index for index, each in enumerate(outputs) if each.requires_grad]
    upstream = upstream or [torch.randn_like(outputs[index]) for index in live]
    kept += [each.clone() for each in upstream]
    wanted = [index for index, each in enumerate(operands) if each is not None and each.requires_grad]
    grads = torch.autograd.grad([outputs[index] for index in live], [operands[index] for index in wanted], upstream)
    assert tk.report().calls[op] == {"triton": before["triton"] + kernel, "torch": before["torch"] + (not kernel)}
    assert all(map(torch.equal, kept, [each for each in (*operands, *upstream) if each is not None]))

    wide = [None if x is None else x.detach().double().clone().requires_grad_(x.requires_grad) for x in operands]
    exact = present(exact_function(*wide))
    assert [each.requires_grad for each in exact] == [each.requires_grad for each in outputs]
    exact_grads = torch.autograd.grad(
        [exact[index] for index in live], [wide[index] for index in wanted], [each.double() for each in upstream]
    )
    for result, reference in zip((*outputs, *grads), (*exact, *exact_grads), strict=True):
        assert_rounded(result.detach(), reference.detach(), slack)
    return outputs, grads


def check_rotary(q, k, cos, sin, interleaved=False, **how):
    return check_call(
        "rotary",
        lambda *operands: tk.ops.rotary(*operands, interleaved=interleaved),
        lambda *operands: exact_rotary(*operands, interleaved),
        *(q, k, cos, sin),
        **how,
    )


def check_gated(gate, up=None, activation="silu", **how):
    return check_call(
        "gated_activation",
        lambda *operands: tk.ops.gated_activation(*operands, activation=activation),
        lambda *operands: exact_gated(*operands, activation),
        *(gate, up),
        **how,
    )
