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

_TABLE, _FLOATS, _OWNERS = pointer("int64", 1), pointer("float32", 1), pointer("int32", 1)


class Adam:
    @staticmethod
    def variants(key: AdamKey, config: AdamConfig, device: Device) -> dict[str, Variant]:
        spec = AdamSpec(getattr(tl, key.dtype), VECTOR_BYTES // itemsize(key.dtype), config.tile)
        return {
            "advance": Variant(adam_advance, (_TABLE, _FLOATS, _FLOATS, _OWNERS), spec, 4),
            "update": Variant(adam_update, (_TABLE, _FLOATS, _OWNERS), spec, config.warps),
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
        powers, exponents = (self._empty((count, width), (width, 1), torch.float32) for width in (2, 1))
        owners, (lr, beta1, beta2, eps, decay) = self._empty((tiles,), (1,), torch.int32), map(float, options)
        self._advance(count, 1, (table, powers, exponents, owners), count, beta1, beta2)
        if tiles:
            self._update(tiles, 1, (table, powers.pow_(exponents), owners), count, lr, beta1, beta2, eps, decay)
        return tensors
