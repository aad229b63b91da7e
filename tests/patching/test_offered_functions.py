"""A built-in patch of a function: its aliases, its closure cell, and a user's patch under another name."""

import sys
from types import ModuleType

import pytest

from tuned_kernels.patching.registry import Registry

LIBRARY = """
def double(x): return 2 * x
def wrap(function): return lambda x: function(x)
wrapped = wrap(lambda x: 3 * x)
"""


@pytest.fixture
def modules(monkeypatch):
    """A library, and a module that has imported its function under the same name and under another."""
    library, user = ModuleType("offered_library"), ModuleType("offered_user")
    exec(LIBRARY, vars(library))
    user.double = user.twice = library.double
    for module in (library, user):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return library, user


@pytest.fixture
def registry(modules):
    registry = Registry(pytest.fail)
    yield registry
    registry.undo()


def adding(amount):
    return lambda *given: lambda x: given[-1](x) + amount


def offer(registry):
    registry.offer_function("ours", "offered_library:double", adding(100), lambda _: None)


def test_its_namesakes_are_patched_and_every_later_alias_is_restored(registry, modules):
    (library, user), stock = modules, modules[0].double
    offer(registry)
    offer(registry)
    registry.apply()
    user.later = library.double
    assert (library.double(1), user.double(1), len(registry.describe())) == (102, 102, 1)
    registry.undo()
    assert library.double is user.double is user.twice is user.later is stock


def test_a_closure_cell_is_patched_in_place_of_the_object_that_has_it(registry, modules):
    wrapped = modules[0].wrapped
    registry.offer_function("ours", "offered_library:wrapped", adding(100), lambda each: each.__closure__[0])
    registry.apply()
    assert (modules[0].wrapped is wrapped, wrapped(1)) == (True, 103)
    registry.undo()
    assert wrapped(1) == 3


@pytest.mark.parametrize("target", ["offered_library:double", "offered_user:double", "offered_user:twice"])
@pytest.mark.parametrize("ours_first", [False, True])
def test_it_gives_way_to_a_users_patch_under_any_name(target, ours_first, registry, modules):
    (library, user), stock = modules, modules[0].double
    registry.apply()
    if ours_first:
        offer(registry)
    registry.register("theirs", target, adding(10))
    offer(registry)
    for _ in range(2):
        registry.apply()
        assert (library.double(1), user.double(1), user.twice(1)) == (12, 12, 12)
        registry.undo()
        assert library.double is user.double is user.twice is stock


def test_a_users_patch_may_have_the_name_of_the_one_whose_place_it_takes(registry, modules):
    offer(registry)
    registry.apply()
    registry.register("ours", "offered_library:double", adding(10))
    assert modules[0].double(1) == 12
