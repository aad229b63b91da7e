"""Transformers' rotary functions, MLPs and experts, and what people do with them."""

import importlib.util
import pickle
from types import MethodType

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import tuned_kernels as tk
from helpers import DEVICE, randn, route_small_calls, tiny_qwen3
from processes import run_python
from remote_code import remote_model

OPS = ("rotary", "gated_activation")
GATES = ["*rotary*", "*activation*", "transformers.models"]
SIZES = {
    **dict.fromkeys(("hidden_size", "intermediate_size"), 32),
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank"), 8),
    "q_lora_rank": 8,
    "num_key_value_heads": 2,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
LLAMA4 = EXPERTS | {"num_hidden_layers": 2, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 32}
# The sizes that differ, the kernel calls of rotary and of the activation in one forward, and why others have none.
MODELS = {
    "llama": ({}, (1, 1), ""),
    "gemma2": ({}, (1, 1), ""),  # GELU, through a functools.partial
    "cohere": ({}, (1, 1), ""),  # interleaved
    "glm4": ({}, (1, 1), ""),  # half of each head, with the tables repeated; gate and up in one projection
    "nanochat": ({}, (1, 0), ""),  # turns the other way
    "gptj": ({"rotary_dim": 8}, (2, 0), "fused operator"),  # one input at a time, sin before cos, and gelu_new
    "mixtral": (EXPERTS, (1, 1), ""),
    "deepseek_v3": (LATENT, (1, 2), ""),  # interleaved in and halves out; routed and shared experts
    "gpt_oss": (EXPERTS, (1, 0), "clamp"),  # tables of half the width
    "llama4_text": (LLAMA4, (0, 2), "apply_rotary_emb"),  # a dense MLP and a shared expert
}


def step(model, ids):
    torch.manual_seed(1)
    model.zero_grad()
    (loss := model(ids, labels=ids).loss).backward()
    return {"loss": loss} | {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_alike(results, expected):
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=1e-3, atol=1e-5)


def kernel_calls():
    return tuple(tk.report().calls[op]["triton"] for op in OPS)


def reasons():
    return " ".join(each["reason"] for each in (*tk.report().fallbacks, *tk.report().patches))


def tiny(name, **sizes):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES | sizes)).to(DEVICE)
    for parameter in model.parameters():  # the usual weights are too small for attention to show a wrong angle
        parameter.data += torch.randn_like(parameter) / 4
    return model


@pytest.fixture
def ids():
    return torch.randint(3, 50, (2, 9), device=DEVICE)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.integration
def test_a_tiny_model_has_the_stock_loss_and_gradients(name, ids):
    sizes, calls, reason = MODELS[name]
    model = tiny(name, **sizes)
    expected = step(model, ids)
    tk.enable(include=GATES)
    assert_alike(step(model, ids), expected)
    fallbacks = " ".join(each["reason"] for each in tk.report().fallbacks)
    assert (kernel_calls(), reason in fallbacks, bool(fallbacks)) == (calls, True, bool(reason)), fallbacks


def test_a_vision_tower_has_the_stock_results():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as module

    sizes = {"depth": 1, "hidden_size": 32, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 8}
    config = module.Qwen2_5_VLVisionConfig(**sizes, patch_size=2, fullatt_block_indexes=[0])
    model = module.Qwen2_5_VisionTransformerPretrainedModel(config).to(DEVICE)
    patches, grid = randn(16, 24), torch.tensor([[1, 4, 4]], device=DEVICE)

    def run():
        y = model(patches * 30, grid).last_hidden_state
        return y, torch.autograd.grad(y.square().sum(), list(model.blocks.parameters()))

    expected = run()
    tk.enable(include=GATES)
    torch.testing.assert_close(run(), expected, rtol=1e-3, atol=1e-3)
    assert kernel_calls() == (1, 1)


def test_an_expert_may_get_no_tokens(ids):
    model, ids = tiny("mixtral", num_local_experts=8, num_experts_per_tok=1), ids[:1, :3]
    expected = step(model, ids)
    tk.enable(include=GATES)
    assert_alike(step(model, ids), expected)
    assert kernel_calls() == (1, 1)


