"""PyTorch's fused step, which stands in for a kernel that cannot be built, and checks the tuner's candidates."""

import torch

from tuned_kernels.ops.adam.keys import AdamKey, Options, Tensors


def step(key: AdamKey, tensors: Tensors, options: Options) -> Tensors:
    """What `Adam.run` does."""
    params, grads, exp_avgs, exp_avg_sqs, steps = tensors
    torch._foreach_add_(steps, 1)
    torch._fused_adamw_(
        params, grads, exp_avgs, exp_avg_sqs, [], steps, amsgrad=False, maximize=False, **options._asdict()
    )
    return tensors
