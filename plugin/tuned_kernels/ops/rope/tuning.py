"""What tuning knows of rotary."""

from tuned_kernels.ops.rope.formula import OP
from tuned_kernels.tuning.families import Family

FAMILY = Family(name="rope", ops=(OP,), tunables=())
