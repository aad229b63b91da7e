"""The settings: one definition gives the keyword, the file key, the flag and the variable. Imports no torch."""

import difflib
import json
import os
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote

import msgspec
from msgspec import Meta

from tuned_kernels.settings import files, keys, parsers, paths
from tuned_kernels.settings.errors import SettingsError as SettingsError
from tuned_kernels.settings.errors import shown

SWITCH_VARIABLE = "TUNED_KERNELS"
KEPT_OFF_VARIABLE = "_TUNED_KERNELS_KEPT_OFF"  # `compare` sets it for its stock run, whose job may set the switch
VARIABLE_PREFIX = "TUNED_KERNELS_"
FLAG_PREFIX = "--tuned-kernels-"
NO_FILE = "none"
GLOBS = ("include", "exclude")

_HANDED_DOWN = "_TUNED_KERNELS_FROM_LAUNCHER"
_PATHS = ("config", "table", "report")
_LONGEST_NAME = 100
_LONGEST_GLOBS = 8192  # bytes; they must fit into one variable of a worker's environment
_DAY_S = 86400
BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class Settings(msgspec.Struct, frozen=True):
    warmup_steps: Annotated[int, Meta(ge=1, le=2**63 - 1, description="steps before the freeze")] = 3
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
    fuse_head: Annotated[
        Literal["auto", "always", "never"],
        Meta(description="where to fuse the output layer with the loss: auto, in Trainer's step; always; or never"),
    ] = "auto"


_TYPES = typing.get_type_hints(Settings, include_extras=True)
DESCRIPTIONS = {"config": "a YAML, JSON or TOML file of settings"} | {
    name: annotation.__metadata__[0].description for name, annotation in _TYPES.items()
}


def load(
    keywords: Mapping[str, Any],
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    flag_prefix: str = FLAG_PREFIX,
) -> Settings:
    """A keyword beats a flag, which beats a variable, which beats the file. Each of the three may name the file."""
    given = _handed_down(environment) | _variables(environment)
    given |= _checked(flags, "flag", lambda name: flag_prefix + name.replace("_", "-"))
    given |= _checked(keywords, "keyword")
    config = given.pop("config", None)
    return Settings(**((_own_file(Path(config)) if config else {}) | given))


def switch(environment: Mapping[str, str]) -> bool | None:
    """Return what TUNED_KERNELS says, or None if it is not set."""
    if KEPT_OFF_VARIABLE in environment:
        return False
    text = environment.get(SWITCH_VARIABLE, "")
    return boolean(text, f"variable {SWITCH_VARIABLE}", "1 or 0") if text.strip() else None


def as_variables(flags: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables that say the same as these flags to another process, whatever its working folder."""
    return {
        VARIABLE_PREFIX + name.upper(): ",".join(value) + "," if name in GLOBS else str(value)
        for name, value in escaped(_checked(flags, "flag")).items()
    }


def hand_down(file: Mapping[str, Any], path: Path | str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that do what our keys in a framework's file say. The switch is among them if it is on."""
    ours = {keys.spelt(name): value for name, value in file.items()}
    wanted = boolean(ours.pop(keys.SWITCH, keys.BLOCK in ours), f"{path}: key {keys.SWITCH}")
    block = ours.pop(keys.BLOCK, None)
    if not isinstance(block, Mapping | None):
        raise SettingsError(
            f"{path}: key tuned_kernels is {shown(block)}: it holds an indented block of settings, "
            "and the switch alone is use_tuned_kernels: true"
        )
    values = _checked(block or {}, f"{path}: key", lambda name: f"{keys.BLOCK}.{name}")
    outside = {name.removeprefix(keys.PREFIX): value for name, value in ours.items()}
    for name, value in _checked(outside, f"{path}: key", lambda name: keys.PREFIX + name).items():
        if name in values:
            raise SettingsError(f"{path}: key {keys.PREFIX}{name} is given twice: it is in the block {keys.BLOCK} too")
        values[name] = value
    if switch(environment) is False:
        return {}
    values = _handed_down(environment) | values
    if not (wanted or switch(environment)):
        return {_HANDED_DOWN: _in_one_word(values)} if values else {}  # a flag may yet give the switch
    handed = {SWITCH_VARIABLE: "1", _HANDED_DOWN: _in_one_word(values | _variables(environment))}
    load({}, {}, {**environment, **handed})
    return handed


def boolean(value: Any, where: str, takes: str = "true or false") -> bool:
    word = value.strip().lower() if isinstance(value, str) else shown(value).lower()
    if word not in BOOLEANS:
        raise SettingsError(f"{where} is {shown(value)}; it takes {takes}")
    return BOOLEANS[word]


def _checked(
    values: Mapping[Any, Any], source: str, spell: Callable[[str], str] = str, known: Iterable[str] = DESCRIPTIONS
) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for written, value in values.items():
        name = str(written)[:_LONGEST_NAME].replace("-", "_")
        where = f"{source} {spell(name)}"
        if name not in known:
            (nearest,) = difflib.get_close_matches(name.removeprefix("tuned_kernels_"), known, n=1, cutoff=0)
            raise SettingsError(f"{where} is not a setting; the nearest is {spell(nearest)}")
        if name in checked:
            raise SettingsError(f"{where} is given twice")
        try:
            checked[name] = _convert(name, value)
        except (msgspec.ValidationError, ValueError, TypeError, RuntimeError, OSError) as error:
            raise SettingsError(f"{where} is {shown(value)}: {error} ({DESCRIPTIONS[name]})") from None
    return checked


def _convert(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        value = value.strip()
        if name == "strict":
            value = BOOLEANS.get(value.lower(), value)
        elif name in GLOBS:
            value = [glob.strip() for glob in value.split(",") if glob.strip()]
    value = msgspec.convert(value, _TYPES.get(name, str | None), strict=False)
    if name in GLOBS and (len(",".join(value).encode()) > _LONGEST_GLOBS or not "".join(value).isprintable()):
        raise ValueError(f"the globs must be printable, and take at most {_LONGEST_GLOBS} bytes")
    if name in _PATHS and value is not None:
        if value.lower() == NO_FILE:
            return NO_FILE if name == "table" else None
        return paths.expand(value)
    return value


def escaped(values: Mapping[str, Any]) -> dict[str, Any]:
    """Another process checks these values again, and must not expand a path twice."""
    return {name: paths.escape(value) if name in _PATHS and value else value for name, value in values.items()}


def _handed_down(environment: Mapping[str, str]) -> dict[str, Any]:
    return _checked(json.loads(unquote(environment.get(_HANDED_DOWN, "{}"))), "the launcher's setting")


def _in_one_word(values: Mapping[str, Any]) -> str:
    """Accelerate's DeepSpeed launcher drops a variable that holds a space."""
    return quote(json.dumps(escaped(values)))


def _variables(environment: Mapping[str, str]) -> dict[str, Any]:
    variables = {
        name.removeprefix(VARIABLE_PREFIX).lower(): value
        for name, value in environment.items()
        if name.startswith(VARIABLE_PREFIX) and value.strip()
    }
    return _checked(variables, "variable", lambda name: VARIABLE_PREFIX + name.upper())


def _own_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in parsers.BY_SUFFIX:
        raise SettingsError(f"settings file {path} must end in .yaml, .yml, .json or .toml")
    return _checked(files.parse(files.read_text(path), path), f"{path}: key", known=_TYPES)
