"""What the families' searches share: the name of a patch, and a first look at a class."""

from typing import Any

from tuned_kernels.patching.registry import Declined

_KERNEL_LIBRARIES = ("liger_kernel", "kernels", "apex", "fla", "transformer_engine")


def patch_name(module: str, name: str) -> str:
    model = module.split(".")[2] if module.startswith("transformers.models.") else "custom"
    return f"transformers.{model}.{name}"


def names_in(owner: type, *methods: str) -> set[str]:
    """The globals and attributes that these methods of the class itself name."""
    codes = (getattr(vars(owner).get(method), "__code__", None) for method in methods)
    return {name for code in codes if code for name in code.co_names}


def decline_other_kernels(original: Any) -> None:
    home = str(getattr(original, "__module__", None)).partition(".")[0]
    if home in _KERNEL_LIBRARIES:
        raise Declined(f"it keeps the kernel that {home} gave it")
