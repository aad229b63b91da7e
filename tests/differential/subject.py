"""What the differential test needs to know of a patched layer. A family joins it with a file `*_subjects.py` here."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Subject:
    op: str  # under which the report counts its calls
    make: Callable[[], torch.nn.Module]  # the stock layer; wrap a function in a layer that looks it up at each call
    inputs: Callable[[], tuple[torch.Tensor, ...]]  # small, with at least two rows; floats need a gradient
    dtype: torch.dtype = torch.float32  # of the layer
    functions: tuple[str, ...] = ()  # that the stock code calls and a script may replace, such as "torch.rsqrt"
    is_routed: bool = True  # whether so small a call stays with PyTorch by default
