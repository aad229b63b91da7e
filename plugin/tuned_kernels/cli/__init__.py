"""The `tuned-kernels` command. The subcommands that need torch are imported when they run, since torch is slow."""

import argparse
import difflib
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tuned_kernels import __version__, requirements, settings
from tuned_kernels.cli import demo, launch, report
from tuned_kernels.cli.errors import CommandError
from tuned_kernels.settings import flags
from tuned_kernels.settings.errors import printable

_WIDEST = 2**18
_LARGEST_COUNT = 10**6
_COMPARE_OPTIONS = ("--steps", "--json", "--timeout")
_DTYPES = ("bfloat16", "float16", "float32")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="tuned-kernels", description="Tuned Triton kernels for unmodified training scripts."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="name", required=True, metavar="{launch,compare,tune,report,doctor,demo}")
    launcher, comparer = _add_launch(commands), _add_compare(commands)
    _add_tune(commands)
    reporter = commands.add_parser("report", help="set the ranks' reports side by side, and check the freeze")
    reporter.add_argument("folder", type=Path, metavar="FOLDER", help="where the job wrote its rank-N.json")
    commands.add_parser("doctor", help="show versions, the device and the patches, and check the kernels")
    commands.add_parser("demo", help="train a small Qwen3 on two ranks, beside a stock run")

    try:
        if arguments[:1] == ["launch"]:
            _, given, command = _parse_job(launcher, arguments[1:])
            launch.run(given, command)
        if arguments[:1] == ["compare"]:
            from tuned_kernels.cli.compare import command as compare

            options, given, command = _parse_job(comparer, arguments[1:])
            _refuse_misspelt_options(given)
            compare.run(given, command, options.steps, options.timeout, options.json)
        _run(parser.parse_args(arguments))
    except (CommandError, settings.SettingsError) as error:
        parser.exit(2, f"tuned-kernels: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)  # as a shell reports it


def _run(options: argparse.Namespace) -> None:
    if options.name == "report":
        report.run(options.folder)
    elif problem := requirements.triton_problem():
        raise CommandError(problem)
    elif options.name == "demo":
        demo.run()
    elif options.name == "doctor":
        from tuned_kernels.cli import doctor

        doctor.run()
    else:
        from tuned_kernels.cli import tune

        tune.run(options.model, options.width, options.dtype or _DTYPES[:1], flags.parsed(options, "--"))


def _add_launch(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "launch",
        usage="%(prog)s [options] -- COMMAND...",
        help="run a command with the plugin on",
        description="Run python, torchrun or accelerate launch with the plugin on in every process.",
        allow_abbrev=False,
    )
    flags.add_settings(parser, "--")
    return parser


def _add_compare(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "compare",
        usage="%(prog)s [options] -- COMMAND...",
        help="run a job with the plugin off and on, and compare its speed, memory and loss",
        description="Run a job twice, with the plugin off and then on, and kill each run after a few steps. "
        "Whatever the job does until then, such as logging or saving a checkpoint, happens twice.",
        allow_abbrev=False,
    )
    count = _whole_number(_LARGEST_COUNT)
    parser.add_argument("--steps", type=count, default=20, metavar="N", help="to time, past the warm-up (20)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="a file for the figures")
    parser.add_argument("--timeout", type=count, default=1800, metavar="SECONDS", help="to wait for a step (1800)")
    flags.add_settings(parser, "--")
    return parser


def _parse_job(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, dict[str, str], list[str]]:
    """Return the options, the settings among them, and the command."""
    # Cut here: argparse would drop a later `--`, which belongs to the command.
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    (options, unknown), command = parser.parse_known_args(arguments[:cut]), arguments[cut + 1 :]
    if not command or (unknown and not unknown[0].startswith("--")):
        parser.error(f"put the command after --, as in: {parser.prog} -- python train.py")
    return options, flags.parsed(options, "--", unknown), command


def _refuse_misspelt_options(given: Iterable[str]) -> None:
    """The check of the settings knows no option of `compare`, and would answer --step with --warmup-steps."""
    known = [*_COMPARE_OPTIONS, *(f"--{name.replace('_', '-')}" for name in settings.DESCRIPTIONS)]
    for flag in (f"--{name}" for name in given):
        (nearest,) = difflib.get_close_matches(flag, known, n=1, cutoff=0)
        if nearest in _COMPARE_OPTIONS:
            raise CommandError(f"flag {printable(flag)} is not an option; the nearest is {nearest}")


def _add_tune(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="build a table ahead of a job",
        description="Tune the keys of a Transformers model, or of some widths, on this machine's GPU.",
        allow_abbrev=False,
    )
    parser.add_argument("model", nargs="?", type=Path, metavar="MODEL", help="a config.json, or its folder")
    parser.add_argument(
        "--width",
        action="append",
        type=_whole_number(_WIDEST),
        default=[],
        help="of a layer, such as the hidden size; may be repeated",
    )
    parser.add_argument(
        "--dtype", action="append", choices=_DTYPES, help="that the job computes in (bfloat16); may be repeated"
    )
    parser.add_argument("--table", metavar="FILE", help="the table to add to, in place of the setting's")


def _whole_number(largest: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= largest):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {largest}")
        return int(text)

    return number
