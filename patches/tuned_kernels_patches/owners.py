"""Say who runs the layers that never call us, since no count of calls can show those.

This only reads the layers, and runs when a report is made. So it does not matter who has patched first.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tuned_kernels.patching.registry import Registry
from tuned_kernels.reporting.layers import NOT_SEEN, PYTORCH, Claim
from tuned_kernels_patches.live_layers import own_forward
from tuned_kernels_patches.other_kernels import LIGER, UNSLOTH, Library, home_of, library_of, unwrapped

_OPS = {  # by a pattern for the name of a layer's class or of a base; the first that matches counts
    "rms_norm": "RMS.*Norm",
    "layer_norm": "LayerNorm",
    "norm": "Norm",
    "gated_activation": "MLP|Mlp|FeedForward|FFN|Experts",
    "embedding_bag": "^EmbeddingBag$",
    "embedding": "^(VocabParallel)?Embedding$",
    "cross_entropy": "CrossEntropyLoss$",
}
_ROTARY_FUNCTION = re.compile("rotary|rope")
_LOSS = "transformers.loss.loss_utils:ForCausalLMLoss"
# In Transformers 5.27, `from_pretrained` takes hub kernels unless it is told not to.
_HUB = Library("a hub kernel", "to hand it to us, load the model with use_kernels=False, and do not call kernelize")
_NO_CALL = "its patch is applied, but this process's warm-up has seen no call of it outside torch.compile"


class _Class(NamedTuple):
    """What all instances of a class have in common."""

    op: str | None
    library: Library | None  # of its forward
    patch: dict[str, str] | None  # the registry's row
    rotary: list[tuple[Library | None, dict[str, str] | None]]  # the same two for each rotary function that it calls


def claims(registry: Registry, models: Iterable[torch.nn.Module]) -> list[Claim]:
    survey = _Survey(registry)
    for model in models:
        survey.visit(model, None)
    return list(survey.claims.values())


class _Survey:
    def __init__(self, registry: Registry) -> None:
        self.claims: dict[tuple[int, str], Claim] = {}
        self._patches = {row["target"]: row for row in registry.describe() if not row["name"].startswith("instances.")}
        self._class: Callable[[type], _Class] = functools.cache(self._read_class)
        self._visited: set[tuple[int, Library | None]] = set()

    def visit(self, layer: torch.nn.Module, around: Library | None) -> None:
        """`around` is Unsloth where that runs the layer around this one, and may use the weights without a call."""
        if (id(layer), around) in self._visited or isinstance(layer, torch.jit.ScriptModule):
            return
        self._visited.add((id(layer), around))
        own = own_forward(layer)[1]
        library = library_of(own) if own else self._class(type(layer)).library
        for claim in (*self._of_forward(layer, own, library, around), *self._of_rotary(layer, library)):
            # A model may be met alone, and again inside another.
            if around or (id(layer), claim.op) not in self.claims:
                self.claims[id(layer), claim.op] = claim
        self.claims.update(((id(layer), claim.op), claim) for claim in self._of_loss(layer, library))
        inside = library if library and library.name == UNSLOTH else None
        for child in layer.children():
            self.visit(child, inside)

    def _of_forward(self, layer: Any, own: Any, library: Library | None, around: Library | None) -> Iterator[Claim]:
        op, _, patch, _ = self._class(type(layer))
        if op is None:
            return
        if library:
            yield Claim(layer, op, *library, is_certain=library.name in (LIGER, UNSLOTH))
        elif patch is None:
            return
        elif own and type(layer).forward not in unwrapped(own):
            if hasattr(type(layer), "kernel_layer_name"):
                reason = f"it has a forward of its own; if that is a hub kernel, {_HUB.how_to_hand_over}"
            else:
                reason = "it has a forward of its own; to hand it to us, leave it the forward of its class"
            yield Claim(layer, op, home_of(own).partition(".")[0], reason)
        elif around:
            yield Claim(layer, op, *around)
        elif patch["state"] == "applied" and patch["target"].endswith("._apply_gate") and (way := _bypass(layer)):
            how = 'to hand them to us, load the model with experts_implementation="grouped_mm"'
            yield Claim(layer, op, PYTORCH if way == "eager" else way, f"{way} experts never call their gate; {how}")
        elif not (self._is_norm(layer) and any(map(self._is_norm, layer.children()))):  # those have their own rows
            yield _by_patch(layer, op, patch)

    def _is_norm(self, layer: Any) -> bool:
        return not isinstance(layer, torch.jit.ScriptModule) and str(self._class(type(layer)).op).endswith("norm")

    def _of_rotary(self, layer: Any, library: Library | None) -> Iterator[Claim]:
        functions = self._class(type(layer)).rotary
        theirs = next((each for each, _ in functions if each), None)
        patch = min((row for _, row in functions if row), key=lambda row: row["state"] != "applied", default=None)
        if theirs:
            yield Claim(layer, "rotary", *theirs, is_certain=len(functions) == 1)
        elif any(map(_has_hub_kernel, vars(layer).get("_kernel_funcs", {}).items())):
            yield Claim(layer, "rotary", *_HUB, is_certain=True)
        elif library and library.name == UNSLOTH and "Attention" in type(layer).__name__:
            yield Claim(layer, "rotary", *library)
        elif patch:
            yield _by_patch(layer, "rotary", patch)

    def _of_loss(self, layer: Any, library: Library | None) -> Iterator[Claim]:
        if "lm_head" not in layer._modules or not hasattr(type(layer), "loss_function"):
            return
        if library:
            yield Claim(layer, "linear_cross_entropy", *library, is_certain=True)
            return
        # Not read from the property, which logs a warning for some models.
        mapping = getattr(sys.modules.get(_LOSS.partition(":")[0]), "LOSS_MAPPING", {})
        function = vars(layer).get("_loss_function") or mapping.get(vars(layer).get("loss_type") or "ForCausalLM")
        if theirs := library_of(function) or library_of(F.cross_entropy):
            yield Claim(layer, "cross_entropy", *theirs, is_certain=True)
        elif (patch := self._patches.get(_LOSS)) and patch["state"] == "skipped":
            yield _by_patch(layer, "cross_entropy", patch)

    def _read_class(self, kind: type) -> _Class:
        names = [base.__name__ for base in kind.__mro__]
        op = next((op for op, pattern in _OPS.items() if any(re.search(pattern, name) for name in names)), None)
        methods = [method for method in ("_apply_gate", "forward") if hasattr(kind, method)]
        bases = [(next(base for base in kind.__mro__ if method in vars(base)), method) for method in methods]
        targets = (f"{base.__module__}:{base.__qualname__}.{method}" for base, method in bases)
        patch = next(filter(None, map(self._patches.get, targets)), None)
        if patch and patch["name"].startswith("transformers.activations."):
            op = "gelu"
        elif patch and op is None and ".activation" in patch["name"]:
            op = "gated_activation"
        elif patch and op is None and patch["state"] == "skipped":  # a class that only its code marks as a norm
            op = "norm"
        forward = getattr(kind, "forward", None)
        return _Class(op, library_of(forward), patch, list(self._rotary_functions(forward)))

    def _rotary_functions(self, forward: Any) -> Iterator[tuple[Library | None, dict[str, str] | None]]:
        *_, function = None, *unwrapped(forward)
        for name in filter(_ROTARY_FUNCTION.search, getattr(getattr(function, "__code__", None), "co_names", ())):
            if callable(value := function.__globals__.get(name)):
                library = None if isinstance(value, torch.nn.Module) else library_of(value)
                yield library, self._patches.get(f"{home_of(function)}:{name}")


def _by_patch(layer: Any, op: str, patch: dict[str, str]) -> Claim:
    if patch["state"] == "applied":
        return Claim(layer, op, NOT_SEEN, _NO_CALL)
    owner = PYTORCH if patch["state"] == "skipped" else NOT_SEEN
    return Claim(layer, op, owner, f"patch {patch['name']} is {patch['state']}: {patch['reason']}")


def _bypass(experts: Any) -> str | None:
    """Return the name of the way in which Transformers runs these experts, if that way has a gate of its own."""
    way = getattr(getattr(experts, "config", None), "_experts_implementation", "") or "eager"
    return way if hasattr(experts, "config") and way in ("eager", "sonicmoe") else None


def _has_hub_kernel(name_and_layer: tuple[str, Any]) -> bool:
    """The package `kernels` keeps a layer for each function of an attention, and `kernelize` gives it a forward."""
    name, layer = name_and_layer
    own = vars(layer).get("forward")
    return bool(own and _ROTARY_FUNCTION.search(name) and type(layer).forward not in unwrapped(own))
