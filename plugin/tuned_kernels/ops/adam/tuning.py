"""What tuning knows of Adam: its candidates, its trial and its record."""

import torch

from tuned_kernels.ops.adam import reference
from tuned_kernels.ops.adam.keys import OP, AdamConfig, AdamKey, Options, Tensors
from tuned_kernels.ops.adam.launch import Adam
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, itemsize
from tuned_kernels.tuning.families import Family, Tunable
from tuned_kernels.tuning.trials import CHECKED_ELEMENTS, INPUT_BYTES, Random, Trial

_THREADS = (128, 256)  # of a program. Each takes one vector of each tensor: more, or larger programs, are slower
_OPTIONS = Options(lr=0.5, beta1=0.9, beta2=0.99, eps=1e-3, weight_decay=0.1)


def _candidates(key: AdamKey, device: Device) -> list[AdamConfig]:
    if device.interpreted:  # where a program costs the same at any size
        return [AdamConfig(4, 2**16)]
    vector = VECTOR_BYTES // itemsize(key.dtype)
    return [AdamConfig(threads // device.warp_size, threads * vector) for threads in _THREADS]


def _trial(key: AdamKey, device: Device, tokens: int | None) -> Trial:
    elements = 1001 * tokens if tokens else 70_000 if device.interpreted else INPUT_BYTES // itemsize(key.dtype)

    def arguments(elements: int) -> tuple[Tensors, Options]:
        random, sizes = Random(device), (elements, 37)
        params, grads, means, roots = ([random.normal(key.dtype, size) for size in sizes] for _ in range(4))
        steps = [torch.full((), size % 5, dtype=torch.float32, device=device.place) for size in sizes]
        return Tensors(params, grads, means, [each.square_() for each in roots], steps), _OPTIONS

    return Trial([arguments(elements)], lambda: arguments(min(elements, CHECKED_ELEMENTS)))


FAMILY = Family(
    name="adam",
    ops=(OP,),
    tunables=(
        Tunable(
            key=AdamKey,
            config=AdamConfig,
            examples={"Adam": AdamKey("bfloat16"), "Adam in fp32": AdamKey("float32")},
            candidates=_candidates,
            variants=Adam.variants,
            launcher=Adam,
            reference=reference.step,
            trial=_trial,
        ),
    ),
)
