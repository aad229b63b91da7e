"""The `tuned-kernels` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from tuned_kernels import flags, settings
from tuned_kernels.cli import launch


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Cut here: argparse would drop a later `--`, which belongs to the command.
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    own, command = arguments[:cut], arguments[cut + 1 :]

    parser = argparse.ArgumentParser(
        prog="tuned-kernels", description="Tuned Triton kernels for unmodified training scripts."
    )
    parser.add_argument("--version", action="version", version=version("tuned-kernels"))
    commands = parser.add_subparsers(dest="name", required=True, metavar="{launch,demo,doctor}")
    launcher = commands.add_parser(
        "launch",
        usage="%(prog)s [options] -- COMMAND...",
        help="run a command with the plugin on",
        description="Run python, torchrun or accelerate launch with the plugin on in every process.",
        allow_abbrev=False,
    )
    flags.add_settings(launcher, "--")
    commands.add_parser("demo", help="train a small Qwen3 on two ranks, beside a stock run")
    commands.add_parser("doctor", help="show versions and the device, and check the kernels")

    options, unknown = parser.parse_known_args(own)
    try:
        if options.name == "launch":
            if unknown and unknown[0].startswith("--"):
                flag = unknown[0].partition("=")[0]
                nearest = settings.nearest(flag.removeprefix(settings.FLAG_PREFIX)).replace("_", "-")
                raise settings.SettingsError(f"flag {flag} is not a setting; the nearest is --{nearest}")
            if unknown or not command:
                launcher.error("put the command after --, as in: tuned-kernels launch -- python train.py")
            launch.run(flags.parsed(options, "--"), command)
        elif unknown or command:
            parser.error(f"{options.name} takes no arguments")
        else:
            importlib.import_module(f"{__name__}.{options.name}").run()  # these import torch, which is slow
    except settings.SettingsError as error:
        parser.exit(2, f"tuned-kernels: {error}\n")
