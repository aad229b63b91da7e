"""Patches as data, and the one place that changes other people's modules."""

import contextlib
import functools
import importlib.util
import inspect
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CellType, ModuleType
from typing import Any, Literal

from tuned_kernels.patching import places
from tuned_kernels.patching.imports import when_imported
from tuned_kernels.reporting.journal import summarize
from tuned_kernels.reporting.layers import Claim

_TARGET = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


class Declined(Exception):
    """Raised by `make` to leave its target alone. The message is the report's reason, and nothing warns."""


@dataclass
class Patch:
    name: str
    target: str
    make: Callable[[Any], Any]
    owner: type | None = None  # the class itself, where the target only describes it
    offered: bool = False  # it gives way to a patch of the user's on its target
    cell_of: Callable[[Any], CellType | None] | None = None  # see `offer_function`
    state: Literal["applied", "pending", "skipped"] = "pending"
    reason: str = ""
    original: Any = None
    replacement: Any = None
    changed: list[tuple[Any, str, Any]] = field(default_factory=list)  # owner, attribute, what it held
    borrowed: bool = False  # the replacement has a name of its own in some module

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


class Registry:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._patches: dict[str, Patch] = {}
        self._skip_reason: Callable[[str], str | None] | None = None  # None while the registry is off
        self._originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # of every wrapper, ever
        self.after_change: list[Callable[[], None]] = []  # called when the patches have been applied or undone
        self.more_rows: list[Callable[[], list[dict[str, str]]]] = []  # what `describe` shows beside the patches
        self.models: list[Callable[[], list[Any]]] = []  # each gives models that the patches have met
        self.claims: list[Callable[[list[Any]], Iterable[Claim]]] = []  # each says who runs the ops of such models

    def register(self, name: str, target: str, make: Callable[[Any], Any], offered: bool = False) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be a string that is not empty, got {name!r}")
        if not isinstance(target, str) or not _TARGET.fullmatch(target):
            raise ValueError(f"target must look like 'package.module:Class.attribute', got {target!r}")
        if not callable(make):
            raise TypeError(f"make must be a function from the original to its replacement, got {make!r}")
        for other in list(self._patches.values()):
            if (other.name, other.target, other.make) == (name, target, make):
                return
            if other.target == target and other.offered and not offered:
                self._restore(self._patches.pop(other.name))
            elif other.name == name:
                raise ValueError(f"a patch named {name!r} is already registered, on {other.target}")
            elif other.target == target:
                raise ValueError(f"patch {name!r} cannot have {target}: patch {other.name!r} already has it")
        patch = self._patches[name] = Patch(name, target, make, offered=offered)
        self._start(patch)

    def offer(self, name: str, target: str, make: Callable[[Any], Any]) -> None:
        """Register a built-in patch, unless its target has one. A patch of the user's takes its place, now or later."""
        with contextlib.suppress(ValueError):
            self.register(name, target, make, offered=True)

    def offer_once_imported(self, name: str, target: str, make: Callable[[Any], Any]) -> None:
        """So that the report lists only the frameworks in use."""
        when_imported(target.partition(":")[0], lambda _: self.offer(name, target, make))

    def offer_method(self, name: str, owner: type, attribute: str, make: Callable[[str, Any], Any]) -> None:
        """For a class that may have no importable name, or share one with an earlier class. Once for each.

        The patch's name may get a number, so `make` is given the name before the original.
        """
        target = f"{owner.__module__}:{owner.__qualname__}.{attribute}"
        if not any(other.target == target and other.owner in (None, owner) for other in self._patches.values()):
            name = self._free_name(name)
            self._patches[name] = Patch(name, target, functools.partial(make, name), owner, offered=True)
            self._start(self._patches[name])

    def offer_function(
        self, name: str, target: str, make: Callable[[str, Any], Any], cell_of: Callable[[Any], CellType | None]
    ) -> None:
        """The same for one of the hundreds of functions that a framework's models define.

        Only its aliases of the same name are replaced, as a search for the others takes a pass over every global. Where
        the target is an object that wraps the function, `cell_of(object)` gives the closure cell to patch in its place.
        """
        if not any(other.target == target for other in self._patches.values()):
            name = self._free_name(name)
            self._patches[name] = Patch(name, target, functools.partial(make, name), offered=True, cell_of=cell_of)
            self._start(self._patches[name])

    def is_in_force(self, name: str, replacement: Any) -> bool:
        """A replacement that another library has wrapped is still called after it has been undone."""
        patch = self._patches.get(name)
        return patch is not None and bool(patch.changed) and patch.replacement is replacement

    def original_of(self, function: Any) -> Any:
        """What a function stands in for, if it is one of our wrappers, in force or undone; else the function itself."""
        plain = getattr(function, "__func__", function)
        return self._originals.get(plain, function) if inspect.isfunction(plain) else function

    def applied(self) -> list[Patch]:
        return [each for each in self._patches.values() if each.changed]

    def apply(self, skip_reason: Callable[[str], str | None] = lambda name: None) -> None:
        """Apply each patch for whose name `skip_reason` gives no reason: now, or when its module is imported."""
        self._skip_reason = skip_reason
        for patch in list(self._patches.values()):
            self._start(patch)
        for callback in self.after_change:
            callback()

    def undo(self) -> None:
        self._skip_reason = None
        aliases = list(places.references(*(each.replacement for each in self._patches.values() if each.changed)))
        for patch in reversed(self._patches.values()):
            self._restore(patch, aliases)
            patch.state, patch.reason = "pending", ""
        for callback in self.after_change:
            callback()

    def describe(self) -> list[dict[str, str]]:
        def reason(patch: Patch) -> str:
            if patch.state != "pending":
                return patch.reason
            if self._skip_reason is None:
                return "the plugin is off"
            package = patch.module.partition(".")[0]
            installed = package in sys.modules or importlib.util.find_spec(package)
            return f"{patch.module} has not been imported" if installed else f"there is no module {package}"

        patches = list(self._patches.values())
        rows = [
            {"name": each.name, "target": each.target, "state": each.state, "reason": reason(each)} for each in patches
        ]
        for row, patch in zip(rows, patches, strict=True):
            if patch.changed and (home := self._displaced_by(patch)):
                row.update(state="skipped", reason=f"{home} has since put its own code in the patch's place")
        return rows + [row for more in self.more_rows for row in more()]

    def _displaced_by(self, patch: Patch) -> str | None:
        """The package whose function the target holds now, unless that function may still call the patch."""
        owner, attribute, _ = patch.changed[0]
        if isinstance(owner, CellType):  # which still holds the patch if the object around it has been replaced
            owner, attribute = sys.modules.get(patch.module, owner), patch.target.partition(":")[2]
        held = places.held(owner, attribute)
        if held is patch.replacement or not inspect.isfunction(held) or places.may_call(held, patch.replacement):
            return None
        return str(held.__globals__.get("__name__")).partition(".")[0]

    def _free_name(self, name: str) -> str:
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        return next(each for each in names if each not in self._patches)

    def _start(self, patch: Patch) -> None:
        if self._skip_reason is None:
            return
        if reason := self._skip_reason(patch.name):
            self._restore(patch)
            patch.state, patch.reason = "skipped", reason
        elif patch.state != "applied":
            patch.state, patch.reason = "pending", ""
            if patch.owner:
                self._install_on(patch, patch.owner, patch.target.rpartition(".")[2])
                return
            when_imported(patch.module, functools.partial(self._install, patch))
            names = itertools.accumulate(patch.module.split("."), lambda package, part: f"{package}.{part}")
            for package, child in itertools.pairwise(names):
                when_imported(package, functools.partial(self._check_exists, patch, child))

    def _is_waiting(self, patch: Patch) -> bool:
        """An import hook cannot be taken back, so it may outlive its reason."""
        return self._skip_reason is not None and patch.state == "pending" and self._patches.get(patch.name) is patch

    def _check_exists(self, patch: Patch, child: str, package: ModuleType) -> None:
        """A misspelt module is never imported, so its patch would wait in silence."""
        if not self._is_waiting(patch) or child in sys.modules:
            return
        if not hasattr(package, "__path__") or importlib.util.find_spec(child) is None:
            self._fail(patch, f"the target does not exist (there is no module {child})")

    def _install(self, patch: Patch, module: ModuleType) -> None:
        if not self._is_waiting(patch):
            return
        *path, attribute = patch.target.partition(":")[2].split(".")
        try:
            owner: Any = module
            for part in path:
                owner = getattr(owner, part)
            getattr(owner, attribute)
        except Exception as error:  # a lazy module can raise anything
            self._fail(patch, f"the target does not exist ({summarize(error)})")
        else:
            self._install_on(patch, owner, attribute)

    def _install_on(self, patch: Patch, owner: Any, attribute: str) -> None:
        try:
            self._replace(patch, owner, attribute)
        except Declined as declined:
            patch.state, patch.reason = "skipped", str(declined)
        except Exception as error:
            self._restore(patch)
            self._fail(patch, summarize(error))
        else:
            patch.state = "applied"

    def _replace(self, patch: Patch, owner: Any, attribute: str) -> None:
        if patch.cell_of and (cell := patch.cell_of(getattr(owner, attribute))):
            owner, attribute = cell, "cell_contents"
        self._claim(patch, owner, attribute)
        original = inspect.getattr_static(owner, attribute) if isinstance(owner, type) else getattr(owner, attribute)
        bound = isinstance(original, staticmethod | classmethod)
        replacement = patch.make(original.__func__ if bound else original)
        if callable(getattr(owner, attribute)) and not (callable(replacement) or isinstance(replacement, classmethod)):
            raise TypeError(f"make returned {replacement!r}, which cannot be called")
        if bound and not isinstance(replacement, staticmethod | classmethod):
            replacement = type(original)(replacement)
        patch.original, patch.replacement = original, replacement
        if inspect.isfunction(replacement) and getattr(replacement, "__wrapped__", None) is original:
            self._originals[replacement] = original
        targets = [(owner, attribute)]
        if places.has_aliases(owner, original):
            # A built-in patch always makes a new function, so it is spared this pass over every global.
            patch.borrowed = not patch.offered and any(places.references(replacement))
            aliases = places.namesakes(original, attribute) if patch.cell_of else places.references(original)
            targets += [place for place in aliases if place != (owner, attribute)]
            targets += places.table_entries(owner, original)
        for place, name in targets:
            held = places.held(place, name)
            setattr(place, name, replacement)
            patch.changed.append((place, name, held))

    def _claim(self, patch: Patch, owner: Any, attribute: str) -> None:
        """Two targets may be names for one thing. A built-in patch then gives way to the user's, as it does for one."""
        value = getattr(owner, attribute)
        for other in self._patches.values():
            is_alias = places.has_aliases(owner, value) and (value is other.original or value is other.replacement)
            has_place = any(place is owner and name == attribute for place, name, _ in other.changed)
            if has_place or (is_alias and other.offered and other.changed and not patch.offered):
                taken = f"patch {other.name!r} already has this target, as {other.target}"
                if patch.offered:
                    raise Declined(taken)
                if not other.offered:
                    raise ValueError(taken)
                self._restore(other)
                other.state, other.reason = "skipped", f"it has given way to patch {patch.name!r}"

    def _restore(self, patch: Patch, aliases: Iterable[places.Alias] | None = None) -> None:
        """`aliases` spares a search: it has at least each global that holds the replacement."""
        if not patch.changed:
            return
        for owner, attribute, held in reversed(patch.changed):
            if places.held(owner, attribute) is not patch.replacement:
                continue  # someone has patched over it since, and theirs is not ours to remove
            if held is places.INHERITED:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, held)
        if places.has_aliases(patch.changed[0][0], patch.original):
            # Aliases made while it was patched. Those of a borrowed function may mean that function itself.
            for module, name in places.references(patch.replacement) if aliases is None else aliases:
                if places.held(module, name) is not patch.replacement:
                    continue
                if not patch.borrowed or (name == patch.changed[0][1] != getattr(patch.replacement, "__name__", name)):
                    setattr(module, name, patch.original)
            for table, key in () if patch.borrowed else places.table_entries(patch.changed[0][0], patch.replacement):
                setattr(table, key, patch.original)
        patch.changed = []

    def _fail(self, patch: Patch, reason: str) -> None:
        patch.state, patch.reason = "skipped", reason
        self._warn(f"patch {patch.name} on {patch.target} is skipped: {reason}")
