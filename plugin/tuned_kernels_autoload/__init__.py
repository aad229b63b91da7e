"""Torch calls this at the end of its own import, in every process. It turns the plugin on in an unedited script."""

import os
import sys
from types import ModuleType

import wrapt

# Ours, and those of a framework's that may lead to ours.
_FLAGS = ("--use-tuned-kernels", "--tuned-kernels-", "--yaml-cfg", "--help")
# A parent that has the plugin on sets one of these.
_FROM_PARENT = ("_TUNED_KERNELS_FOR_WORKER", "_TUNED_KERNELS_FOR_RANKS")
# These read files that may hold our keys, which they would refuse.
_READERS = ("accelerate.commands.config.config_args", "transformers.hf_argparser", "trl.scripts.utils")


def autoload() -> None:
    if "_TUNED_KERNELS_COMPARE" in os.environ:
        from tuned_kernels.cli.compare import observers

        observers.start_up()
    elif (
        os.environ.get("TUNED_KERNELS", "0") not in ("", "0")
        or any(name in os.environ for name in _FROM_PARENT)
        or any(argument == "-h" or argument.replace("_", "-").startswith(_FLAGS) for argument in sys.argv)
    ):
        from tuned_kernels import startup

        startup.start_up()
    else:
        for name in _READERS:
            wrapt.register_post_import_hook(_teach_frameworks, name)


def _teach_frameworks(_: ModuleType) -> None:
    from tuned_kernels import startup

    startup.teach_frameworks()
