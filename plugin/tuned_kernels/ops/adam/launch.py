"""Launch Adam's kernels."""

import itertools

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from tuned_kernels.ops.adam.kernels import AdamSpec, adam_advance, adam_update
from tuned_kernels.ops.adam.keys import AdamConfig, AdamKey, Options, Tensors
from tuned_kernels.runtime import torch_internals
from tuned_kernels.runtime.build import Launch, Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import VECTOR_BYTES, itemsize, pointer
from tuned_kernels.runtime.uploads import first_programs, upload

_POINTERS = (pointer("int64", 1), pointer("float32", 1), pointer("int32", 1))


class Adam:
    @staticmethod
    def variants(key: AdamKey, config: AdamConfig, device: Device) -> dict[str, Variant]:
        vector = VECTOR_BYTES // itemsize(key.dtype)
        spec = AdamSpec(getattr(tl, key.dtype), vector, config.tile, not device.interpreted, device.has_pdl)
        return {
            "advance": Variant(adam_advance, _POINTERS, spec, 4),
            "update": Variant(adam_update, _POINTERS, spec, config.warps, spec.pdl),
        }

    def __init__(self, key: AdamKey, config: AdamConfig, device: Device, launches: dict[str, Launch]) -> None:
        self._advance, self._update, self._tile = launches["advance"], launches["update"], config.tile
        self._place, self._empty = device.place, torch_internals.allocator(device.place)

    def run(self, tensors: Tensors, options: Options) -> Tensors:
        """Take a step in place. A parameter is dense, and its gradient and averages lie in memory as it does."""
        elements = list(map(Tensor.numel, tensors.params))
        firsts, tiles = first_programs([-(-each // self._tile) for each in elements])
        fields = itertools.chain(map(Tensor.data_ptr, itertools.chain(*tensors)), elements, firsts)
        (table,), count = upload([np.fromiter(fields, np.int64)], self._place), len(elements)
        buffers = (table, self._empty((2 * count,), (1,), torch.float32), self._empty((tiles,), (1,), torch.int32))
        lr, beta1, beta2, eps, decay = map(float, options[:-1])
        self._advance(count, 1, buffers, count, lr, beta1, beta2)
        decays = (0.0, decay) if options.decoupled else (decay, 0.0)
        self._update(tiles, 1, buffers, count, lr, beta1, beta2, eps, *decays)
        return tensors
