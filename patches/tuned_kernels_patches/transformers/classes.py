"""What the families' searches share: the name of a patch, and a first look at a class."""

import sys
from typing import Any

import torch


def patch_name(module: str, name: str) -> str:
    model = module.split(".")[2] if module.startswith("transformers.models.") else "custom"
    return f"transformers.{model}.{name}"


def model_classes() -> type | tuple[()]:
    """For `isinstance`: Transformers' base class of models, if that has been imported."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def is_for_transformers(owner: type) -> bool:
    """Whether a Transformers model is being built, or the module of this class defines one."""
    if not (base := model_classes()):
        return False
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and issubclass(type(frame.f_locals.get("self")), base):
            return True
        frame = frame.f_back
    values = list(getattr(sys.modules.get(owner.__module__), "__dict__", {}).values())
    classes = (each for each in values if issubclass(type(each), type))
    return any(base in each.__mro__ and each.__module__ == owner.__module__ for each in classes)


def builds_layers(owner: type) -> bool:
    known = vars(torch.nn) | getattr(sys.modules.get(owner.__module__), "__dict__", {})
    named = (known.get(name) for name in names_in(owner, "__init__"))
    return any(
        isinstance(each, type) and issubclass(each, torch.nn.Module) and each not in owner.__mro__ for each in named
    )


def names_in(owner: type, *methods: str) -> set[str]:
    """The globals and attributes that these methods of the class itself name."""
    codes = (getattr(vars(owner).get(method), "__code__", None) for method in methods)
    return {name for code in codes if code for name in code.co_names}
