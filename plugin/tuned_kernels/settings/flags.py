"""The settings as flags. argparse reads them, in a script's parser or in one of ours. This module imports no torch."""

import argparse
import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tuned_kernels.settings import BOOLEANS, DESCRIPTIONS, FLAG_PREFIX, GLOBS, SettingsError, boolean

SWITCH = "--use-tuned-kernels"

# Told of the switch, or None if there has been none, and of the settings, each time that one of our flags is parsed.
Act = Callable[[bool | None, dict[str, str]], None]


class _Flag(argparse.Action):
    """Stores a flag's value, in `aside` if there is one. Globs add up over repeated flags.

    With an `act`, the flag takes effect as it is parsed, so that the script has nothing more to call.
    """

    def __init__(self, act: Act | None = None, aside: argparse.Namespace | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._act, self._aside = act, aside

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        namespace = self._aside or namespace
        if self.dest.endswith(GLOBS) and (earlier := getattr(namespace, self.dest, None)):
            values = f"{earlier},{values}"
        try:
            is_switch = SWITCH in self.option_strings
            setattr(namespace, self.dest, boolean(values or "true", f"flag {SWITCH}") if is_switch else values)
            if self._act:
                switch = getattr(namespace, "use_tuned_kernels", None)
                # Only a switch that is set aside takes the word false. Elsewhere false is its default.
                self._act(switch if self._aside else switch or None, parsed(namespace, FLAG_PREFIX))
        except SettingsError as error:
            parser.error(str(error))


def add_arguments(parser: argparse.ArgumentParser, act: Act, unseen: bool = False) -> argparse.ArgumentParser:
    """Add `--use-tuned-kernels` and a `--tuned-kernels-*` flag for each setting.

    With `unseen`, the flags leave nothing in the parser's result, and the switch may be followed by true or false.
    """
    group = parser.add_argument_group("tuned kernels")
    action: Any = functools.partial(_Flag, act, argparse.Namespace() if unseen else None)
    with contextlib.suppress(argparse.ArgumentError):  # both the script and a patch of its framework may add them
        group.add_argument(
            *_spellings(SWITCH),
            action=action,
            nargs="?" if unseen else 0,
            default=argparse.SUPPRESS if unseen else False,
            metavar="TRUE_OR_FALSE",
            help="run the model's layers on tuned Triton kernels",
        )
        add_settings(group, FLAG_PREFIX, action, argparse.SUPPRESS if unseen else None)
    return parser


def add_settings(parser: Any, prefix: str, action: Any = _Flag, default: Any = None) -> None:
    """Add a flag for each setting to an argparse parser or group."""
    for name, description in DESCRIPTIONS.items():
        bare = {"nargs": "?", "const": "true"} if name == "strict" else {}
        parser.add_argument(
            *_spellings(prefix + name), action=action, default=default, help=description, metavar=name.upper(), **bare
        )


def parsed(namespace: argparse.Namespace, prefix: str, unknown: Sequence[str] = ()) -> dict[str, str]:
    """Return the settings that a parser has found. Misspelt ones are included, for `settings.load` to point out."""
    values = {name: getattr(namespace, prefix.lstrip("-").replace("-", "_") + name, None) for name in DESCRIPTIONS}
    misspelt = {each.removeprefix(prefix).partition("=")[0]: "" for each in unknown if each.startswith(prefix)}
    return misspelt | {name: value for name, value in values.items() if value is not None}


def concerns_us(arguments: Sequence[str]) -> bool:
    """Return whether a command line has a flag of ours, or asks for the list of flags."""
    return any(each in ("-h", "--help") or each.startswith((SWITCH, FLAG_PREFIX)) for each in _in_hyphens(arguments))


def switch_in(arguments: Sequence[str], default: bool = False) -> bool:
    """Return whether a script's command line turns the plugin on, or `default` if it does not say."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(SWITCH, nargs="?", const="true", default=str(default))
    word = parser.parse_known_args(_in_hyphens(arguments))[0].use_tuned_kernels
    is_the_scripts_own = word in arguments and word.lower() not in BOOLEANS  # it only happens to follow the switch
    return is_the_scripts_own or boolean(word, f"flag {SWITCH}")


def settings_in(arguments: Sequence[str]) -> dict[str, str]:
    """Return the settings on a script's command line."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_settings(parser, FLAG_PREFIX)
    try:
        namespace, unknown = parser.parse_known_args(_in_hyphens(arguments))
    except argparse.ArgumentError as error:
        raise SettingsError(f"flag {str(error.argument_name).partition('/')[0]} needs a value") from None
    return parsed(namespace, FLAG_PREFIX, unknown)


def _in_hyphens(arguments: Sequence[str]) -> list[str]:
    """Spell each flag with hyphens, and drop `--`, after which argparse would not look for ours."""
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), each) for each in arguments if each != "--"]


def _spellings(flag: str) -> list[str]:
    """Transformers' users write underscores."""
    name = flag.removeprefix("--")
    return list(dict.fromkeys(("--" + name.replace("_", "-"), "--" + name.replace("-", "_"))))
