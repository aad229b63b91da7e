"""The records through which tuning, the commands and the report know an op family. They know nothing else of it."""

import contextlib
import functools
import hashlib
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
import triton

from tuned_kernels.runtime import build, compile_threads
from tuned_kernels.runtime.build import Variant
from tuned_kernels.runtime.device import Device
from tuned_kernels.tuning.trials import Run, Trial


class Key(msgspec.Struct, frozen=True, tag_field="kernel"):
    """Describes a problem whole, except for its token count. A subclass's `tag` and fields are stored in tables."""


class Config(msgspec.Struct, frozen=True, tag_field="family"):
    """Says how to run a key: tile sizes, warps and the like. A subclass's `tag` and fields are stored in tables."""


def tensor_bytes(*values: Any) -> int:
    """Return the size of the tensors among these values, and in their lists and tuples."""
    return sum(
        each.nbytes if isinstance(each, torch.Tensor) else tensor_bytes(*each) if isinstance(each, list | tuple) else 0
        for each in values
    )


@dataclass(frozen=True)
class Tunable:
    """One kernel, or a few that always run together, with all that it takes to tune and check it."""

    key: type[Key]
    config: type[Config]
    # Keys by name, which `tuned-kernels doctor` and the contract test check.
    examples: Mapping[str, Key]
    # The configs worth timing for a key on a device. The first is the default.
    candidates: Callable[[Any, Device], list[Any]]
    # What a key and a config need compiled on a device, by name.
    variants: Callable[[Any, Any, Device], dict[str, Variant]]
    # Given those three and each variant's launch by name, an object whose `run` allocates the results and launches.
    launcher: Callable[[Any, Any, Device, dict[str, build.Launch]], Any]
    # The same in PyTorch. It takes the key, and then the arguments of `run`.
    reference: Callable[..., Any]
    # Scratch arguments for a key on a device, with this many tokens or, for None, enough to fill the device.
    trial: Callable[[Any, Device, int | None], Trial]
    # Given the results of a `run` and then its arguments, about how many bytes it has read and written.
    moved_bytes: Callable[..., int] = tensor_bytes


@dataclass(frozen=True)
class Family:
    name: str
    ops: tuple[str, ...]  # the names under which the report counts its calls
    tunables: tuple[Tunable, ...]
    uses: tuple["Family", ...] = ()  # other families whose kernels it is built on
    # For `tuned-kernels tune --width`: calls the ops as a job would with this width, weight dtype and activation dtype.
    rehearse: Callable[[int, torch.dtype, torch.dtype, torch.device], None] = lambda *_: None
    # For `tuned-kernels tune`: the keys that the same model meets if its weights are frozen, as under LoRA.
    with_frozen_weights: Callable[[Any], list[Key]] = lambda key: []


class Platform(msgspec.Struct, frozen=True):
    """All that a timing depends on, beside its key."""

    device: str
    triton: str
    source: str


_by_key: dict[type[Key], tuple[Family, Tunable]] = {}


def register(family: Family) -> None:
    """Every rank must register the same families, since rank 0 tunes keys that only other ranks have met."""
    _by_key.update({tunable.key: (family, tunable) for tunable in family.tunables})


def registered() -> list[Family]:
    return list({family.name: family for family, _ in _by_key.values()}.values())


def family_of(key: Key) -> Family:
    return _by_key[type(key)][0]


def tunable_of(key: Key) -> Tunable:
    return _by_key[type(key)][1]


def typed(message: Any) -> Any:
    """The type that msgspec decodes a generic struct of keys and configs as."""
    configs = dict.fromkeys(tunable.config for _, tunable in _by_key.values())
    return message[functools.reduce(operator.or_, _by_key), functools.reduce(operator.or_, configs)]


def platform(key: type[Key], device: Device) -> Platform:
    return Platform(device.name, triton.__version__, source_hash(key))


@functools.cache
def source_hash(key: type[Key]) -> str:
    """A hash of the packages that define this key's family, the families that it uses, and the runtime."""
    family = _by_key[key][0]
    names = {tunable.key.__module__ for each in (family, *family.uses) for tunable in each.tunables}
    digest = hashlib.sha256()
    for module in (sys.modules[name] for name in sorted({*names, build.__name__})):
        path = Path(str(module.__file__))
        for file in sorted({path, *path.parent.rglob("*.py")} if module.__package__ else [path]):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def candidates(key: Key, device: Device) -> list[Config]:
    """Every config that a key may run with. The first is its default."""
    return list(dict.fromkeys(tunable_of(key).candidates(key, device)))


def variants(key: Key, config: Config, device: Device) -> list[Variant]:
    return list(tunable_of(key).variants(key, config, device).values())


def make_launcher(key: Key, config: Config, device: Device) -> Any:
    """Compiles and loads what is missing, and raises whatever the compiler or the driver raises."""
    tunable = tunable_of(key)
    launches = {name: build.build(variant, device) for name, variant in tunable.variants(key, config, device).items()}
    return tunable.launcher(key, config, device, launches)


def reference(key: Key) -> Run:
    return functools.partial(tunable_of(key).reference, key)


def make_trial(key: Key, device: Device, tokens: int | None = None) -> tuple[Trial, Callable[[Run], bool]]:
    """A key's trial, and a function that says whether a `run` gives the reference's result on it."""
    trial = tunable_of(key).trial(key, device, tokens)
    return trial, functools.partial(trial.gives, reference(key)(*trial.checked()))


def uncompiled(wanted: Iterable[tuple[Key, Config, Device]]) -> list[tuple[Variant, Device]]:
    """The variants that these configs need and that have not been compiled, each once."""
    jobs = dict.fromkeys((variant, job[2]) for job in wanted for variant in variants(*job))
    return [job for job in jobs if not build.is_compiled(*job)]


def compile_together(wanted: Iterable[tuple[Key, Config, Device]], stop: Callable[[], bool] = lambda: False) -> None:
    """Compile in parallel what is missing, until `stop()`. An error is left for `make_launcher` to meet again."""
    missing = []
    for job in wanted:
        with contextlib.suppress(Exception):  # one key's error must not count against the others
            missing += uncompiled([job])
    compile_threads.compile_all(list(dict.fromkeys(missing)), stop)
