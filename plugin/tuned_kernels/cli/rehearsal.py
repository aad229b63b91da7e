"""The keys that a job will meet, found by calling its layers with the plugin on.

A forward with gradients on meets the backward's keys too, so no backward runs.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from tuned_kernels import startup
from tuned_kernels.cli import dry_run, hollow_model
from tuned_kernels.cli.errors import CommandError
from tuned_kernels.reporting.journal import summarize
from tuned_kernels.runtime.device import Device
from tuned_kernels.state import current
from tuned_kernels.tuning import families
from tuned_kernels.tuning.families import Key


def keys_met(model: Path | None, widths: Sequence[int], dtypes: Sequence[str], device: Device) -> list[Key]:
    """Return the keys of a Transformers model, and those of every family at each width, for each dtype."""
    config = hollow_model.read_config(model) if model else None
    with dry_run.plugin_on():
        if current().settings.fuse_head == "auto":
            startup.enable(fuse_head="always")  # as in `Trainer`; a fused head meets the keys of stored logits too
        for weights, autocast in _precisions(dtypes):
            if config is not None:
                try:
                    hollow = hollow_model.build(config, weights, device.place)
                    with _autocast(autocast, device):
                        hollow_model.run_forward(hollow, device.place)
                except Exception as error:
                    raise CommandError(
                        f"the model of {model} does not run on a few tokens of text ({summarize(error)}); "
                        "if the file is right, give the widths of its layers with --width"
                    ) from None
            for width, family in itertools.product(widths, families.registered()):
                with _autocast(autocast, device):
                    family.rehearse(width, weights, autocast or weights, device.place)
        if not current().tuner.slots:
            raise CommandError("no layer that the plugin swaps has run; `tuned-kernels doctor` lists the patches")
        # So small a step would otherwise meet no key, or end a warm-up of one step, whose freeze would tune all keys.
        startup.enable(route="always", warmup_steps=2)
        for weights, _ in _precisions(dtypes):
            _step_an_optimizer(weights, device)
        keys = [slot.key for slot in current().tuner.slots.values()]
    frozen = [each for key in keys for each in families.family_of(key).with_frozen_weights(key)]
    return list(dict.fromkeys([*keys, *frozen]))


def _step_an_optimizer(dtype: torch.dtype, device: Device) -> None:
    """That of `Trainer`. Its key is the same for any model."""
    weight = torch.zeros(1, dtype=dtype, device=device.place)
    weight.grad = torch.zeros_like(weight)
    torch.optim.AdamW([weight], fused=True).step()


def _precisions(dtypes: Sequence[str]) -> Iterator[tuple[torch.dtype, torch.dtype | None]]:
    """Yield the weights' dtype and autocast's, for each way to train in one of these."""
    for dtype in (getattr(torch, name) for name in dict.fromkeys(dtypes)):
        yield dtype, None
        if dtype is not torch.float32:
            yield from ((dtype, dtype), (torch.float32, dtype))


def _autocast(dtype: torch.dtype | None, device: Device) -> torch.autocast:
    """Autocast's cache is off, since it would hold a copy of every weight."""
    return torch.autocast(device.place.type, dtype, enabled=dtype is not None, cache_enabled=False)
