"""Draw the plots of docs/performance.md and fill its tables in, from the JSON files in docs/figures."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"
PEERS = ("PyTorch", "torch.compile", "Liger", "fla", "cuDNN")
NAMES = {"rms": "RMSNorm", "layer": "LayerNorm", "l2": "L2Norm", "add": "add + RMSNorm", "gated": "gated RMSNorm"}
STEP_VARIANTS = ("ours, fused head", "ours", "stock", "Liger", "torch.compile")
PROFILED = ("matrix products", "attention", "optimizer", "our kernels")


def load(name: str, suite: str | None = None) -> list[dict[str, Any]]:
    rows = json.loads((DOCS / "figures" / f"{name}.json").read_text())["rows"]
    return [row for row in rows if row.get("suite") == suite]


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def lead(row: dict[str, Any], peers: Iterable[str] = PEERS) -> float:
    """The fastest peer's time over ours, forward plus backward."""
    return min(sum(row["us"][peer]) for peer in peers if peer in row["us"]) / sum(row["us"]["ours"])


def norms(direction: int) -> str:
    """The table of the backward also has the lead."""
    columns = ("copy", "ours", "default", *PEERS)
    rows = [
        [
            f"{NAMES[row['op']]} {row['rows']}×{row['width']}{' fp32' if row['dtype'] == 'float32' else ''}",
            *(f"{row['us'][column][direction]:.0f}" if column in row["us"] else "" for column in columns),
            *[f"{lead(row):.2f}"] * direction,
        ]
        for row in load("norms", "peers")
    ]
    return table(("shape", *columns, *["lead"] * direction), rows)


def norm_means() -> str:
    def means(op: str) -> list[str]:
        rows = [row for row in load("norms", "peers") if row["op"] == op]
        return [f"{geometric_mean(lead(row, peers) for row in rows):.2f}" for peers in (["PyTorch"], ["Liger"], PEERS)]

    return table(
        ("times as fast as", "PyTorch", "Liger", "each shape's fastest peer"),
        ([NAMES[op], *means(op)] for op in ("rms", "layer")),
    )


def norm_limits() -> str:
    def worst(label: str, rows: list[dict[str, Any]], base: str = "copy") -> list[str]:
        ratios = [[row["us"]["ours"][direction] / row["us"][base][direction] for row in rows] for direction in (0, 1)]
        return [label, *(f"{extreme(each):.2f}" for each in ratios for extreme in (min, max))]

    rows = [
        worst(f"{NAMES[op]}, widths {least} to {most}, over the copy", chosen)
        for op in ("rms", "layer")
        for least, most in ((64, 8192), (12288, 16384), (32768, 131072))
        if (chosen := [row for row in load("norms", "widths") if row["op"] == op and least <= row["width"] <= most])
    ]
    rows.append(
        worst("width 4096, 4096 to 131,072 tokens, over the best candidate", load("norms", "tokens"), "best candidate")
    )
    return table(("our time", "forward, best", "forward, worst", "backward, best", "backward, worst"), rows)


def ragged() -> str:
    def slowest_share(name: str, direction: int) -> str:
        speeds = [row["moved_bytes"][direction] / row["us"]["ours"][direction] for row in load(name, "ragged")]
        return f"{min(speeds) / max(speeds):.1%}"

    cards = {"H100": "ragged_h100", "H200": "norms"}
    rows = ([card, slowest_share(name, 0), slowest_share(name, 1)] for card, name in cards.items())
    return table(("card", "forward", "backward"), rows)


def embedding(field: str, columns: tuple[str, ...]) -> str:
    rows = [
        [
            "{}×{}".format(*row["shape"]),
            row["shape"][2],
            row["ids"],
            *(f"{row[field][column]:.0f}" if column in row[field] else "declines" for column in columns),
        ]
        for row in load("embedding", "peers")
    ]
    return table(("table", "tokens", "ids", *columns), rows)


def of_jobs(field: str) -> list[dict[str, Any]]:
    """The rows of the training jobs that have this field, each with its job's title."""
    rows = json.loads((DOCS / "figures" / "steps.json").read_text())["rows"]
    titles = {row["suite"]: row["model"] for row in rows if "stock" in row.get("results", ())}
    return [row | {"model": titles[row["suite"]]} for row in rows if field in row and row["suite"] in titles]


def cells(row: dict[str, Any], field: str, names: Iterable[str]) -> list[str]:
    """Each variant's `ms`, or its `peak_bytes` in GiB."""
    unit = 2**30 if field == "peak_bytes" else 1
    return [f"{row[field][name] / unit:.1f}" if name in row[field] else "" for name in names]


def steps(field: str, variants: tuple[str, ...]) -> str:
    rows = ([row["model"], row["tokens"], *cells(row, field, variants)] for row in of_jobs(field))
    return table(("job", "tokens", *variants), rows)


def profiles() -> str:
    def times(ms: dict[str, float]) -> list[str]:
        """A kind that is too small to be listed counts in all else."""
        rest = ms["all"] - sum(ms.get(kind, 0) for kind in PROFILED)
        return [*(f"{ms[kind]:.1f}" if kind in ms else "" for kind in PROFILED), f"{rest:.1f}"]

    rows = ([row["model"], row["profile"], *times(row["gpu_ms"])] for row in of_jobs("profile"))
    return table(("job", "tokens", *PROFILED, "all else"), rows)


def families() -> str:
    (ms,) = (row["ms"] for row in load("steps", "families"))
    return table(ms, [[f"{each:.1f}" for each in ms.values()]])


