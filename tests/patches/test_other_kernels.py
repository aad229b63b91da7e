"""Beside Liger, Unsloth or a hub kernel, each op has one owner, the results are stock's, and the report names it."""

import gc
import importlib.util
import logging
from types import MethodType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.loss import loss_utils
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from triton.runtime import interpreter

import tuned_kernels as tk
from causal_lms import assert_alike, results, trainer_of
from helpers import DEVICE, ON_GPU, tiny_qwen3

OURS = "tuned-kernels"
NORMS = [f"model.layers.0.{name}" for name in ("input_layernorm", "self_attn.q_norm")] + ["model.norm"]
MLP, ATTENTION = "model.layers.0.mlp", "model.layers.0.self_attn"
IDS = torch.arange(3, 19).view(2, 8)


@pytest.fixture(autouse=True)
def stock_modules():
    """Neither library can undo its patches."""
    classes = (qwen3.Qwen3ForCausalLM, qwen3.Qwen3DecoderLayer, qwen3.Qwen3Attention, torch.nn.LayerNorm)
    forwards = {each: each.forward for each in classes}
    tables = [(each, dict(each)) for each in (vars(qwen3), vars(F), loss_utils.LOSS_MAPPING)]
    yield
    tk.disable()
    for table, items in tables:
        table.update(items)
    for each, forward in forwards.items():
        each.forward = forward


@pytest.fixture
def liger(monkeypatch):
    """Its kernels need two things of a GPU that the interpreter lacks: fp32 scalars for floats, and libdevice."""
    library = pytest.importorskip("liger_kernel.transformers")
    # Its first call logs an exception. Pytest would keep that, and so the model's frame with the logits in it.
    monkeypatch.setattr(logging.getLogger("liger_kernel.backends.registry"), "disabled", True)
    convert = interpreter._implicit_cvt

    def as_on_a_gpu(argument):
        if type(argument) is not float:
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    if not ON_GPU:
        monkeypatch.setattr(interpreter, "_implicit_cvt", as_on_a_gpu)
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x))
    return library


def step(model):
    return results(model, model(IDS.to(DEVICE), labels=IDS.to(DEVICE)).loss)


def owners(model, prefix=""):
    return {(row["layer"].removeprefix(prefix), row["op"]): row["owner"] for row in tk.report(model).layers}


def expected_owners(norms, mlp, rotary, loss):
    return {
        **{(name, "rms_norm"): norms for name in NORMS},
        (MLP, "gated_activation"): mlp,
        (ATTENTION, "rotary"): rotary,
        loss[:2]: loss[2],
    }


def our_ops():
    return {op for op, calls in tk.report().calls.items() if calls["triton"]}


def test_with_no_other_library_every_layer_is_ours():
    tk.enable()
    step(model := tiny_qwen3())
    assert owners(model).items() >= expected_owners(OURS, OURS, OURS, ("", "cross_entropy", OURS)).items()
    assert (set(owners(model).values()), tk.report(model).owners) == ({OURS}, [])


KEYWORDS = {
    "rms_norm": "rms_norm",
    "swiglu": "gated_activation",
    "rope": "rotary",
    "fused_linear_cross_entropy": "linear_cross_entropy",
    "cross_entropy": "cross_entropy",
}
SHARES = [
    ("rms_norm", "swiglu", "rope", "fused_linear_cross_entropy"),
    ("rms_norm", "cross_entropy"),
    ("rope", "swiglu"),
]


