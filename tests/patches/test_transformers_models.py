"""Whole models, and what people do with them."""

import copy
import inspect
import pickle
from types import MethodType

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import tuned_kernels as tk
from helpers import DEVICE, tiny_qwen3
from remote_code import remote_model

DECODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    **dict.fromkeys(("num_experts", "num_experts_per_tok"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
}
MAMBA = {"hidden_size": 16, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 8}
# The sizes, and the kernel calls of one forward.
ROTARY_AND_MLPS = {"rotary": 2, "gated_activation": 2}
MODELS = {
    "llama": (DECODER, {"rms_norm": 5, "embedding": 1} | ROTARY_AND_MLPS),
    "qwen3": (DECODER, {"rms_norm": 9, "embedding": 1} | ROTARY_AND_MLPS),
    "qwen3_next": (
        DECODER | DELTA_NET,
        {"rms_norm": 7, "gated_rms_norm": 1, "l2_norm": 2, "embedding": 1, "rotary": 1, "gated_activation": 4}
        | {"experts": 2},
    ),
    "gemma2": (DECODER, {"rms_norm": 9, "embedding": 1} | ROTARY_AND_MLPS),
    "gemma3_text": (DECODER, {"rms_norm": 13, "embedding": 1} | ROTARY_AND_MLPS),
    "olmo2": (DECODER, {"rms_norm": 9, "embedding": 1} | ROTARY_AND_MLPS),
    "gpt_oss": (
        DECODER | {"num_local_experts": 2, "num_experts_per_tok": 2},
        {"rms_norm": 5, "embedding": 1, "rotary": 2, "experts": 2},
    ),
    "mamba2": (MAMBA | {"chunk_size": 4}, {"rms_norm": 3, "gated_rms_norm": 2, "embedding": 1}),
    "t5": (
        {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
        {"rms_norm": 7, "embedding": 4},
    ),
    "bert": (DECODER, {"layer_norm": 6, "embedding": 3}),
    "gpt2": ({"n_embd": 32, "n_layer": 2, "n_head": 2}, {"layer_norm": 5, "embedding": 2}),
}


def loss_and_gradients(model, ids):
    loss = model(ids, labels=ids).loss
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return {"loss": loss, **dict(zip(trained, gradients, strict=True))}


def kernel_calls():
    return {op: calls["triton"] for op, calls in tk.report().calls.items() if calls["triton"]}


def assert_alike(results, expected):
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=1e-3, atol=1e-5)


@pytest.fixture
def ids():
    return torch.randint(50, (2, 9), device=DEVICE)


@pytest.fixture
def without_fla(monkeypatch):
    """Where fla is installed, Transformers hands it the delta rule with its L2 norms, also on a CPU."""
    from transformers.models.qwen3_next import modeling_qwen3_next as module

    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", inspect.unwrap(module.torch_chunk_gated_delta_rule))


@pytest.mark.usefixtures("without_fla")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.integration
def test_a_tiny_model_has_the_stock_loss_and_gradients(name, ids):
    sizes, calls = MODELS[name]
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    head = {"t5": AutoModelForSeq2SeqLM, "bert": AutoModelForMaskedLM}.get(name, AutoModelForCausalLM)
    model = head.from_config(AutoConfig.for_model(name, use_cache=False, **tokens, **sizes)).to(DEVICE).eval()
    for parameter in (each for each in model.parameters() if each.ndim == 1):
        parameter.data += torch.randn_like(parameter) / 4
    expected = loss_and_gradients(model, ids)
    tk.enable()
    assert_alike(loss_and_gradients(model, ids), expected)
    clamped = ["gated_activation"] if name == "gpt_oss" else []  # its experts clamp the gate, which no kernel does
    fused = ["gelu"] if name == "gpt2" else []  # PyTorch's operator takes it
    assert [each["op"] for each in tk.report().fallbacks] == clamped + fused
    assert kernel_calls() == calls | {"cross_entropy": 1}


@pytest.mark.parametrize(
    ("name", "head", "prompt"),
    [
        ("distilbert/distilgpt2", AutoModelForCausalLM, "The capital of France is"),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM, "translate English to German: The house is small."),
    ],
    ids=["distilgpt2", "t5-small"],
)
@pytest.mark.integration
def test_a_pretrained_model_has_the_stock_logits_and_greedy_text(name, head, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt").to(DEVICE)

    def run():
        model = head.from_pretrained(name).to(DEVICE)  # which builds it on the meta device
        out = model.generate(**inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
        return tokenizer.decode(out.sequences[0]), out.logits

    expected = run()
    tk.enable()
    text, logits = run()
    assert text == expected[0]
    torch.testing.assert_close(logits, expected[1], rtol=1e-5, atol=1e-4)
    assert sum(kernel_calls().values()) >= 6 * 13


def test_a_model_is_copied_saved_and_loaded_as_it_was(tmp_path, ids):
    model = tiny_qwen3()
    expected, pickled, kinds = loss_and_gradients(model, ids), pickle.dumps(model), list(map(type, model.modules()))
    tk.enable()
    model(ids)
    model.save_pretrained(tmp_path)
    assert b"tuned_kernels" not in pickle.dumps(model)
    for each in (copy.deepcopy(model), pickle.loads(pickled), AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert list(map(type, each.modules())) == kinds
        assert_alike(loss_and_gradients(each.to(DEVICE), ids), expected)
    assert kernel_calls()["rms_norm"] == 4 * 5


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_from_the_first_call(reentrant, ids):
    model = tiny_qwen3()
    expected = loss_and_gradients(copy.deepcopy(model).double(), ids)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tk.enable()
    (loss := model(ids, labels=ids).loss).backward()
    assert_alike({"loss": loss} | {name: each.grad for name, each in model.named_parameters()}, expected)
    assert kernel_calls()["rms_norm"] == 5 + 4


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


def test_lora_runs_the_right_copy_of_a_saved_norm(ids):
    import peft

    lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["model.norm"])
    model = peft.get_peft_model(tiny_qwen3(), lora)
    torch.nn.init.normal_(model.model.model.norm.modules_to_save["default"].weight)

    def both_modes():
        with model.disable_adapter():
            base = model(ids).logits
        return base, loss_and_gradients(model, ids)

    expected, printed = both_modes(), str(model)
    tk.enable()
    assert_alike(both_modes(), expected)
    assert (str(model), kernel_calls()["rms_norm"]) == (printed, 10)


@pytest.mark.parametrize("enabled_first", [False, True])
def test_layers_under_the_hooks_of_a_device_map_follow_enable_and_disable(enabled_first, tmp_path, ids):
    model = tiny_qwen3()
    model.save_pretrained(tmp_path)
    expected = model(ids).logits
    if enabled_first:
        tk.enable()
    here = 0 if DEVICE == "cuda" else "cpu"
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), here)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path / "offload"
    )
    assert "_old_forward" in vars(model.model.layers[0].input_layernorm)
    tk.enable()
    assert_alike(model(ids).logits, expected)
    tk.disable()
    assert torch.equal(model(ids).logits, expected)
    assert (kernel_calls()["rms_norm"], tk.report().fallbacks) == (5, [])


