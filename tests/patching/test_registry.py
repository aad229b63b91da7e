import importlib
import sys
import textwrap

import pytest

from tuned_kernels.patching.registry import Declined, Registry

LIBRARY = """
    def double(x): return 2 * x
    LIMIT = 1
    class Base:
        def method(self, x): return x
    class Thing(Base):
        @staticmethod
        def static(x): return x
        @classmethod
        def named(cls, x): return len(cls.__name__) + x
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "toy").mkdir()

    def write(name, source=""):
        (tmp_path / "toy" / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    write("__init__")
    write("library", LIBRARY)
    write("user", "from toy.library import double as twice, LIMIT")
    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def registry(write, warnings):
    registry = Registry(warnings.append)
    yield registry
    registry.undo()


def plus_100(original):
    return lambda *arguments: original(*arguments) + 100


def load(name):
    return importlib.import_module(f"toy.{name}")


def states(registry):
    return [patch["state"] for patch in registry.describe()]


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_function_and_its_aliases_are_patched_and_restored_whenever_they_are_imported(imported_first, registry):
    if imported_first:
        load("user")
    originals = []
    registry.register("double", "toy.library:double", lambda original: originals.append(original) or plus_100(original))
    registry.apply()
    assert states(registry) == ["applied" if imported_first else "pending"]
    for _ in range(2):
        registry.apply()
        assert (load("library").double(1), load("user").twice(1), states(registry)) == (102, 102, ["applied"])
        registry.undo()
        assert load("library").double is load("user").twice is originals[0]
        registry.apply()


def test_static_class_and_inherited_methods_come_back_as_the_very_same_objects(registry):
    thing = load("library").Thing
    before = dict(vars(thing))
    for name in ("static", "named", "method"):
        registry.register(name, f"toy.library:Thing.{name}", plus_100)
    registry.apply()
    assert (thing().static(1), thing.named(1), thing().method(1), load("library").Base().method(1)) == (
        101,
        106,
        101,
        1,
    )
    registry.undo()
    assert dict(vars(thing)) == before


def test_an_equal_constant_elsewhere_is_no_alias(registry):
    load("user")
    registry.register("limit", "toy.library:LIMIT", lambda original: 2)
    registry.apply()
    assert (load("library").LIMIT, load("user").LIMIT) == (2, 1)


def test_a_replacement_keeps_its_own_name_after_the_undo(registry, write):
    write("mine", "def triple(x): return 3 * x")
    triple, _ = load("mine").triple, load("user")
    registry.register("double", "toy.library:double", lambda original: triple)
    registry.apply()
    assert load("user").twice is triple
    write("both", "from toy.library import double; from toy.mine import triple, triple as thrice")
    both = load("both")
    registry.undo()
    assert (load("mine").triple, load("user").twice(1)) == (triple, 2)
    assert (both.double(1), both.triple, both.thrice) == (2, triple, triple)


def test_a_patch_that_fails_half_way_leaves_nothing_behind(registry, write, warnings):
    write(
        "sealed",
        """
        import sys, types
        from toy.library import double
        class Sealed(types.ModuleType):
            def __setattr__(self, name, value): raise AttributeError("sealed")
        sys.modules[__name__].__class__ = Sealed
        """,
    )
    original = load("user").twice
    load("sealed")
    registry.register("double", "toy.library:double", plus_100)
    registry.apply()
    assert load("library").double is load("user").twice is original
    assert states(registry) == ["skipped"]
    assert "sealed" in warnings[0]


@pytest.mark.parametrize("make", [lambda original: 1 / 0, lambda original: None])
def test_a_broken_patch_breaks_neither_the_import_nor_the_other_patches(make, registry, warnings):
    registry.register("broken", "toy.library:double", make)
    registry.register("good", "toy.library:Thing.static", plus_100)
    registry.apply()
    assert (load("library").double(1), states(registry), len(warnings)) == (2, ["skipped", "applied"], 1)


def test_a_declined_patch_is_reported_and_does_not_warn(registry, warnings):
    def make(original):
        raise Declined("not mine")

    load("library")
    registry.register("shy", "toy.library:double", make)
    registry.apply()
    assert (registry.describe()[0]["reason"], warnings) == ("not mine", [])


def test_two_patches_on_one_target_are_refused_also_through_an_alias(registry, warnings):
    load("user")
    registry.register("first", "toy.library:double", plus_100)
    with pytest.raises(ValueError, match="'first' already has it"):
        registry.register("second", "toy.library:double", plus_100)
    with pytest.raises(ValueError, match="named 'first' is already registered"):
        registry.register("first", "toy.library:LIMIT", plus_100)
    registry.register("third", "toy.user:twice", plus_100)
    registry.apply()
    assert (load("user").twice(1), states(registry)) == (102, ["applied", "skipped"])
    assert "'first' already has this target" in warnings[0]


@pytest.mark.parametrize(
    "target", ["toy.library:doubel", "toy.library:Thnig.static", "toy.librray:double", "toy.library.deeper:double"]
)
def test_a_target_that_does_not_exist_is_reported(target, registry, warnings):
    registry.register("typo", target, plus_100)
    registry.apply()
    load("library")
    assert states(registry) == ["skipped"]
    assert "does not exist" in warnings[0]


def test_a_package_that_is_not_installed_is_reported(registry):
    registry.register("typo", "no_such_package.module:name", plus_100)
    registry.apply()
    assert registry.describe()[0]["reason"] == "there is no module no_such_package"


def test_a_malformed_target_is_refused(registry):
    with pytest.raises(ValueError, match=r"got 'toy\.library\.double'"):
        registry.register("dots", "toy.library.double", plus_100)


def test_a_module_imported_after_the_undo_is_left_alone(registry):
    registry.register("double", "toy.library:double", plus_100)
    registry.apply()
    registry.undo()
    assert load("library").double(1) == 2


def test_a_module_that_turns_the_registry_on_while_it_is_imported_is_patched_at_its_end(registry, write):
    write("eager", "import toy\ntoy.turn_on()\ndef late(x): return x")
    importlib.import_module("toy").turn_on = registry.apply
    registry.register("late", "toy.eager:late", plus_100)
    assert load("eager").late(1) == 101


def test_the_undo_leaves_a_later_patch_of_someone_elses(registry):
    registry.register("static", "toy.library:Thing.static", plus_100)
    registry.apply()
    load("library").Thing.static = abs
    registry.undo()
    assert load("library").Thing.static is abs


def test_a_function_is_also_replaced_in_a_dict_of_a_class_of_its_module(write, registry):
    write("interface", "def double(x): return 2 * x\nclass Interface:\n    functions = {'twice': double}")
    functions = importlib.import_module("toy.interface").Interface.functions
    registry.register("more", "toy.interface:double", lambda original: lambda x: original(x) + 1)
    registry.apply()
    assert functions["twice"](1) == 3
    registry.undo()
    assert functions["twice"](1) == 2