@pytest.mark.integration
@pytest.mark.parametrize("theirs", SHARES, ids="+".join)
@pytest.mark.parametrize("patches", ["classes", "instances"])
@pytest.mark.parametrize("enabled_first", [False, True])
def test_liger_keeps_what_it_is_given_and_the_rest_is_ours(enabled_first, patches, theirs, liger):
    expected = step(tiny_qwen3())
    if enabled_first:
        tk.enable()
    model = tiny_qwen3() if patches == "instances" else None
    liger.apply_liger_kernel_to_qwen3(model=model, **{keyword: keyword in theirs for keyword in KEYWORDS})
    model = model or tiny_qwen3()
    tk.enable()
    assert_alike(step(model), expected)

    norms, mlp, rotary = ("Liger" if keyword in theirs else OURS for keyword in ("rms_norm", "swiglu", "rope"))
    loss = next((("", KEYWORDS[each], "Liger") for each in theirs if "entropy" in each), ("", "cross_entropy", OURS))
    assert owners(model).items() >= expected_owners(norms, mlp, rotary, loss).items()
    assert set(owners(model).values()) == {"Liger", OURS}
    advice = {row["op"]: row["reason"] for row in tk.report(model).owners}
    assert set(advice) == {KEYWORDS[each] for each in theirs} and our_ops().isdisjoint(advice)
    assert all(f"pass {each}=False to Liger" in advice[KEYWORDS[each]] for each in theirs)
    states = {row["name"]: row["state"] for row in tk.report().patches}
    assert (states["transformers.qwen3.apply_rotary_pos_emb"] == "applied") == (rotary == OURS)


def train(folder, lora, **arguments):
    model = tiny_qwen3()
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    options = {"train_dataset": [{"input_ids": each, "labels": each} for each in IDS]}
    arguments |= {"max_steps": 3, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.5, "disable_tqdm": True}
    trainer = trainer_of(model, folder, options=options, **arguments)
    trainer.train()
    return model, [each["loss"] for each in trainer.state.log_history if "loss" in each]


@pytest.mark.integration
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("handed_over", [(), ("rms_norm", "fused_linear_cross_entropy")], ids=["none", "two"])
def test_trainer_with_liger_says_who_has_what_and_its_advice_works(handed_over, lora, liger, tmp_path, caplog, capsys):
    _, expected = train(tmp_path, lora)
    gc.collect()
    tk.enable(warmup_steps=2, tune_budget_s=0)
    model, losses = train(tmp_path, lora, use_liger_kernel=True, liger_kernel_config=dict.fromkeys(handed_over, False))
    assert losses == pytest.approx(expected, rel=1e-3) and losses[-1] < losses[0]

    found, either = owners(model, "base_model.model." * lora), OURS if handed_over else "Liger"
    assert {found[name, "rms_norm"] for name in NORMS} == {either}
    assert {owner for (_, op), owner in found.items() if op == "linear_cross_entropy"} == {either}
    assert (found[MLP, "gated_activation"], found[ATTENTION, "rotary"]) == ("Liger", "Liger")
    assert found["model.embed_tokens", "embedding"] == ("PyTorch" if lora else OURS)
    (line,) = [each for each in caplog.messages if "frozen at step 2" in each]
    ops = "gated_activation, rotary" if handed_over else "gated_activation, linear_cross_entropy, rms_norm, rotary"
    assert f"left to Liger: {ops}" in line
    has_no_kernel = lora and not handed_over
    assert ("on our kernels: none" in line, "lora (fused)" in line) == (has_no_kernel, lora)
    assert "no layer that it swaps" not in capsys.readouterr().err
    assert '"swiglu": false in liger_kernel_config' in str(tk.report())


# It patches as Unsloth does: the forwards of classes, which then use a norm's weight without calling the norm; a
# subclass in place of the norm's class; an MLP's own forward; and the entries of LOSS_MAPPING.
UNSLOTH = """
def normalize(layer, x):
    return layer.weight * x * (x.square().mean(-1, keepdim=True) + layer.variance_epsilon).rsqrt()

def decoder_forward(self, hidden, position_embeddings=None, **_):
    hidden = hidden + self.self_attn(normalize(self.input_layernorm, hidden), *position_embeddings)
    return hidden + self.mlp(normalize(self.post_attention_layernorm, hidden))

def attention_forward(self, x, cos, sin):
    q, k, v = (each(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in (self.q_proj, self.k_proj, self.v_proj))
    q, k = normalize(self.q_norm, q), normalize(self.k_norm, k)
    q, k = (each * cos[:, None] + qwen3.rotate_half(each) * sin[:, None] for each in (q, k))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return self.o_proj(mixed.transpose(1, 2).flatten(2))

def mlp_forward(self, x):
    return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))

def loss(logits, labels, **_):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

def patch(norm_class):
    class Norm(qwen3.Qwen3RMSNorm):
        def forward(self, x):
            return normalize(self, x)

    if norm_class:
        qwen3.Qwen3RMSNorm = Norm
    qwen3.Qwen3DecoderLayer.forward, qwen3.Qwen3Attention.forward = decoder_forward, attention_forward
    mapping.update({key: loss for key, each in mapping.items() if each.__name__ == "ForCausalLMLoss"})
"""  # noqa: E501


