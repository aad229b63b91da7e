"""What the recogniser's guard follows and keeps, and what its probe must not conclude."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from test_recognition import WIDTH, kernel_calls, pair, plain, reasons, unit
from transformers.activations import ACT2FN

from helpers import DEVICE, randn
from tuned_kernels.dispatch import site
from tuned_kernels_patches.recognition import probing, reading


@pytest.mark.parametrize("width", [16, 1024, 16384])
@pytest.mark.parametrize("eps", [1e-12, 1e-15, 1e-30])
def test_a_row_of_zeros_stays_zero_however_small_eps_is(width, eps):
    stock, swapped = pair(lambda self, x: x / (x.norm(dim=-1, keepdim=True) + self.eps), eps=eps)
    x = randn(2, width, grad=False)
    x[0] = 0
    torch.testing.assert_close(swapped(x), stock(x))


def test_a_norm_with_no_eps_is_swapped_and_has_the_stock_nan():
    stock, swapped = pair(lambda self, x: x / x.norm(dim=-1, keepdim=True))
    x = randn(2, WIDTH, grad=False)
    x[0] = 0
    torch.testing.assert_close(swapped(x), stock(x), equal_nan=True)
    assert kernel_calls() == 1


def test_an_attribute_that_changes_at_every_call_is_not_probed_for_ever(monkeypatch):
    (stock, swapped), x, probes = pair(plain), randn(2, WIDTH), []
    monkeypatch.setattr(site, "_MOST_BOUND", 3)
    monkeypatch.setattr(probing, "recognise", lambda *given, f=probing.recognise: probes.append(1) or f(*given))
    for eps in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.1):
        stock.eps = swapped.eps = eps
        torch.testing.assert_close(swapped(x), stock(x))
    assert (len(probes), kernel_calls(), reasons()) == (3, 4, "Norm: its attributes or arguments keep changing")


def shifted(self, x, shift=None):
    shift = shift or self.shift or SHIFT
    return plain(self, x) if shift is None else plain(self, x) + shift[0]


SHIFT = None


@pytest.mark.parametrize("place", ["argument", "attribute", "global"])
def test_a_new_tuple_of_tensors_at_each_call_is_neither_kept_alive_nor_read_again(place, monkeypatch):
    (stock, swapped), x, kept, reads = pair(shifted, shift=None), randn(2, WIDTH), [], []
    swapped(x)
    monkeypatch.setattr(reading, "read", lambda *given, read=reading.read: reads.append(1) or read(*given))
    for step in range(7):
        shift = (torch.randn(WIDTH, device=DEVICE),) if step < 6 else None
        kept += map(weakref.ref, shift or ())
        globals()["SHIFT"] = shift if place == "global" else None
        stock.shift = swapped.shift = shift if place == "attribute" else None
        given = (x, shift) if place == "argument" else (x,)
        torch.testing.assert_close(swapped(*given), stock(*given))
    gc.collect()
    assert ([each() for each in kept], len(reads) <= 2, kernel_calls()) == ([None] * 6, True, 2)


def test_an_instance_that_borrows_anothers_helper_runs_the_stock_forward():
    _, layer = pair(lambda self, x: self.scaled(x))
    kind = type("Sub", (type(layer),), {"scaled": lambda self, x: unit(x, self.eps)})
    first, second, x = kind(eps=0.1), kind(eps=5.0), randn(2, WIDTH)
    first(x)
    first.scaled = second.scaled
    assert torch.equal(first(x), unit(x, 5.0))
    torch.testing.assert_close(second(x), unit(x, 5.0))
    assert (kernel_calls(), "has a scaled of its own" in reasons()) == (2, True)


@pytest.mark.parametrize("replaced", ["entry", "forward", "function"])
def test_a_replaced_activation_in_transformers_table_is_followed(replaced, monkeypatch):
    stock, swapped = pair(lambda self, x, gate: plain(self, x) * ACT2FN[self.name](gate), name="silu")
    x, gate, entry = randn(2, WIDTH), randn(2, WIDTH), type(ACT2FN["silu"])
    swapped(x, gate)
    try:
        if replaced == "entry":
            ACT2FN["silu"] = torch.nn.ReLU
        elif replaced == "forward":
            monkeypatch.setattr(entry, "forward", lambda self, x: x.relu())
        else:
            monkeypatch.setattr(F, "silu", torch.relu)
        assert torch.equal(swapped(x, gate), stock(x, gate))
    finally:
        ACT2FN["silu"] = entry
    assert kernel_calls() == 1


def test_a_lack_of_memory_in_a_probe_is_raised_and_not_remembered(monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    swapped, x = pair(plain)[1], randn(2, WIDTH)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(probing._Probe, "run", run_out)
        swapped(x)
    swapped(x)
    assert (kernel_calls(), reasons()) == (1, "")
