"""The settings: one definition gives the keyword, the file key, the flag and the variable. Imports no torch."""

import argparse
import difflib
import json
import os
import tomllib
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta

SWITCH_VARIABLE = "TUNED_KERNELS"
SWITCH_FLAG = "--use-tuned-kernels"
VARIABLE_PREFIX = "TUNED_KERNELS_"
FLAG_PREFIX = "--tuned-kernels-"
NO_FILE = "none"

_LARGEST_FILE = 2**20
_GLOBS = ("include", "exclude")
_DAY_S = 86400
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class SettingsError(ValueError):
    """A setting, or a file of them, that cannot be used."""


class Settings(msgspec.Struct, frozen=True):
    warmup_steps: Annotated[int, Meta(ge=1, description="steps before the freeze")] = 3
    route: Annotated[
        Literal["auto", "always"], Meta(description="auto, which leaves small calls to PyTorch, or always")
    ] = "auto"
    include: Annotated[tuple[str, ...], Meta(description="globs of the patches to apply, separated by commas")] = ("*",)
    exclude: Annotated[tuple[str, ...], Meta(description="globs of the patches to leave out, separated by commas")] = ()
    table: Annotated[str | None, Meta(description="the tuning table's file, on shared storage; none for no file")] = (
        None
    )
    tune_budget_s: Annotated[float, Meta(ge=0, le=_DAY_S, description="seconds that rank 0 may tune for")] = 30.0
    sync_timeout_s: Annotated[float, Meta(gt=0, le=_DAY_S, description="seconds that rank 0 waits for the others")] = (
        60.0
    )
    strict: Annotated[bool, Meta(description="raise an error in place of each warning")] = False
    report: Annotated[str | None, Meta(description="a folder for each rank's rank-N.json")] = None


_TYPES = typing.get_type_hints(Settings, include_extras=True)
_DESCRIPTIONS = {"config": "a YAML, JSON or TOML file of settings"} | {
    name: annotation.__metadata__[0].description for name, annotation in _TYPES.items()
}


def load(
    keywords: Mapping[str, Any],
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    flag_prefix: str = FLAG_PREFIX,
) -> Settings:
    """A keyword beats a flag, which beats a variable, which beats the file. Each of the three may name the file."""
    variables = {
        name.removeprefix(VARIABLE_PREFIX).lower(): value
        for name, value in environment.items()
        if name.startswith(VARIABLE_PREFIX) and value.strip()
    }
    given = _checked(variables, "variable", lambda name: VARIABLE_PREFIX + name.upper())
    given |= _checked(flags, "flag", lambda name: flag_prefix + name.replace("_", "-"))
    given |= _checked(keywords, "keyword")
    config = given.pop("config", None)
    return Settings(**((_read_file(Path(config)) if config else {}) | given))


def switch(environment: Mapping[str, str]) -> bool | None:
    """What TUNED_KERNELS says, if anything."""
    text = environment.get(SWITCH_VARIABLE, "").strip().lower()
    if text and text not in _BOOLEANS:
        raise SettingsError(f"variable {SWITCH_VARIABLE} is {environment[SWITCH_VARIABLE]!r}; it takes 1 or 0")
    return _BOOLEANS.get(text)


def as_variables(flags: Mapping[str, Any]) -> dict[str, str]:
    """The variables that say the same as these flags to another process, whatever its working folder."""
    return {
        VARIABLE_PREFIX + name.upper(): ",".join(value) + "," if name in _GLOBS else str(value)
        for name, value in _checked(flags, "flag").items()
    }


class Flag(argparse.Action):
    """Stores a setting's text. Globs add up over repeated flags."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, f"{earlier},{values}" if earlier and self.dest.endswith(_GLOBS) else values)


def add_flags(parser: Any, prefix: str, action: type[Flag] = Flag) -> None:
    """Add a flag for each setting to an argparse parser or group."""
    for name, description in _DESCRIPTIONS.items():
        bare = {"nargs": "?", "const": "true"} if name == "strict" else {}
        parser.add_argument(
            prefix + name.replace("_", "-"), action=action, help=description, metavar=name.upper(), **bare
        )


def flags_from(namespace: argparse.Namespace, prefix: str) -> dict[str, str]:
    """The settings among what a parser made of `add_flags`' flags."""
    values = {name: getattr(namespace, prefix.lstrip("-").replace("-", "_") + name, None) for name in _DESCRIPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def flags_in(arguments: Sequence[str]) -> dict[str, str]:
    """The settings on a command line whose other flags are unknown."""
    found: dict[str, str] = {}
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        if argument.startswith(FLAG_PREFIX):
            name, equals, value = argument.removeprefix(FLAG_PREFIX).partition("=")
            if not equals and following.startswith("--") and name != "strict":
                raise SettingsError(f"flag {argument} needs a value")
            value = value if equals else "true" if following.startswith("--") else following
            found[name.replace("-", "_")] = f"{found[name]},{value}" if name in _GLOBS and name in found else value
    return found


def nearest(name: str, known: Iterable[str] = _DESCRIPTIONS) -> str:
    return difflib.get_close_matches(name, known, n=1, cutoff=0)[0]


def _checked(
    values: Mapping[Any, Any], source: str, spell: Callable[[str], str] = str, known: Iterable[str] = _DESCRIPTIONS
) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for written, value in values.items():
        name = str(written).replace("-", "_")
        where = f"{source} {spell(name)}"
        if name not in known:
            raise SettingsError(f"{where} is not a setting; the nearest is {spell(nearest(name, known))}")
        if name in checked:
            raise SettingsError(f"{where} is given twice")
        try:
            checked[name] = _convert(name, value)
        except msgspec.ValidationError as error:
            hint = _DESCRIPTIONS[name]
            raise SettingsError(f"{where} is {value!r}: {error} ({hint})") from None
    return checked


def _convert(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        value = value.strip()
        if name == "strict":
            value = _BOOLEANS.get(value.lower(), value)
        elif name in _GLOBS:
            value = [glob.strip() for glob in value.split(",") if glob.strip()]
    value = msgspec.convert(value, _TYPES.get(name, str | None), strict=False)
    if name in ("config", "table", "report") and value is not None:
        if not value:
            raise msgspec.ValidationError("Expected a path")
        if value.lower() == NO_FILE:
            return NO_FILE if name == "table" else None
        return os.path.abspath(os.path.expanduser(value))  # the script may change its folder later
    return value


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _unique([(self.construct_object(key), self.construct_object(value, True)) for key, value in node.value])


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """YAML and JSON would let the last of two equal keys win, in silence."""
    names = set()
    for name, _ in pairs:
        if str(name) in names:
            raise ValueError(f"{name} is given twice")
        names.add(str(name))
    return {str(name): value for name, value in pairs}


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in (".yaml", ".yml", ".json", ".toml"):
        raise SettingsError(f"settings file {path} must end in .yaml, .yml, .json or .toml")
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is over 1 MiB")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".toml":
            values = tomllib.loads(text)
        elif path.suffix.lower() == ".json":
            values = json.loads(text, object_pairs_hook=_unique)
        else:
            values = yaml.load(text, _UniqueKeyLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingsError(f"settings file {path} cannot be read: {error}") from None
    if not isinstance(values, dict | None):
        raise SettingsError(f"settings file {path} must map names to values, and holds a {type(values).__name__}")
    return _checked(values or {}, f"{path}: key", known=_TYPES)
