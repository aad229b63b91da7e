"""Stands in for the session where there is no usable Triton. The plugin stays off, and the job runs its stock code."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from tuned_kernels import requirements, settings
from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting import provenance
from tuned_kernels.reporting.journal import Journal
from tuned_kernels.reporting.report import Report

_journal = Journal()
_started_at = provenance.now()
patches = Registry(_journal.warn)  # it checks the user's own patches, and never applies them


def enable(keywords: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    _journal.strict = settings.load(keywords, flags, os.environ).strict
    _journal.warn(f"the plugin stays off, and the job runs its stock code: {requirements.triton_problem()}")


def is_enabled() -> bool:
    return False


def step() -> None:
    """There is no warm-up whose steps would count."""


def freeze() -> None:
    """There is nothing to tune."""


def report(model: torch.nn.Module | None = None) -> Report:
    """No layer is swapped, so a model adds no rows."""
    in_group = dist.is_available() and dist.is_initialized()
    return Report(
        rank=dist.get_rank() if in_group else 0,
        world_size=dist.get_world_size() if in_group else 1,
        backend="torch",
        enabled=False,
        steps=0,
        frozen=False,
        frozen_at_step=None,
        freeze_s=None,
        table_digest=None,
        tunings=0,
        tunings_after_freeze=0,
        compiles_after_freeze=0,
        misses=0,
        patches=patches.describe(),
        calls={},
        fallbacks=[],
        recompiles=[],
        configs=[],
        warnings=list(_journal.warnings),
        process=provenance.this_process(),
        started_at=_started_at,
        updated_at=_started_at,
        versions=provenance.versions(),
    )