def test_mixed_precision_gives_attention_and_the_last_projection_the_stock_dtypes(ids, monkeypatch):
    model, seen, attend = tiny_qwen3(), [], torch.nn.functional.scaled_dot_product_attention

    def recording(q, k, *args, **kwargs):
        seen.append((q.dtype, q.stride(), k.dtype))
        return attend(q, k, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0].dtype))
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = model(ids).logits
        tk.enable(include=GATES)
        torch.testing.assert_close(model(ids).logits, expected, rtol=0.02, atol=0.01)
    assert (seen[:2], kernel_calls()) == (seen[2:], (1, 1))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_lora_with_dropout_on_the_projections_has_the_stock_gradients(checkpointed, ids):
    import peft

    model = tiny("llama")
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)
    model = peft.get_peft_model(model, lora).train()
    expected = step(model, ids)
    tk.enable(include=GATES)
    assert_alike(step(model, ids), expected)
    assert kernel_calls() == (1 + checkpointed,) * 2


@pytest.mark.parametrize(("excluded", "calls"), [("*rotary*", (0, 1)), ("*activation*", (1, 0))])
def test_each_family_can_be_excluded(excluded, calls, ids):
    tk.enable()
    model = tiny_qwen3()
    tk.enable(exclude=[excluded])
    model(ids)
    assert kernel_calls() == calls


def test_a_model_that_was_pickled_or_built_under_the_plugin_is_stock_after_disable(ids):
    tk.enable(include=GATES)
    model = tiny("mixtral", **EXPERTS)
    again = pickle.loads(pickled := pickle.dumps(model))
    assert_alike(again(ids).logits, model(ids).logits)
    tk.disable()
    assert torch.equal(again(ids).logits, model(ids).logits)
    assert (kernel_calls(), b"tuned_kernels" in pickled) == ((2, 2), False)


def from_liger(source):
    library = {"__name__": "liger_kernel.transformers.mock", "torch": torch, "calls": []}
    exec(source, library)
    return library


@pytest.mark.parametrize("enabled_first", [False, True])
def test_ligers_rotary_and_mlp_stay(enabled_first, ids, monkeypatch):
    liger = from_liger(
        "def rotary(q, k, cos, sin): return calls.append('rotary') or (q, k)\n"
        "def forward(self, x): return calls.append('mlp') or x"
    )
    model = tiny_qwen3()
    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", qwen3.apply_rotary_pos_emb)  # to put the stock one back
    if enabled_first:
        tk.enable()
    mlp = model.model.layers[0].mlp
    qwen3.apply_rotary_pos_emb = liger["rotary"]
    mlp.forward = MethodType(liger["forward"], mlp)
    for switch in (tk.enable, tk.disable, tk.enable):
        switch()
        model(ids)
        assert kernel_calls() == (0, 0)
    assert liger["calls"] == ["rotary", "mlp"] * 3
    assert "keeps the kernel that liger_kernel gave it" in reasons()
    assert "keep the forward that liger_kernel" in reasons()


@pytest.mark.skipif(not importlib.util.find_spec("kernels"), reason="without `kernels`, the hub's decorator is inert")
@pytest.mark.parametrize("enabled_first", [False, True])
def test_hub_kernels_for_rotary_and_the_activation_stay(enabled_first, ids):
    seen, model = [], tiny_qwen3()
    if enabled_first:
        tk.enable()
    layer = model.model.layers[0]
    # As `kernelize` does, once it has fetched a kernel.
    (rotary,), act = layer.self_attn._kernel_funcs.values(), layer.mlp.act_fn
    rotary.forward = MethodType(lambda _, q, k, cos, sin: seen.append("rotary") or (q, k), rotary)
    act.forward = MethodType(lambda _, x: seen.append("silu") or x, act)
    tk.enable()
    model(ids)
    assert (seen, kernel_calls()) == (["rotary", "silu"], (0, 0))
    tiny_qwen3()(ids)
    assert kernel_calls() == (1, 1)


