import copy
import importlib
import itertools

import pytest
import torch

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, assert_rounded, exact_norm, randn, tiny_qwen3
from tuned_kernels.registry import Declined
from tuned_kernels_patches import llama_style


def norm_class(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def loss_and_gradients(model, ids):
    loss = model(ids, labels=ids).loss
    return loss, *torch.autograd.grad(
        loss, [each for each in model.parameters() if each.requires_grad], allow_unused=True, materialize_grads=True
    )


@pytest.mark.parametrize(
    ("model", "name"), [("llama", "LlamaRMSNorm"), ("olmo2", "Olmo2RMSNorm"), ("t5", "T5LayerNorm")]
)
def test_a_llama_style_norm_keeps_its_stock_dtype_for_every_mix(model, name):
    for x_dtype, weight_dtype in itertools.product(FLOATS, repeat=2):
        layer, x = norm_class(model, name)(32, eps=0.1), randn(3, 32, dtype=x_dtype)
        layer.weight = torch.nn.Parameter(randn(32, dtype=weight_dtype))
        dtype = layer(x).dtype
        tk.enable()
        y = layer(x)
        tk.disable()
        assert (y.dtype, tk.report().calls["rms_norm"]) == (dtype, {"triton": 1, "torch": 0})
        assert_rounded(y, exact_norm("rms_norm", x.double(), layer.weight.double(), eps=0.1))


def test_a_qwen3_built_before_enable_has_every_norm_swapped_and_float64s_gradients():
    model, ids = tiny_qwen3(), torch.randint(50, (2, 9), device=DEVICE)
    expected = loss_and_gradients(copy.deepcopy(model).double(), ids)
    tk.enable()
    torch.testing.assert_close(loss_and_gradients(model, ids), expected, check_dtype=False, rtol=1e-3, atol=1e-5)
    assert tk.report().calls["rms_norm"] == {"triton": 5, "torch": 0}  # two of the block, query, key, and the last
    assert tk.report().calls["embedding"] == {"triton": 1, "torch": 0}


def test_a_patched_model_compiles_to_one_graph_that_outlasts_the_freeze(few_candidates):
    from torch._dynamo.testing import CompileCounter

    model, counter = tiny_qwen3(), CompileCounter()
    tk.enable()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for length in (5, 9, 12):
        ids = torch.randint(50, (2, length), device=DEVICE)
        torch.testing.assert_close(compiled(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-5)
        tk.freeze()
    assert counter.frame_count == 1


def test_lora_runs_the_right_copy_of_a_saved_norm():
    import peft

    model = peft.get_peft_model(
        tiny_qwen3(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["model.norm"])
    )
    torch.nn.init.normal_(model.model.model.norm.modules_to_save["default"].weight)
    ids = torch.randint(50, (1, 6), device=DEVICE)

    def both_modes():
        with model.disable_adapter():
            base = model(ids).logits
        return base, *loss_and_gradients(model, ids)

    expected, printed = both_modes(), str(model)
    tk.enable()
    torch.testing.assert_close(both_modes(), expected, rtol=1e-3, atol=1e-5)
    assert (str(model), tk.report().calls["rms_norm"]["triton"]) == (printed, 10)


def test_another_formula_is_left_alone_and_reported():
    gemma = norm_class("gemma", "GemmaRMSNorm")
    forward = gemma.forward
    tk.enable()
    assert gemma.forward is forward
    assert {patch["name"]: patch["reason"] for patch in tk.report().patches}[
        "transformers.gemma.GemmaRMSNorm"
    ] == "its forward is not a Llama-style RMSNorm"


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.weight * x * (torch.rsqrt(x.pow(2).mean(-1, keepdim=True)) + self.eps),
        lambda self, x: (1 + self.weight) * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps),
        lambda self, x: self.weight * x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps),
        lambda self, x: self.weight * x * torch.rsqrt(x.pow(2).mean(3, keepdim=True) + self.eps),
        lambda self, x: self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps).detach(),
        lambda self, x, gate=None: self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps),
    ],
    ids=["eps elsewhere", "zero-centred", "channels first", "a fixed axis", "another gradient", "another argument"],
)
def test_a_look_alike_is_declined(forward):
    with pytest.raises(Declined):
        llama_style.make(forward)


def test_transposed_heads_come_back_in_the_stock_layers_order_in_memory():
    layer, x = norm_class("llama", "LlamaRMSNorm")(16).to(DEVICE), randn(2, 5, 3, 32)[..., :16].permute(2, 0, 1, 3)
    expected = layer(x)
    tk.enable()
    torch.testing.assert_close(layer(x), expected, check_stride=True)
    assert tk.report().calls["rms_norm"]["triton"] == 1
