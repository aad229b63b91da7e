"""For each kind of key: its launcher and its configs."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import msgspec
import triton

from tuned_kernels.launchers.bag_backward import BagBackward
from tuned_kernels.launchers.bag_forward import BagForward
from tuned_kernels.launchers.build import Variant, compile_variant, is_compiled
from tuned_kernels.launchers.device import Device
from tuned_kernels.launchers.embedding import EmbeddingBackward
from tuned_kernels.launchers.keys import (
    BagBackwardKey,
    BagForwardKey,
    Config,
    EmbeddingKey,
    Key,
    NormBackwardKey,
    NormForwardKey,
)
from tuned_kernels.launchers.norm import NormBackward, NormForward
from tuned_kernels.tuning.bag_configs import bag_backward_configs, bag_forward_configs
from tuned_kernels.tuning.embedding_configs import embedding_configs
from tuned_kernels.tuning.norm_configs import backward_configs, forward_configs

_FAMILIES: dict[type, tuple[Any, Callable[[Any, Device], list[Any]]]] = {
    NormForwardKey: (NormForward, forward_configs),
    NormBackwardKey: (NormBackward, backward_configs),
    EmbeddingKey: (EmbeddingBackward, embedding_configs),
    BagForwardKey: (BagForward, bag_forward_configs),
    BagBackwardKey: (BagBackward, bag_backward_configs),
}


class Platform(msgspec.Struct, frozen=True):
    """All that a timing depends on, beside its key."""

    device: str
    triton: str
    source: str


def platform(device: Device) -> Platform:
    return Platform(device.name, triton.__version__, _source_hash())


@functools.cache
def _source_hash() -> str:
    """Of the kernels, their launchers, and the rules that name their configs."""
    package = Path(__file__).parents[1]
    files = sorted(
        file for glob in ("kernels/*.py", "launchers/*.py", "tuning/*_configs.py") for file in package.glob(glob)
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def candidates(key: Key, device: Device) -> list[Config]:
    """Every config that a key may run with. The first is its default."""
    return list(dict.fromkeys(_FAMILIES[type(key)][1](key, device)))


def variants(key: Key, config: Config, device: Device) -> list[Variant]:
    return list(_FAMILIES[type(key)][0].variants(key, config, device).values())


def make_launcher(key: Key, config: Config, device: Device) -> Any:
    return _FAMILIES[type(key)][0](key, config, device)


def uncompiled(wanted: Iterable[tuple[Key, Config, Device]]) -> list[tuple[Variant, Device]]:
    """The variants that these configs need and that have not been compiled, each once."""
    jobs = dict.fromkeys((variant, job[2]) for job in wanted for variant in variants(*job))
    return [job for job in jobs if not is_compiled(*job)]


def compile_together(wanted: Iterable[tuple[Key, Config, Device]], timeout_s: float | None = None) -> None:
    """Compile in parallel what is missing. An error is left for `make_launcher` to meet again."""
    missing = uncompiled(wanted)
    if len(missing) > 1:
        threads = min(len(os.sched_getaffinity(0)), 16)
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:  # there may be no thread to be had
            wait([pool.submit(compile_variant, *job) for job in missing], timeout_s)
            pool.shutdown(cancel_futures=True)
