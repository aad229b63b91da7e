"""What tuning knows of the experts' kernels: their candidates, their examples, their trials and their records."""

from collections.abc import Callable
from typing import Any

import triton

from tuned_kernels.ops.experts import reference
from tuned_kernels.ops.experts.keys import OP, CombineKey, Mixture, MixtureConfig, SortKey, SpreadKey
from tuned_kernels.ops.experts.launch import Combine, Sort, Spread, vector_of
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import itemsize
from tuned_kernels.tuning.families import Family, Key, Tunable
from tuned_kernels.tuning.trials import CHECKED_ELEMENTS, INPUT_BYTES, Random, Trial

_SHAPES = ((8, 8), (4, 4))  # warps, and the vectors that each thread has in flight
_TRIAL_EXPERTS = 8
_PLAIN = Mixture(2048, 8, "bfloat16", "bfloat16")
_WEIGHTED = Mixture(2048, 8, "bfloat16", "bfloat16", "float32")


def _candidates(key: SortKey | SpreadKey | CombineKey, device: Device) -> list[MixtureConfig]:
    mixture = key.mixture
    all_slots, whole_row = triton.next_power_of_2(mixture.top_k), triton.next_power_of_2(mixture.width)
    if device.interpreted:  # where a program costs the same at any size
        return [MixtureConfig(4, min(all_slots, 8), min(whole_row, chunk)) for chunk in (4096, 1024)]
    configs, in_warp = [], device.warp_size * vector_of(mixture)
    for warps, loads in _SHAPES:
        slots = min(all_slots, loads)
        chunk = min(whole_row, warps * in_warp * loads // slots)
        configs.append(MixtureConfig(max(min(warps, chunk // in_warp), 1), slots, chunk))
    return configs


def _trial(key: SortKey | SpreadKey | CombineKey, device: Device, tokens: int | None) -> Trial:
    mixture, random = key.mixture, Random(device)
    width, top_k = mixture.width, mixture.top_k
    count = tokens or (3 if device.interpreted else INPUT_BYTES // (top_k * width * itemsize(mixture.rows)) + 1)

    def arguments(count: int) -> list[Any]:
        x = random.normal(mixture.tokens, count, width)
        # The last id is that of another rank's expert.
        ids = random.skewed_ids(getattr(key, "ids", "int64"), count * top_k, _TRIAL_EXPERTS + 2).view(count, top_k)
        if isinstance(key, SortKey):
            return [x, ids, _TRIAL_EXPERTS]
        places = reference.sort(None, x[:, :1], ids, _TRIAL_EXPERTS)[1]
        rows, weights = random.normal(mixture.rows, count * top_k, width), random.normal(mixture.weights, count, top_k)
        return (
            [rows, places, weights] if isinstance(key, CombineKey) else [x, places, weights, rows if key.dots else None]
        )

    checked = arguments(min(count, CHECKED_ELEMENTS // (top_k * width) + 1))
    return Trial([arguments(count), arguments(count)], lambda: checked)


def _tunable(launcher: Any, computed: Callable[..., Any], examples: dict[str, Key]) -> Tunable:
    return Tunable(
        key=type(next(iter(examples.values()))),
        config=MixtureConfig,
        examples=examples,
        candidates=_candidates,
        variants=launcher.variants,
        launcher=launcher,
        reference=computed,
        trial=_trial,
    )


FAMILY = Family(
    name="experts",
    ops=(OP,),
    tunables=(
        _tunable(Sort, reference.sort, {"experts' sort": SortKey(_PLAIN, "int64")}),
        _tunable(
            Combine,
            reference.combine,
            {"experts' sum": CombineKey(_WEIGHTED), "experts' sort backward": CombineKey(_PLAIN)},
        ),
        _tunable(Spread, reference.spread, {"experts' sum backward": SpreadKey(_WEIGHTED, True)}),
    ),
    with_frozen_weights=lambda key: [SpreadKey(key.mixture, False)] if isinstance(key, SpreadKey) else [],
)
