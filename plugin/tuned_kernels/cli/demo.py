"""`tuned-kernels demo`: start two ranks, show their progress, and set their runs beside the stock ones."""

import importlib.util
import os
import statistics
import sys
import tempfile
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from tuned_kernels import settings

_RANKS = 2


def run() -> None:
    if importlib.util.find_spec("transformers") is None:
        sys.exit("tuned-kernels: the demo needs Transformers: pip install transformers")
    # The ranks turn the plugin on themselves, after their stock run.
    for name in [name for name in os.environ if name.startswith(settings.SWITCH_VARIABLE)]:
        del os.environ[name]
    import torch.multiprocessing

    from tuned_kernels.cli import demo_rank

    console = Console(highlight=False, markup=False)
    gpus = 0 if os.environ.get("TRITON_INTERPRET") == "1" else torch.cuda.device_count()
    if gpus:
        sharing = "one rank a GPU" if gpus >= _RANKS else "two gloo ranks that share it"
        console.print(f"Training a small Qwen3 on {torch.cuda.get_device_name()}, {sharing}.")
    else:
        os.environ["TRITON_INTERPRET"] = "1"
        console.print("No GPU: the kernels run in Triton's interpreter, to show results and not speed.")

    messages = torch.multiprocessing.get_context("spawn").SimpleQueue()
    results: dict[int, demo_rank.Result] = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Progress(console=console, disable=not console.is_terminal) as progress,
    ):
        ranks = torch.multiprocessing.spawn(demo_rank.main, (_RANKS, gpus, folder, messages), _RANKS, join=False)
        task = progress.add_task("starting the ranks", total=2 * demo_rank.STEPS)
        finished = False
        while not finished:
            finished = ranks.join(timeout=0.1)  # raises if a rank has failed
            while not messages.empty():
                message = messages.get()
                if isinstance(message, demo_rank.Result):
                    results[message.rank] = message
                else:
                    progress.update(task, description=message, advance=1)
                    if not console.is_terminal:
                        console.print(message)

    for rank in range(_RANKS):
        console.print(f"\n{results[rank].report}", soft_wrap=True)
    console.print()
    console.print(_losses([results[rank] for rank in range(_RANKS)]))
    if gpus:
        stock, tuned = (
            statistics.median(each.seconds for each in run[demo_rank.WARMUP_STEPS :]) * 1000
            for run in (results[0].stock, results[0].tuned)
        )
        console.print(f"Median step after the warm-up: stock {stock:.1f} ms, tuned {tuned:.1f} ms.")


def _losses(results: list[Any]) -> Table:
    table = Table("step", box=None)
    for result in results:
        for heading in (f"rank {result.rank} tokens", "stock loss", "tuned loss"):
            table.add_column(heading, justify="right")
    for index in range(len(results[0].stock)):
        pairs = [(result.stock[index], result.tuned[index]) for result in results]
        table.add_row(
            str(index + 1),
            *(cell for stock, tuned in pairs for cell in (str(stock.tokens), f"{stock.loss:.4f}", f"{tuned.loss:.4f}")),
        )
    return table
