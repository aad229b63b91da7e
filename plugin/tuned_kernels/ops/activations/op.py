"""Gated activations. They are computed in fp32 and rounded once, and no input is written to."""

from torch import Tensor

from tuned_kernels.ops.activations.call import compute
from tuned_kernels.ops.activations.formula import Formula
from tuned_kernels.ops.activations.keys import Activation


def gated_activation(gate: Tensor, up: Tensor | None = None, *, activation: Activation = "silu") -> Tensor:
    """activation(gate) * up, where the activation is "silu", "gelu", "gelu_tanh" or "relu".

    With no `up`, the first argument holds both: gate in the first half of its last dimension, and up in the second.
    """
    y: Tensor = compute(Formula(activation, "gate_first" if up is None else "separate"), gate, up)
    return y
