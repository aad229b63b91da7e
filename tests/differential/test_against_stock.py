"""Every patched layer beside the stock one, under a table of PyTorch's features, on both routes.

The table runs in the warm-up and after the freeze, since only the warm-up hands a kernel copies of its operands.
"""

import functools
import importlib
import itertools
from pathlib import Path

import pytest
import torch
from features import EDIT, FEATURES, MAY_SUCCEED, plain, with_replaced, with_replaced_in_forward
from torch.utils._pytree import tree_flatten

import tuned_kernels as tk
from helpers import DEVICE, route_small_calls
from tuned_kernels import state
from tuned_kernels.dispatch.fallback import FUSED
from tuned_kernels.settings import Settings
from tuned_kernels_patches.recognition.gelu import GELU

SUBJECTS = {
    name: subject
    for path in sorted(Path(__file__).parent.glob("*_subjects.py"))
    for name, subject in importlib.import_module(path.stem).SUBJECTS.items()
}


def outcome(subject, feature, routed=False, frozen=False):
    """What the feature sees, or the error that it ends with. A first call has bound the usual one by then."""
    state.restart(Settings(route="always", table="none", tune_budget_s=0), state.Routing())
    if routed:
        route_small_calls()
    torch.manual_seed(0)
    layer, inputs = subject.make().to(DEVICE, subject.dtype), subject.inputs()
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -1, 1)
    layer(*inputs)
    if frozen:
        tk.freeze()
    try:
        return feature(layer, inputs)
    except Exception as error:
        return error


def difference(ours, stock, tolerance):
    if isinstance(ours, Exception) or isinstance(stock, Exception):
        return None if type(ours) is type(stock) else f"ours gives {ours!r:.300}, and stock {stock!r:.300}"
    (ours, our_structure), (stock, structure) = tree_flatten(ours), tree_flatten(stock)
    if our_structure != structure:
        return f"ours gives {ours!r:.300}, and stock {stock!r:.300}"
    for place, (got, wanted) in enumerate(zip(ours, stock, strict=True)):
        if isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor):
            traits = [(each.dtype, each.shape, each.requires_grad) for each in (got, wanted)]
            if traits[0] != traits[1] or not (got.double() - wanted).norm() <= tolerance * wanted.double().norm():
                return f"result {place} is {got!r:.300}, and stock's {wanted!r:.300}"
        elif isinstance(got, torch.Tensor) or isinstance(wanted, torch.Tensor) or got != wanted:
            return f"result {place} is {got!r:.300}, and stock's {wanted!r:.300}"
    return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SUBJECTS)
def test_a_patched_layer_does_what_the_stock_one_does(name):
    subject = SUBJECTS[name]
    features = dict(FEATURES)
    for path in subject.functions:
        features[f"a replaced {path}"] = functools.partial(with_replaced, path)
        features[f"a {path} that is replaced for a checkpoint's forward"] = functools.partial(
            with_replaced_in_forward, path
        )
    stock = {words: outcome(subject, feature) for words, feature in features.items()}
    assert sum(isinstance(each, Exception) for each in stock.values()) < len(stock) / 4
    tk.enable()
    differences = {}
    for routed in (False, True) if subject.is_routed else (False,):
        outcome(subject, plain, routed)
        report = tk.report()
        if subject.op == GELU.op:  # which has no kernel
            assert report.fallbacks == [{"op": GELU.op, "reason": FUSED, "calls": 2}]
        else:
            calls = {"triton": 0 if routed else 2, "torch": 2 if routed else 0}
            assert report.calls[subject.op] == calls, report.fallbacks
        for (words, feature), frozen in itertools.product(features.items(), (False, True)):
            # An edit must first come in the warm-up. Nothing else differs there for a routed call.
            if frozen == words.startswith(EDIT) and (frozen or routed):
                continue
            ours, wanted = outcome(subject, feature, routed, frozen), stock[words]
            if isinstance(wanted, Exception) and not isinstance(ours, Exception):
                if isinstance(wanted, NotImplementedError):  # the family's own tests compare that with float64
                    continue
                wanted = stock[MAY_SUCCEED.get(words, words)]
            tolerance = 2e-4 if subject.dtype == torch.float32 and "autocast" not in words else 0.03
            if found := difference(ours, wanted, tolerance):
                differences[words, "routed" if routed else "on Triton", "frozen" if frozen else "warming up"] = found
    assert not differences, "\n".join(f"{where}: {found}" for where, found in differences.items())
