"""Under autocast a LoRA layer's input is not widened and narrowed again, and no bit changes."""

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model

import tuned_kernels as tk
from helpers import DEVICE, randn, tiny_qwen3

HALF = torch.bfloat16


def adapted(**options):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["0"], init_lora_weights=False, **options)
    model = inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(16, 16, device=DEVICE)))
    model[0].base_layer.to(HALF)
    return model


def outcome(model, autocast=True):
    """The result and the gradients of a step that edits the input, and whether the input was widened."""
    torch.manual_seed(1)
    x = randn(3, 5, 16, dtype=HALF)
    h = x * 1
    with torch.autocast(torch.device(DEVICE).type, HALF, autocast):
        y = model(h)
    h.add_(1)
    nodes, widened = [y.grad_fn], False
    for node in nodes:
        earlier = [each for each, _ in node.next_functions if each]
        widened |= node.name() == "ToCopyBackward0" and [each.name() for each in earlier] == ["MulBackward0"]
        nodes += earlier
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    return [y, *torch.autograd.grad(y.float().square().sum(), leaves)], widened


def with_a_hook():
    model = adapted()
    model[0].lora_A["default"].register_forward_pre_hook(lambda _, given: given[0] * 1.001)
    return model


def test_the_two_casts_are_skipped_and_the_bits_are_stocks():
    model = adapted()
    expected, was_widened = outcome(model)
    tk.enable()
    found, is_widened = outcome(model)
    assert (was_widened, is_widened) == (True, False)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("enabled_first", [False, True])
def test_a_lora_layer_is_not_taken_for_an_mlp(enabled_first):
    if enabled_first:
        tk.enable()
    model = get_peft_model(tiny_qwen3(), LoraConfig(target_modules="all-linear"))
    if not enabled_first:
        tk.enable()
    targets = [each["target"] for each in tk.report(model).patches if each["target"].startswith("peft.")]
    assert "peft.tuners.lora.layer:Linear.forward" not in targets and targets


@pytest.mark.parametrize(
    ("make", "autocast", "reason"),
    [
        (lambda: adapted(lora_dropout=0.5), True, "dropout"),
        (lambda: adapted(use_dora=True), True, "variant"),
        (with_a_hook, True, "hooks"),
        (adapted, False, None),
    ],
)
def test_the_input_is_widened_where_anything_could_tell(make, autocast, reason):
    model = make()
    expected, _ = outcome(model, autocast)
    tk.enable()
    found, is_widened = outcome(model, autocast)
    assert is_widened and all(map(torch.equal, found, expected))
    assert [reason in each["reason"] for each in tk.report().fallbacks] == [True] * bool(reason)
