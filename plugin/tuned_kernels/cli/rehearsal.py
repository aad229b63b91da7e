"""The keys that a job will meet, found by calling its layers with the plugin on.

A forward with gradients on meets the backward's keys too, so no backward runs.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from msgspec.structs import replace

from tuned_kernels import ops
from tuned_kernels.cli import dry_run, hollow_model
from tuned_kernels.cli.errors import CommandError
from tuned_kernels.journal import summarize
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.keys import Key, NormBackwardKey
from tuned_kernels.tuning.tuner import current


def keys_met(model: Path | None, widths: Sequence[int], dtypes: Sequence[str], device: Device) -> list[Key]:
    """Of a Transformers model, and of torch.nn's layers at each width, in each precision of each dtype."""
    config = hollow_model.read_config(model) if model else None
    with dry_run.plugin_on():
        for weights, autocast in _precisions(dtypes):
            if config is not None:
                try:
                    hollow = hollow_model.build(config, weights, device.place)
                    with _autocast(autocast, device):
                        hollow_model.run_forward(hollow, device.place)
                except Exception as error:
                    raise CommandError(
                        f"the model of {model} does not run on a few tokens of text ({summarize(error)}); "
                        "if the file is right, give the widths of its norms with --width"
                    ) from None
            for width in widths:
                with _autocast(autocast, device):
                    _call_layers(width, weights, autocast or weights, device.place)
        keys = [slot.key for slot in current().slots.values()]
    if not keys:
        raise CommandError("no layer that the plugin swaps has run; `tuned-kernels doctor` lists the patches")
    return list(dict.fromkeys([*keys, *_with_frozen_weights(keys)]))


def _precisions(dtypes: Sequence[str]) -> Iterator[tuple[torch.dtype, torch.dtype | None]]:
    """The weights' dtype and autocast's, for each way to train in one of these."""
    for dtype in (getattr(torch, name) for name in dict.fromkeys(dtypes)):
        yield dtype, None
        if dtype is not torch.float32:
            yield from ((dtype, dtype), (torch.float32, dtype))


def _autocast(dtype: torch.dtype | None, device: Device) -> torch.autocast:
    """With no cache, which would hold a copy of every weight."""
    return torch.autocast(device.place.type, dtype, enabled=dtype is not None, cache_enabled=False)


def _call_layers(width: int, weights: torch.dtype, activations: torch.dtype, place: torch.device) -> None:
    """A norm's input comes from the residual stream or from a matmul, whose dtypes differ under autocast."""
    ids = torch.zeros(1, dtype=torch.int64, device=place)
    stream = torch.nn.Embedding(1, width, device=place, dtype=weights)(ids)
    for norm, x in itertools.product((torch.nn.RMSNorm, torch.nn.LayerNorm), (stream, stream.to(activations))):
        norm(width, device=place, dtype=weights)(x)
    for main_grad in (torch.float32, weights):  # as Megatron keeps the table's gradient
        ops.embedding_backward_(torch.zeros(1, width, device=place, dtype=main_grad), ids, stream.detach())


def _with_frozen_weights(keys: list[Key]) -> list[Key]:
    """As under LoRA."""
    return [replace(key, weight_grad=False, bias_grad=False) for key in keys if isinstance(key, NormBackwardKey)]