def test_an_instance_keeps_another_librarys_forward_and_the_report_says_so(ids):
    library = {"__name__": "liger_kernel.transformers.rms_norm"}
    exec("def forward(self, x): return x", library)
    tk.enable()
    model = tiny_qwen3()
    model.model.norm.forward = MethodType(library["forward"], model.model.norm)  # as Liger and hub kernels do
    model(ids)
    reasons = {each["name"]: each["reason"] for each in tk.report().patches}
    assert "1 of these layers keep the forward that liger_kernel" in reasons["instances.Qwen3RMSNorm"]
    assert kernel_calls()["rms_norm"] == 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_or_an_unhashable_class_in_the_process_stops_nothing():
    class Unhashable(type):
        __hash__ = None

    strangers = [Unhashable("Stranger", (), {})(), torch.jit.script(torch.nn.Linear(2, 2))]
    strangers[1](torch.ones(2))  # from here on it holds a forward of its own
    tiny_qwen3()
    tk.enable()
    assert tk.report().warnings == []


REMOTE_CODE = """
    import torch
    from transformers import PretrainedConfig, PreTrainedModel

    class NovelConfig(PretrainedConfig):
        model_type = "novel"

    class Rescale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.linspace(1, 2, 8))

        def forward(self, x):
            return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.001) * self.gain

    class Scaled(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 3

    class NovelModel(PreTrainedModel):
        config_class = NovelConfig

        def __init__(self, config):
            super().__init__(config)
            self.layers = torch.nn.Sequential(Scaled(50, 8), Rescale())
            self.post_init()

        def forward(self, ids):
            return self.layers(ids)
"""


@pytest.mark.parametrize("enabled_first", [False, True])
def test_remote_code_is_swapped_whatever_its_names(enabled_first, tmp_path, monkeypatch, ids):
    if enabled_first:
        tk.enable()
    model = remote_model(REMOTE_CODE, tmp_path / f"novel{enabled_first}", monkeypatch)
    tk.enable()
    y = model(ids)
    tk.disable()
    assert_alike(y, model(ids))
    assert kernel_calls() == {"rms_norm": 1, "embedding": 1}
