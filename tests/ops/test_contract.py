"""What every family promises through its record. A new family is tested here with no edit."""

import msgspec
import pytest
import torch

import tuned_kernels as tk
from helpers import ON_GPU, h100
from processes import run_python
from tuned_kernels.runtime import build
from tuned_kernels.runtime import device as devices
from tuned_kernels.tuning import families
from tuned_kernels.tuning.table import Entry

TUNABLES = [tunable for family in tk.ops.families.registered() for tunable in family.tunables]
EXAMPLES = {name: key for tunable in TUNABLES for name, key in tunable.examples.items()}
FIRST_EXAMPLES = dict(next(iter(tunable.examples.items())) for tunable in TUNABLES)


def each(examples):
    return pytest.mark.parametrize("key", examples.values(), ids=examples)


@each(EXAMPLES)
@torch.no_grad()
def test_the_default_kernel_gives_the_references_result(key, launches):
    device = devices.current()
    _, is_right = families.make_trial(key, device)
    assert not launches
    assert is_right(families.make_launcher(key, families.candidates(key, device)[0], device).run)
    assert launches


@each(FIRST_EXAMPLES)
@torch.no_grad()
def test_every_candidate_gives_it_too_and_so_does_each_of_an_h100s(key):
    device = devices.current()
    configs = families.candidates(key, device) + ([] if ON_GPU else families.candidates(key, h100()))
    families.compile_together((key, config, device) for config in configs)
    _, is_right = families.make_trial(key, device, 1237 if ON_GPU else 3)
    assert [config for config in configs if not is_right(families.make_launcher(key, config, device).run)] == []


@each(FIRST_EXAMPLES)
@torch.no_grad()
def test_a_trial_notices_a_wrong_result(key):
    def spoiled(*arguments):
        results = families.reference(key)(*arguments)
        for tensor in torch.utils._pytree.tree_leaves(results):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.mul_(1.25)
        return results

    _, is_right = families.make_trial(key, devices.current())
    assert (is_right(families.reference(key)), is_right(spoiled)) == (True, False)


@each(FIRST_EXAMPLES)
@torch.no_grad()
def test_a_new_token_count_launches_only_what_has_been_built(key, launches, monkeypatch):
    device = devices.current()
    config = families.candidates(key, device)[0]
    run = families.make_launcher(key, config, device).run
    monkeypatch.setattr(build, "build", None)
    monkeypatch.setattr(build.triton, "compile", None)
    for tokens in (1, 2, 16, 17):
        assert families.make_trial(key, device, tokens)[1](run)
    assert {*launches} <= {*families.variants(key, config, device)} != set()


@each(EXAMPLES)
def test_a_key_and_its_configs_come_back_from_json_as_they_were(key):
    for config in families.candidates(key, h100()):
        entry = Entry(families.platform(type(key), h100()), key, config)
        assert msgspec.json.decode(msgspec.json.encode(entry), type=families.typed(Entry)) == entry


def test_each_family_has_a_source_hash_of_its_own_and_names_of_its_own():
    registered = families.registered()
    assert len({families.source_hash(family.tunables[0].key) for family in registered}) == len(registered)
    names = [name for family in registered for name in family.ops]
    assert len(names) == len({*names}) and {*names} <= {*tk.report().calls}
    assert all(tunable.examples for tunable in TUNABLES)


COMPILE = """
    import sys, torch
    from triton.backends.compiler import GPUTarget
    from tuned_kernels import ops
    from tuned_kernels.runtime.build import compile_variant
    from tuned_kernels.runtime.device import Device
    from tuned_kernels.tuning import families

    nvidia = sys.argv[1] == "sm_90"
    target = GPUTarget("cuda", 90, 32) if nvidia else GPUTarget("hip", "gfx942", 64)
    device = Device(torch.device("cuda", 0), "any", 132, 233472 if nvidia else 65536, 65536, target)
    for family in families.registered():
        for tunable in family.tunables:
            name, key = next(iter(tunable.examples.items()))
            for variant in families.variants(key, families.candidates(key, device)[0], device):
                assert compile_variant(variant, device).metadata.shared <= device.shared_memory
            print(name)
"""


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_each_kernel_compiles_with_no_gpu(target):
    assert run_python(COMPILE, target, TRITON_INTERPRET=None).stdout.splitlines() == list(FIRST_EXAMPLES)
