import pytest
import torch
from torch import nn

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, assert_rounded, randn, route_small_calls
from losses import assert_gradient, counts, labels, reasons, widened
from processes import run_python
from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.losses import call as loss_call
from tuned_kernels.ops.losses import layers

CALLS = {
    "one token": lambda dtype: (randn(9, dtype=dtype), labels(classes=9).clamp(max=1)),
    "rows": lambda dtype: (randn(5, 9, dtype=dtype), labels(5, classes=9)),
    "an image": lambda dtype: (randn(2, 3, 4, 9, dtype=dtype).movedim(-1, 1), labels(2, 3, 4, classes=9)),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("call", CALLS)
def test_the_layer_has_torchs_class_dimension_and_dtype_and_float64s_values(call, dtype):
    logits, target = CALLS[call](dtype)
    options, wide = {"ignore_index": 2, "label_smoothing": 0.2}, widened(logits)
    loss, exact = tk.nn.CrossEntropyLoss(**options)(logits, target), nn.CrossEntropyLoss(**options)(wide, target)
    assert (loss.dtype, counts("cross_entropy")) == (dtype, {"triton": 1, "torch": 0})
    assert_rounded(loss, exact)
    assert_gradient(torch.autograd.grad(loss, logits)[0], torch.autograd.grad(exact, wide)[0])


def test_under_autocast_the_result_is_fp32_as_the_stock_layers_is():
    logits, target = CALLS["rows"](torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        results = [layer()(logits, target) for layer in (tk.nn.CrossEntropyLoss, nn.CrossEntropyLoss)]
    assert ([each.dtype for each in results], counts("cross_entropy")["triton"]) == ([torch.float32] * 2, 1)


@pytest.mark.parametrize(
    ("reason", "weighted", "operands"),
    [
        (layers.WEIGHTED, True, lambda: (randn(5, 9), labels(5, classes=9))),
        (layers.SOFT, False, lambda: (randn(5, 9), randn(5, 9).softmax(-1))),
        (layers.SCATTERED, False, lambda: (randn(2, 9, 4), labels(2, 4, classes=9))),
    ],
)
def test_what_the_kernels_do_not_take_goes_to_pytorch_with_its_reason(reason, weighted, operands):
    layer, operands = nn.CrossEntropyLoss(randn(9, grad=False).abs() if weighted else None), operands()
    expected = layer(*operands)
    tk.enable()
    assert torch.equal(layer(*operands), expected)
    assert reasons("cross_entropy") == {reason}


@pytest.mark.parametrize(
    "call",
    [
        lambda: nn.CrossEntropyLoss()(randn(5, 9), labels(4, classes=9)),
        lambda: nn.CrossEntropyLoss()(randn(5, 9), labels(5, classes=9).int()),
        lambda: nn.CrossEntropyLoss()(randn(5, 9), None),
        lambda: nn.CrossEntropyLoss(reduction="average")(randn(5, 9), labels(5, classes=9)),
        lambda: nn.CrossEntropyLoss(label_smoothing=2)(randn(5, 9), labels(5, classes=9)),
    ],
)
def test_a_call_that_the_stock_layer_refuses_gets_its_error(call):
    with pytest.raises((TypeError, ValueError, RuntimeError)) as stock:
        call()
    tk.enable()
    nn.CrossEntropyLoss()(randn(5, 9), labels(5, classes=9))
    with pytest.raises(stock.type) as ours:
        call()
    assert str(ours.value) == str(stock.value)


def test_an_edit_of_the_logits_in_small_calls_of_the_warm_up_is_allowed_in_large_ones_later():
    def gradient(leaf, target):
        loss = nn.CrossEntropyLoss()(logits := leaf * 1, target)
        logits.div_(2)
        return torch.autograd.grad(loss, leaf)[0]

    small, large = (randn(2, 9), labels(2, classes=9)), (randn(20, 9), labels(20, classes=9))
    expected = gradient(*large)
    tk.enable(tune_budget_s=0)
    route_small_calls(loss_logits=100)
    gradient(*small)
    tk.freeze()
    torch.testing.assert_close(gradient(*large), expected)
    assert (counts("cross_entropy"), reasons("cross_entropy")) == ({"triton": 1, "torch": 1}, {fallback.SMALL})


@pytest.mark.parametrize(
    ("dtype", "autocast", "tokens", "on_kernel"),
    [
        (torch.float32, False, 2, 1),
        (torch.bfloat16, True, 2, 1),
        (torch.bfloat16, False, 7, 0),
        (torch.bfloat16, False, 8, 1),
    ],
)
def test_a_loss_that_stays_in_16_bits_is_small_for_longer(dtype, autocast, tokens, on_kernel, monkeypatch):
    monkeypatch.setattr(loss_call, "_FEWEST_LOGITS", 2 * 9)
    monkeypatch.setattr(loss_call, "_FEWEST_NARROW_LOGITS", 8 * 9)
    tk.enable()
    route_small_calls()
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        nn.CrossEntropyLoss()(randn(tokens, 9, dtype=dtype), labels(tokens, classes=9))
    assert counts("cross_entropy") == {"triton": on_kernel, "torch": 1 - on_kernel}


def test_one_glob_excludes_the_patch_and_a_patch_of_the_users_takes_its_place():
    stock = nn.CrossEntropyLoss.forward
    tk.enable(exclude=["*loss*"])
    assert nn.CrossEntropyLoss.forward is stock
    program = """
        import torch, tuned_kernels as tk
        tk.enable()
        tk.register_patch("mine", "torch.nn.modules.loss:CrossEntropyLoss.forward", lambda _: lambda *_: "mine")
        print(torch.nn.CrossEntropyLoss()(None, None))
    """
    assert run_python(program).stdout == "mine\n"
