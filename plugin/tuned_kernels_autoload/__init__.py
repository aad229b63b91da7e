"""Torch calls this at the end of its own import, in every process. It turns the plugin on in an unedited script."""

import os
import sys

# Ours, and those of a framework's that may lead to ours.
_FLAGS = ("--use-tuned-kernels", "--tuned-kernels-", "--yaml-cfg", "--help")


def autoload() -> None:
    if "_TUNED_KERNELS_COMPARE" in os.environ:
        from tuned_kernels.cli.compare import observers

        observers.start_up()
    elif (
        os.environ.get("TUNED_KERNELS", "0") not in ("", "0")
        or any(argument == "-h" or argument.replace("_", "-").startswith(_FLAGS) for argument in sys.argv)
        or any(map(_is_accelerate, sys.orig_argv))
    ):
        from tuned_kernels import startup

        startup.start_up()


def _is_accelerate(argument: str) -> bool:
    name = os.path.basename(argument)
    return name in ("accelerate", "accelerate-launch") or name.startswith("accelerate.commands.")
