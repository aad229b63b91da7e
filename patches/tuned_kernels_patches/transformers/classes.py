"""What the families' searches share: the name of a patch, and a first look at a class."""


def patch_name(module: str, name: str) -> str:
    model = module.split(".")[2] if module.startswith("transformers.models.") else "custom"
    return f"transformers.{model}.{name}"


def names_in(owner: type, *methods: str) -> set[str]:
    """The globals and attributes that these methods of the class itself name."""
    codes = (getattr(vars(owner).get(method), "__code__", None) for method in methods)
    return {name for code in codes if code for name in code.co_names}