USERS_PATCHES = """
    import importlib, sys, types, torch, tuned_kernels as tk
    from transformers import AutoConfig, AutoModelForCausalLM

    mine = sys.modules["mine"] = types.ModuleType("mine")
    for name in ("Mistral", "Qwen3"):
        module = importlib.import_module(f"transformers.models.{name.lower()}.modeling_{name.lower()}")
        vars(mine).update({name: getattr(module, f"{name}MLP"), name.lower(): module.apply_rotary_pos_emb})
    BEFORE_ENABLE = {
        "llama": [":apply_rotary_pos_emb", ":LlamaMLP.forward"],
        "mistral": ["mine:mistral", "mine:Mistral.forward"],
        "mixtral": [":rotate_half", ":MixtralExperts._apply_gate"],
    }
    AFTER_ENABLE = {
        "qwen2": [":apply_rotary_pos_emb", ":Qwen2MLP.forward"],
        "qwen3": ["mine:qwen3", "mine:Qwen3.forward"],
        "phimoe": [":rotate_half", ":PhimoeExperts._apply_gate"],
    }
    seen = set()

    def register(model, target):
        def make(original):
            return lambda *args, **kwargs: seen.add(target) or original(*args, **kwargs)

        home = f"transformers.models.{model}.modeling_{model}" if target.startswith(":") else ""
        tk.register_patch(f"{model} {target}", home + target, make)

    def patches_called_by(name):
        seen.clear()
        AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES))(torch.ones(1, 4, dtype=torch.long))
        return seen

    for models in (BEFORE_ENABLE, AFTER_ENABLE):
        for name, targets in models.items():
            assert not patches_called_by(name)
            for target in targets:
                register(name, target)
        tk.enable(strict=True, exclude=["torch.*", "*Norm"])
    for _ in range(2):
        for name, targets in (BEFORE_ENABLE | AFTER_ENABLE).items():
            assert patches_called_by(name) == set(targets), (name, seen)
        tk.disable()
        assert not any(map(patches_called_by, BEFORE_ENABLE | AFTER_ENABLE))
        tk.enable(strict=True, exclude=["torch.*", "*Norm"])
"""


def test_a_users_own_patch_on_one_of_these_targets_is_called_under_any_of_its_names():
    run_python(USERS_PATCHES.replace("SIZES", repr(SIZES)), TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="")


REMOTE_CODE = """
    import torch
    from transformers import PretrainedConfig, PreTrainedModel
    from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

    def spin(x, cos, sin):
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    class NovelConfig(PretrainedConfig):
        model_type = "novel"

    class Mixer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (torch.nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            return self.c(self.a(x) * torch.nn.functional.gelu(self.b(x)))

    class NovelModel(PreTrainedModel):
        config_class = NovelConfig

        def __init__(self, config):
            super().__init__(config)
            self.mixer = Mixer()
            self.post_init()

        def forward(self, x, cos, sin):
            return self.mixer(spin(sum(apply_rotary_pos_emb(x, x * 2, cos, sin)), cos, sin) * 50)
"""


@pytest.mark.parametrize("enabled_first", [False, True])
def test_remote_code_is_swapped_whatever_its_names_and_is_stock_again_after_disable(
    enabled_first, tmp_path, monkeypatch
):
    if enabled_first:
        tk.enable()
    model = remote_model(REMOTE_CODE, tmp_path / f"gates{enabled_first}", monkeypatch)
    arguments = randn(1, 2, 3, 8), randn(1, 3, 4, grad=False), randn(1, 3, 4, grad=False)
    tk.enable()
    y = model(*arguments)
    tk.disable()
    assert_alike(y, model(*arguments))
    assert kernel_calls() == (2, 1)


def test_an_mlp_of_a_new_class_that_is_assigned_later_is_found_by_the_next_enable():
    class LateMLP(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.both = torch.nn.Linear(32, 64)

        def forward(self, x):
            gate, up = self.both(x).split(32, -1)
            return torch.nn.functional.silu(gate) * up

    tk.enable(table="none", include=GATES)
    model, ids = tiny_qwen3(), torch.ones(1, 3, dtype=torch.long, device=DEVICE)
    model.model.layers[0].mlp = LateMLP().to(DEVICE)
    stock = model(ids).logits
    assert tk.report().calls["gated_activation"]["triton"] == 0
    tk.enable()
    torch.testing.assert_close(model(ids).logits, stock)
    assert tk.report().calls["gated_activation"]["triton"] == 1


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("mixtral", EXPERTS)])
def test_a_large_batch_after_a_warm_up_of_small_ones_needs_no_new_key(kind, sizes):
    tk.enable(table="none", include=["*activation*", "transformers.models"])
    route_small_calls(activation_elements=512)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | sizes)).to(DEVICE)
    model(torch.ones(1, 2, dtype=torch.long, device=DEVICE)).logits.sum().backward()
    tk.freeze()
    model(torch.ones(1, 16, dtype=torch.long, device=DEVICE)).logits.sum().backward()
    assert (tk.report().calls["gated_activation"], tk.report().misses) == ({"triton": 1, "torch": 1}, 0)
