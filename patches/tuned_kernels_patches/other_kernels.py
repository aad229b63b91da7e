"""Other libraries of kernels. What one of them has patched stays its own, and the report says how to hand it to us."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuned_kernels.patching.registry import Declined

LIGER, UNSLOTH = "Liger", "Unsloth"

_PACKAGES = {"liger_kernel": LIGER, "unsloth": UNSLOTH, "unsloth_zoo": UNSLOTH} | {
    name: name for name in ("kernels", "apex", "fla", "transformer_engine")
}
# Unsloth rewrites a model's classes, and torch's norms, into files of its own.
_UNSLOTH_PREFIX, _UNSLOTH_FOLDER = "unsloth_compiled_", "unsloth_compiled_cache"
# Liger's keyword for each of its modules. Those under `model` hold the forwards with a fused loss.
_LIGER_KEYWORDS = {
    "rms_norm": "rms_norm",
    "layer_norm": "layer_norm",
    "rope": "rope",
    "qwen2vl_mrope": "rope",
    "swiglu": "swiglu",
    "geglu": "geglu",
    "functional": "cross_entropy",
    "cross_entropy": "cross_entropy",
    "model": "fused_linear_cross_entropy",
}
_MOST_WRAPPERS = 16


class Library(NamedTuple):
    name: str
    how_to_hand_over: str


def library_of(function: Any) -> Library | None:
    """Return the library of kernels that wrote this function, or one that it wraps."""
    for each in unwrapped(function):
        module, file = home_of(each), getattr(getattr(each, "__code__", None), "co_filename", "")
        name = _PACKAGES.get(module.partition(".")[0])
        if name == UNSLOTH or module.startswith(_UNSLOTH_PREFIX) or _UNSLOTH_FOLDER in file:
            return Library(UNSLOTH, "to hand it to us, load the model with Transformers, and do not import unsloth")
        if name == LIGER and (keyword := _LIGER_KEYWORDS.get([*module.split("."), "", ""][2])):
            how = f'pass {keyword}=False to Liger, or put "{keyword}": false in liger_kernel_config'
            return Library(LIGER, f"to hand it to us, {how}")
        if name:
            return Library(name, f"to hand it to us, build the model without the layers of {name}")
    return None


def kernel_library(module: object) -> str | None:
    """Return the package of a module that holds kernels, and no model's own code."""
    package = str(module).partition(".")[0]
    return package if package in (*_PACKAGES, "triton") or package.startswith(_UNSLOTH_PREFIX) else None


def decline_other_kernels(original: Any) -> None:
    if library := library_of(original):
        package = home_of(original).partition(".")[0]
        raise Declined(f"it keeps the kernel that {package} gave it; {library.how_to_hand_over}")


def home_of(function: Any) -> str:
    """Return the name of the module that has a function's code. `functools.wraps` hides that from `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None))


def unwrapped(function: Any) -> Iterator[Any]:
    """Yield a function, then the one that it wraps, and so on. Each method or partial yields its function."""
    for _ in range(_MOST_WRAPPERS):
        function = getattr(function, "__func__", function)
        if function is None:
            return
        yield function
        inner = function.func if isinstance(function, functools.partial) else None
        function = getattr(function, "__wrapped__", inner)
