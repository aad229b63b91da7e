"""What tuning knows of gated activations."""

from tuned_kernels.ops.activations.formula import OP
from tuned_kernels.tuning.families import Family

FAMILY = Family(name="activations", ops=(OP,), tunables=())