@pytest.mark.parametrize("takes_all", [False, True])
@pytest.mark.parametrize("enabled_first", [False, True])
def test_a_stand_in_for_unsloth_keeps_what_it_patches_and_what_it_never_calls(enabled_first, takes_all):
    expected = step(tiny_qwen3())
    exec(UNSLOTH, unsloth := {"__name__": "unsloth.models", "qwen3": qwen3, "F": F, "mapping": loss_utils.LOSS_MAPPING})
    if enabled_first:
        tk.enable()
    unsloth["patch"](norm_class=takes_all)
    model = tiny_qwen3()
    if takes_all:
        mlp = model.get_submodule(MLP)
        mlp.forward = MethodType(unsloth["mlp_forward"], mlp)
    tk.enable()
    assert_alike(step(model), expected)
    either = "Unsloth" if takes_all else OURS
    wanted = expected_owners("Unsloth", either, "Unsloth", ("", "cross_entropy", "Unsloth"))
    assert owners(model).items() >= (wanted | {("model.norm", "rms_norm"): either}).items()
    assert our_ops() == {"embedding"} | (set() if takes_all else {"rms_norm", "gated_activation"})
    assert all("do not import unsloth" in row["reason"] for row in tk.report(model).owners)


@pytest.mark.parametrize("enabled_first", [False, True])
def test_torchs_norm_keeps_the_forward_that_unsloth_has_rewritten(enabled_first):
    source = "def forward(self, x): return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)"
    exec(compile(source, "unsloth_compiled_cache/LayerNorm.py", "exec"), rewritten := {"__name__": "LayerNorm", "F": F})
    if enabled_first:
        tk.enable()
    torch.nn.LayerNorm.forward = rewritten["forward"]
    tk.enable()
    (layer := torch.nn.LayerNorm(8, device=DEVICE))(torch.ones(2, 8, device=DEVICE))
    assert (owners(layer), our_ops()) == ({("", "layer_norm"): "Unsloth"}, set())
    assert next(row["state"] for row in tk.report().patches if row["name"] == "torch.layer_norm") == "skipped"


@pytest.mark.skipif(not importlib.util.find_spec("kernels"), reason="without `kernels`, the hub's decorator is inert")
def test_a_rotary_kernel_from_the_hub_has_a_row():
    tk.enable()
    model = tiny_qwen3()
    (rotary,) = model.get_submodule(ATTENTION)._kernel_funcs.values()
    rotary.forward = MethodType(lambda _, q, k, cos, sin: (q, k), rotary)  # as `kernelize` does
    step(model)
    (row,) = tk.report(model).owners
    assert (row["op"], row["owner"], "use_kernels=False" in row["reason"]) == ("rotary", "a hub kernel", True)
    assert (owners(model)[ATTENTION, "rotary"], "rotary" in our_ops()) == ("a hub kernel", False)


@pytest.mark.parametrize(("way", "owner"), [("eager", "PyTorch"), ("batched_mm", OURS)])
def test_eager_experts_have_a_row(way, owner):
    tk.enable()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.for_model("mixtral", vocab_size=50, num_hidden_layers=1, num_local_experts=2, **sizes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=way).to(DEVICE)
    model(IDS.to(DEVICE))
    assert owners(model)[f"{MLP}.experts", "gated_activation"] == owner
    assert ('experts_implementation="grouped_mm"' in str(tk.report(model))) == (way == "eager")


def test_a_model_that_cannot_be_looked_through_does_not_end_the_job():
    tk.enable(tune_budget_s=0)
    step(model := tiny_qwen3())
    model.model.children = None
    tk.freeze()
    del model.model.children
    assert any("does not say what is left to other libraries: TypeError" in each for each in tk.report().warnings)