def generation() -> str:
    variants = ("ours", "stock", "norms and embedding only")
    rows = ([row["model"], *(f"{row['ms'][name]:.2f}" for name in variants)] for row in load("steps", "generation"))
    return table(("model", *variants), rows)


def megatron() -> str:
    variants = ("ours", "stock", "stock with its fused loss")
    rows = [
        [
            "tied" if row["tied"] else "untied",
            row["tokens"],
            *cells(row, "ms", variants),
            *cells(row, "peak_bytes", variants[:2]),
        ]
        for row in sorted(load("megatron_step", "step"), key=lambda row: (row["tied"], row["tokens"]))
    ]
    return table(("output layer", "tokens", *(f"{name}, ms" for name in variants), "ours, GiB", "stock, GiB"), rows)


def retuning() -> str:
    rows = [
        [
            row["run"],
            f"{row['total_s']:.0f}",
            f"{sum(row['s'][3:]):.1f}",
            row["tunings_after_freeze"],
            row["compiles_after_freeze"],
        ]
        for row in load("retuning")
    ]
    return table(("run", "all steps, s", "after step 3, s", "tunings after it", "compiles after it"), rows)


def many_tables() -> str:
    fields = ("step_us", "forward_gpu_us", "backward_gpu_us", "backward_floor_us")
    rows = [
        [row["name"], *(f"{row[name]:.0f}" if name in row else "" for name in fields)]
        for row in load("tables", "tables")
    ]
    return table(("", "step, wall", "forward, GPU", "backward and update, GPU", "its floor"), rows)


def one_bag() -> str:
    rows = [
        [
            "{}×{}".format(*row["shape"]),
            f"{row['ids']:,}",
            *(f"{us:.0f}" for name in ("backward_gpu_us", "forward_and_backward_us") for us in row[name].values()),
        ]
        for row in (*load("tables", "single"), *load("tables", "routing"))
    ]
    return table(("table", "ids", "our backward", "PyTorch's backward", "our call", "PyTorch's call"), rows)


def plot_retuning() -> None:
    figure, panel = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for row, marker in zip(load("retuning"), ".x", strict=True):
        panel.semilogy(range(1, len(row["s"]) + 1), row["s"], marker, label=row["run"])
    panel.set(xlabel="step", ylabel="seconds for a step")
    panel.legend()
    figure.savefig(DOCS / "figures" / "retuning.png")


def plot_bandwidth() -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
    for direction, (panel, title) in enumerate(zip(panels, ("forward", "backward"), strict=True)):
        for label, name, ops in (
            ("device copy", "copy", ("rms", "layer")),
            ("RMSNorm", "ours", ("rms",)),
            ("LayerNorm", "ours", ("layer",)),
        ):
            rows = sorted((row for row in load("norms", "widths") if row["op"] in ops), key=lambda row: row["width"])
            speeds = [row["moved_bytes"][direction] / row["us"][name][direction] / 1e6 for row in rows]
            panel.semilogx([row["width"] for row in rows], speeds, "." if name == "copy" else ".-", base=2, label=label)
        panel.set(title=title, xlabel="width", ylim=(0, 4.5))
    panels[0].set_ylabel("TB/s")
    panels[0].legend()
    figure.savefig(DOCS / "figures" / "bandwidth.png")


def plot_steps() -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
    rows = [row for row in of_jobs("ms") if row["suite"] == "qwen3"]
    bars = (
        ("stock", "stock", "#9e9e9e"),
        ("Liger", "Liger", "#e69f00"),
        ("torch.compile", "torch.compile", "#56b4e9"),
        ("ours, fused head", "tuned-kernels", "#00694e"),
    )
    for panel, field, title in zip(panels, ("ms", "peak_bytes"), ("Step time, ms", "Peak memory, GiB"), strict=True):
        for place, (name, label, color) in enumerate(bars):
            heights = [float(cells(row, field, [name])[0]) for row in rows]
            places = [index + (place - 1.5) * 0.22 for index in range(len(rows))]
            panel.bar_label(panel.bar(places, heights, 0.21, color=color, label=label), fmt="%.0f", fontsize=8)
        panel.set_xticks(range(len(rows)), [f"{row['tokens']:,}" for row in rows])
        panel.set(title=title, xlabel="tokens in a step of Qwen3-0.6B", yticks=[])
        panel.spines[["top", "right", "left"]].set_visible(False)
    panels[1].legend(frameon=False)
    figure.savefig(DOCS / "figures" / "steps.png")


def main() -> None:
    plot_bandwidth()
    plot_steps()
    plot_retuning()
    tables = {
        "steps": steps("ms", (*STEP_VARIANTS, "norms and embedding only", "floor")),
        "step memory": steps("peak_bytes", STEP_VARIANTS),
        "profiles": profiles(),
        "generation": generation(),
        "families": families(),
        "megatron": megatron(),
        "retuning": retuning(),
        "tables": many_tables(),
        "one bag": one_bag(),
        "norm means": norm_means(),
        "norms forward": norms(0),
        "norms backward": norms(1),
        "norm limits": norm_limits(),
        "ragged": ragged(),
        "main_grad": embedding("main_grad_us", ("floor", "ours", "stock Megatron", "Megatron fused", "index_add_")),
        "dense": embedding("dense_us", ("ours", "PyTorch")),
    }
    page = DOCS / "performance.md"
    page.write_text(
        re.sub(r"(<!-- table: (.+) -->\n)(?:\|.*\n)*", lambda mark: f"{mark[1]}{tables[mark[2]]}\n", page.read_text())
    )


if __name__ == "__main__":
    main()
