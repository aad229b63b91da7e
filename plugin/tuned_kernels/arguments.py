"""The plugin's flags in a script's own argparse parser."""

import argparse
from typing import Any

from tuned_kernels import session, settings


class _Flag(settings.Flag):
    """Takes effect as it is parsed, so that the script has nothing more to call."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        super().__call__(parser, namespace, True if self.nargs == 0 else values)
        if session.is_enabled() or namespace.use_tuned_kernels:
            try:
                session.enable_with_flags(settings.flags_from(namespace, settings.FLAG_PREFIX))
            except settings.SettingsError as error:
                parser.error(str(error))


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--use-tuned-kernels` and a `--tuned-kernels-*` flag for each setting. Parsing them turns the plugin on."""
    group = parser.add_argument_group("tuned kernels")
    group.add_argument(
        settings.SWITCH_FLAG,
        action=_Flag,
        nargs=0,
        default=False,
        help="run norms and the embedding backward on tuned Triton kernels",
    )
    settings.add_flags(group, settings.FLAG_PREFIX, _Flag)
    return parser
