import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tuned_kernels as tk
from helpers import DEVICE, randn


class Nested(torch.optim.SGD):
    def step(self):
        super().step()


def sgd(kind=torch.optim.SGD):
    return kind([randn(2)])


@pytest.mark.parametrize(
    "make_calls",
    [
        lambda: [sgd().step],
        lambda: [tk.step],
        lambda: [sgd().step, sgd().step],
        lambda: [sgd().step, tk.step],
        lambda: [sgd() and sgd(Nested).step],
        lambda: [torch.compile(sgd().step, backend="eager")],
        lambda: [torch.compile(lambda: tk.step(), backend="eager")],
    ],
    ids=["optimizer", "explicit", "two optimizers", "both", "super", "compiled optimizer", "compiled explicit"],
)
def test_the_freeze_comes_in_the_third_step(make_calls):
    tk.enable(warmup_steps=3)
    calls, frozen = make_calls(), []
    for _ in range(4):
        for call in calls:
            call()
        frozen.append(tk.report().frozen)
    assert (frozen, tk.report().frozen_at_step, tk.report().steps) == ([False, False, True, True], 3, 4)


def test_a_step_that_raises_is_not_counted_and_spoils_no_later_one():
    tk.enable()
    optimizer = sgd()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    optimizer.step()
    assert tk.report().steps == 1


@pytest.mark.parametrize("nested", [False, True])
def test_optimizers_that_step_inside_backward_freeze_at_its_end(nested, few_candidates):
    tk.enable(warmup_steps=2)
    weights, inside = [randn(8), randn(8)], []
    for weight in weights:
        optimizer = torch.optim.SGD([weight])
        weight.register_post_accumulate_grad_hook(
            lambda _, optimizer=optimizer: (optimizer.step(), inside.append(tk.report().frozen))[0]
        )
    for _ in range(2):
        y = randn(2, 8)
        for weight in weights:
            norm = functools.partial(tk.ops.rms_norm, weight=weight)
            y = checkpoint(norm, y, use_reentrant=True) if nested else norm(y)
        y.sum().backward()
    assert (inside, tk.report().frozen_at_step, tk.report().tunings) == ([False] * 4, 2, 2)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_an_fp16_overflow_skips_counts_once_like_any_other(fused):
    tk.enable()
    weight, scaler = randn(2), torch.amp.GradScaler(DEVICE)
    optimizer, moved = torch.optim.SGD([weight], lr=1, fused=fused), []
    for factor in (1, float("inf"), 1):
        before = weight.tolist()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append((weight.tolist() != before, tk.report().steps))
    assert (moved, tk.report().frozen_at_step) == ([(True, 1), (False, 2), (True, 3)], 3)


def test_optimizers_that_are_equal_and_have_no_hash_are_counted_apart():
    class Equal(torch.optim.SGD):
        def __eq__(self, other):
            return True

    tk.enable()
    first, second = sgd(Equal), sgd(Equal)
    for optimizer in (first, second, first, second):
        optimizer.step()
    assert tk.report().steps == 2


def test_optimizers_are_not_counted_after_disable():
    tk.enable()
    tk.disable()
    sgd().step()
    assert tk.report().steps == 0
