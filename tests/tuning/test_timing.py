import itertools
import random
from types import SimpleNamespace

from tuned_kernels.tuning import timing


def pick(true_times, monkeypatch, noise=0.0, slowdown=0.0, seed=0):
    draw, ticks = random.Random(seed), itertools.count()
    monkeypatch.setattr(
        timing, "measure", lambda run, device: run * (1 + slowdown * next(ticks)) * draw.gauss(1, noise)
    )
    return timing.fastest(true_times, SimpleNamespace(interpreted=False))


def test_the_default_stays_unless_it_is_clearly_beaten(monkeypatch):
    assert pick([1.0, 0.995, 1.2], monkeypatch) == 0
    assert pick([1.0, 0.995, 0.97], monkeypatch) == 2


def test_noise_and_a_card_that_slows_do_not_mislead_it(monkeypatch):
    good = 0
    for seed in range(100):
        true_times = [random.Random(seed * 10 + index).uniform(1, 1.4) for index in range(10)]
        good += true_times[pick(true_times, monkeypatch, noise=0.03, slowdown=0.005, seed=seed)] <= 1.03 * min(
            true_times
        )
    assert good >= 95
