"""The settings on a command line: in an argparse parser, or among flags that are unknown. Imports no torch."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tuned_kernels import settings
from tuned_kernels.settings import DESCRIPTIONS, FLAG_PREFIX, GLOBS, SettingsError

SWITCH = "--use-tuned-kernels"

Act = Callable[[bool, dict[str, str]], None]  # told of the switch and the settings each time that one is parsed


class _Setting(argparse.Action):
    """Stores a setting's text. Globs add up over repeated flags."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, f"{earlier},{values}" if earlier and self.dest.endswith(GLOBS) else values)


class _Acting(_Setting):
    """Takes effect as it is parsed, so that the script has nothing more to call."""

    def __init__(self, *arguments: Any, act: Act, aside: argparse.Namespace | None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._act, self._aside = act, aside

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        namespace = self._aside or namespace
        try:
            if SWITCH in self.option_strings:
                values = _switch_value(values or "true")
            super().__call__(parser, namespace, values)
            self._act(getattr(namespace, "use_tuned_kernels", False), parsed(namespace, FLAG_PREFIX))
        except SettingsError as error:
            parser.error(str(error))


def add_arguments(parser: argparse.ArgumentParser, act: Act) -> argparse.ArgumentParser:
    """Add `--use-tuned-kernels` and a `--tuned-kernels-*` flag for each setting."""
    _add_acting(parser, act, None, nargs=0, default=False)
    return parser


def add_unseen(parser: argparse.ArgumentParser, act: Act) -> None:
    """The same flags, which leave nothing in the parser's result. The switch may be followed by true or false."""
    _add_acting(parser, act, argparse.Namespace(), nargs="?", default=argparse.SUPPRESS, metavar="TRUE_OR_FALSE")


def _add_acting(parser: argparse.ArgumentParser, act: Act, aside: argparse.Namespace | None, **switch: Any) -> None:
    group = parser.add_argument_group("tuned kernels")
    action: Any = functools.partial(_Acting, act=act, aside=aside)
    try:
        group.add_argument(
            *_spellings(SWITCH),
            action=action,
            help="run norms and the embedding backward on tuned Triton kernels",
            **switch,
        )
    except argparse.ArgumentError:  # both the script and a patch of its framework add them
        return
    add_settings(group, FLAG_PREFIX, action, argparse.SUPPRESS if aside else None)


def add_settings(parser: Any, prefix: str, action: Any = _Setting, default: Any = None) -> None:
    """Add a flag for each setting to an argparse parser or group."""
    for name, description in DESCRIPTIONS.items():
        bare = {"nargs": "?", "const": "true"} if name == "strict" else {}
        parser.add_argument(
            *_spellings(prefix + name), action=action, default=default, help=description, metavar=name.upper(), **bare
        )


def parsed(namespace: argparse.Namespace, prefix: str) -> dict[str, str]:
    """The settings among what a parser made of `add_settings`' flags."""
    values = {name: getattr(namespace, prefix.lstrip("-").replace("-", "_") + name, None) for name in DESCRIPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def switch_in(arguments: Sequence[str]) -> bool:
    """Whether a command line turns the plugin on. A word after the switch may be the script's own."""
    wanted = False
    for flag, attached, following in _flags(arguments):
        if flag == SWITCH:
            wanted = settings.as_boolean(following) is not False if attached is None else _switch_value(attached)
    return wanted


def settings_in(arguments: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for flag, attached, following in _flags(arguments):
        if flag.startswith(FLAG_PREFIX):
            name = flag.removeprefix(FLAG_PREFIX).replace("-", "_")
            value = following if attached is None else attached
            if value is None and name != "strict":
                raise SettingsError(f"flag {flag} needs a value")
            value = "true" if value is None else value
            found[name] = f"{found[name]},{value}" if name in GLOBS and name in found else value
    return found


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str | None, str | None]]:
    """Each argument in hyphens, what follows its `=`, and the next argument unless that is a flag."""
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        flag, equals, attached = argument.partition("=")
        yield flag.replace("_", "-"), attached if equals else None, None if following.startswith("--") else following


def _switch_value(text: str) -> bool:
    value = settings.as_boolean(text)
    if value is None:
        raise SettingsError(f"flag {SWITCH} is {text!r}; it takes true, false or nothing")
    return value


def _spellings(flag: str) -> list[str]:
    """Transformers' users write underscores."""
    name = flag.removeprefix("--")
    return list(dict.fromkeys(("--" + name.replace("_", "-"), "--" + name.replace("-", "_"))))
