"""Build every norm class of the installed Transformers, call it with the plugin on, and print what became of each.

python scripts/huggingface/norm_census.py      # the table of docs/transformers.md
"""

import contextlib
import importlib
import inspect
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import transformers

import tuned_kernels as tk
from tuned_kernels.state import current

WIDTH = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Specimen:
    """A layer with random weights, and arguments that it accepts."""

    layer: torch.nn.Module
    arguments: list[torch.Tensor]


def norm_classes() -> Iterator[type[torch.nn.Module]]:
    for file in sorted(Path(transformers.__path__[0]).glob("models/*/modeling_*.py")):
        if re.search(r"^class \w*Norm", file.read_text(encoding="utf-8"), re.MULTILINE):
            with contextlib.suppress(ImportError):  # a few need torchaudio or timm
                module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
                for name, value in list(vars(module).items()):
                    is_layer = isinstance(value, type) and issubclass(value, torch.nn.Module)
                    if is_layer and "Norm" in name and value.__module__ == module.__name__:
                        yield value


def specimens(kind: type[torch.nn.Module]) -> list[Specimen]:
    """One for each way to call it: a gate may be optional. None unless it normalises each row by itself."""
    with contextlib.suppress(Exception):  # it needs a model's config, say
        layer = kind(**_required(kind)).to(DEVICE)
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter)
        taken = list(inspect.signature(layer.forward).parameters)
        counts = (1, 2) if "gate" in taken[1:2] else (1,)
        tried = [Specimen(layer, list(torch.randn(count, 2, 3, WIDTH, device=DEVICE))) for count in counts]
        return [each for each in tried if _reduces_rows(each)]
    return []


def _required(kind: type) -> dict[str, Any]:
    parameters = [*inspect.signature(kind).parameters.values()]
    if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return _required(kind.__mro__[1])
    guesses = {"config": _Config(), "group_size": WIDTH // 2, "eps": 1e-5, "num_heads": 2}
    required = (each for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD)
    return {each.name: guesses.get(each.name, WIDTH) for each in required}


class _Config:
    def __getattr__(self, name: str) -> Any:
        return 1e-5 if "eps" in name else WIDTH


def _reduces_rows(specimen: Specimen) -> bool:
    """Whether a change to one element moves others of its row, and none of another row."""
    x, *rest = specimen.arguments
    changed = x.clone()
    changed[0, 0, 0] += 3
    with contextlib.suppress(Exception):
        moved = specimen.layer(x, *rest) != specimen.layer(changed, *rest)
        is_norm = moved.shape == x.shape and not any(specimen.layer.children())
        return bool(is_norm and moved[0, 0, 1] and moved.sum() == moved[0, 0].sum())
    return False


def kernel_calls() -> dict[str, int]:
    """A whole report, with its hundreds of patches, is slow to make."""
    return Counter({op: count for (op, reason), count in current().journal.calls.items() if reason is None})


def outcome(specimen: Specimen) -> tuple[str, bool]:
    """The op whose kernel takes the call, or the reason why none does; and which of the two that is."""
    before = kernel_calls()
    specimen.layer(*specimen.arguments)
    for op, calls in kernel_calls().items():
        if calls > before[op]:
            return op, True
    name, report = type(specimen.layer).__name__, tk.report()
    reasons = [each["reason"].partition(f"{name}: ")[2] for each in report.fallbacks]
    reasons += [each["reason"] for each in report.patches if each["name"].endswith(f".{name}")]
    return next(filter(None, reasons), "it has no patch until a model that holds it is built"), False


def main() -> None:
    found = {kind: specimens(kind) for kind in norm_classes()}
    tk.enable(route="always", table="none")
    rows = defaultdict(list)
    for kind, calls in found.items():
        if calls:
            text, swapped = outcome(calls[-1])
            rows[not swapped, f"`{text}`" if swapped else f"left alone: {text}"].append(kind.__name__)
    total, left = sum(map(len, rows.values())), sum(len(names) for (alone, _), names in rows.items() if alone)
    print(f"Transformers {transformers.__version__} has {len(found)} layers with `Norm` in their names. ", end="")
    print(f"{total} normalise the last dimension,\nand {total - left} of those are swapped.\n")
    print("| runs on | classes | such as |\n|---|---|---|")
    for (_, text), names in sorted(rows.items(), key=lambda row: (row[0][0], -len(row[1]))):
        print(f"| {text} | {len(names)} | {', '.join(f'`{name}`' for name in names[:2])} |")


if __name__ == "__main__":
    main()
