"""What tuning knows of the loss."""

from tuned_kernels.tuning.families import Family

FAMILY = Family(name="losses", ops=("cross_entropy", "linear_cross_entropy"), tunables=())
