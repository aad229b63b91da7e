"""Transformers' `grouped_mm` experts, and what people do with them."""

import copy
import functools
import inspect
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import moe

import tuned_kernels as tk
from causal_lms import assert_alike, reasons, results
from helpers import DEVICE, randn
from processes import run_python
from tuned_kernels.cli import main

FUNCTION = "grouped_mm_experts_forward"
HAS_POST_NORM = "has_post_expert_norm" in moe.grouped_mm_experts_forward.__code__.co_names
HALF = torch.bfloat16
WIDTH, INNER, EXPERTS, TOP_K, TOKENS = 16, 8, 3, 2, 5
SIZES = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"), 16),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 50,
}


class Experts(torch.nn.Module):
    """A layer as Transformers' decorator leaves it."""

    _apply_gate = moe._default_apply_gate

    def __init__(self, act_fn=torch.nn.SiLU, **flags):
        super().__init__()
        names = ("has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel")
        vars(self).update(dict.fromkeys(names, False) | {"has_gate": True, "num_experts": EXPERTS} | flags)
        first = ("gate_up_proj", WIDTH, 2 * INNER) if self.has_gate else ("up_proj", WIDTH, INNER)
        for name, inputs, outputs in (first, ("down_proj", INNER, WIDTH)):
            shape = (inputs, outputs) if self.is_transposed else (outputs, inputs)
            setattr(self, name, torch.nn.Parameter(torch.randn(EXPERTS, *shape) / 4))
            setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(EXPERTS, outputs)) if self.has_bias else None)
        self.act_fn, self.scales = act_fn(), torch.nn.Parameter(torch.randn(EXPERTS, WIDTH))
        self.to(DEVICE)

    def _apply_post_expert_norm(self, rows, experts):
        return torch.nn.functional.rms_norm(rows, (WIDTH,), eps=1e-2) * self.scales[experts]

    def forward(self, *operands):
        return moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"](self, *operands)

    def one_by_one(self, x, ids, weights):
        """The same, with no sort and no grouped product."""

        def linear(name, row, expert):
            weight = getattr(self, name)[expert]
            row = row @ (weight if self.is_transposed else weight.T)
            return row + getattr(self, f"{name}_bias")[expert] if self.has_bias else row

        total = torch.zeros_like(x)
        for token, choice in (ids < EXPERTS).nonzero().tolist():
            expert = ids[token, choice]
            row = linear("gate_up_proj" if self.has_gate else "up_proj", x[token, None], expert)
            row = linear("down_proj", self._apply_gate(row) if self.has_gate else self.act_fn(row), expert)
            row = self._apply_post_expert_norm(row, expert) if self.has_post_expert_norm else row
            total[token] += weights[token, choice] * row[0]
        return total


class MixingExperts(Experts):
    @functools.wraps(moe._default_apply_gate)
    def _apply_gate(self, rows):
        return moe._default_apply_gate(self, rows) + 0 * rows.sum()


def operands(dtype=torch.float32, weights_dtype=None, sentinels=False):
    ids = torch.rand(TOKENS, EXPERTS, device=DEVICE).topk(TOP_K).indices
    if sentinels:
        ids[0], ids[2, 0] = EXPERTS, EXPERTS
    return randn(TOKENS, WIDTH, dtype=dtype), ids, randn(TOKENS, TOP_K, dtype=weights_dtype or dtype)


def outcome(layer, x, ids, weights, run=None):
    x, weights = (each.detach().requires_grad_(each.requires_grad) for each in (x, weights))
    y = (run or layer)(x, ids, weights)
    loss = (y * torch.linspace(-1, 2, y.numel(), device=DEVICE).view(y.shape)).sum()
    found = results(layer, loss) | {"y": y.detach(), "x": x.grad, "weights": weights.grad}
    return {name: each for name, each in found.items() if name != "loss"}


def assert_exact(layer, x, ids, weights, tolerance=1e-5):
    wide = copy.deepcopy(layer).double()
    exact = outcome(wide, x.double(), ids, weights.double(), wide.one_by_one)
    found = outcome(layer, x, ids, weights)
    assert (found["y"].dtype, calls()) == (x.dtype, (1, 0)), reasons("experts")
    assert_alike({name: None if each is None else each.double() for name, each in found.items()}, exact, tolerance)


def assert_as_stock(layer, *given, run=None, tolerance=1e-4):
    expected = outcome(layer, *given, run)
    tk.enable()
    assert_alike(outcome(layer, *given, run), expected, tolerance)


def calls():
    counts = tk.report().calls["experts"]
    return counts["triton"], counts["torch"]


@pytest.fixture
def poisoned(monkeypatch):
    """A grouped product leaves NaN in the rows that it does not write, forward and backward."""
    product = torch.nn.functional.grouped_mm

    def poisoning(rows, weight, offs):
        unwritten, rows = (torch.arange(len(rows), device=rows.device) >= offs[-1])[:, None], rows.clone()
        if rows.requires_grad:
            rows.register_hook(lambda grad: grad.masked_fill(unwritten, torch.nan))
        result = product(rows, weight, offs=offs)
        result.data.masked_fill_(unwritten, torch.nan)
        return result

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", poisoning)


LAYERS = {
    "plain": {},
    "with biases, transposed": {"has_bias": True, "is_transposed": True},
    "with no gate": {"has_gate": False},
    "with no gate, and biases": {"has_gate": False, "has_bias": True},
    "whose activation has a parameter": {"act_fn": torch.nn.PReLU},
}


@pytest.mark.parametrize("flags", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("parallel", [False, True])
def test_a_layer_gives_float64s_results_whatever_the_rows_of_other_ranks_hold(flags, parallel, poisoned):
    tk.enable()
    assert_exact(Experts(_is_expert_parallel=parallel, **flags), *operands(sentinels=parallel))


def test_a_gate_that_mixes_rows_sees_no_uninitialised_one(poisoned):
    tk.enable()
    assert_exact(MixingExperts(_is_expert_parallel=True), *operands(sentinels=True))


def test_a_rank_whose_experts_get_no_token_gives_zeros(poisoned):
    tk.enable()
    x, ids, weights = operands()
    found = outcome(Experts(_is_expert_parallel=True), x, torch.full_like(ids, EXPERTS), weights)
    assert calls() == (1, 0)
    assert not any(found[name].any() for name in ("y", "x", "weights"))


def test_a_hook_on_the_activation_sees_no_uninitialised_row(poisoned):
    layer, seen = Experts(_is_expert_parallel=True), []
    layer.act_fn.register_forward_hook(lambda _, given, result: seen.append(result))
    assert_as_stock(layer, *operands(sentinels=True))
    assert torch.equal(*seen) and "its act_fn has hooks" in reasons("experts")


@pytest.mark.skipif(not HAS_POST_NORM, reason="this Transformers has no post-expert norm")
def test_a_post_expert_norm_is_applied_and_under_expert_parallelism_the_stock_code_does_that():
    tk.enable()
    assert_exact(Experts(has_post_expert_norm=True), *operands())
    tk.disable()
    assert_as_stock(Experts(has_post_expert_norm=True, _is_expert_parallel=True), *operands(sentinels=True))
    assert "post-expert norm" in reasons("experts")


@pytest.mark.parametrize(
    ("layer_dtype", "dtype", "weights_dtype", "autocast"),
    [
        (HALF, HALF, HALF, False),
        (HALF, HALF, torch.float32, False),
        (torch.float16, torch.float16, torch.float16, False),
        (HALF, torch.float32, HALF, True),
        (torch.float32, torch.float32, HALF, True),
        (torch.float32, HALF, HALF, True),
    ],
)
def test_mixed_dtypes_give_the_stock_dtypes(layer_dtype, dtype, weights_dtype, autocast):
    layer = Experts().to(layer_dtype)
    run = torch.autocast(DEVICE, HALF, enabled=autocast)(layer.forward)
    assert_as_stock(layer, *operands(dtype, weights_dtype), run=run, tolerance=0.03)
    assert calls() == (1, 0)


def test_float64_routing_weights_are_left_to_the_stock_code():
    assert_as_stock(Experts(), *operands(weights_dtype=torch.float64))
    assert (calls(), reasons("experts")) == ((0, 1), "float64 has no kernel")


def test_weights_of_another_shape_are_left_to_the_stock_code():
    x, ids, weights = operands()
    assert_as_stock(Experts(), x, ids, weights.view(TOP_K, TOKENS))
    assert calls() == (0, 1)


def test_the_operands_may_be_edited_before_backward_even_if_that_first_happens_after_the_freeze():
    layer, given = Experts(), operands()

    def editing(*leaves):
        copies = [each.clone() for each in leaves]
        y = layer(*copies)
        for each in copies:
            each.zero_()
        return y

    expected = outcome(layer, *given)
    tk.enable(tune_budget_s=0)
    layer(*given)
    tk.freeze()
    assert_alike(outcome(layer, *given, editing), expected)
    assert calls() == (2, 0)


def test_a_checkpoint_recomputes_alike_where_nothing_is_saved_before_a_gate_that_has_no_kernel():
    layer, (x, ids, weights) = tiny("gpt_oss").model.layers[0].mlp.experts.requires_grad_(False), operands()
    layer.down_proj.requires_grad_()
    assert_as_stock(layer, x.detach(), ids, weights, run=lambda *given: checkpoint(layer, *given, use_reentrant=False))
    assert "needs no gradient" in reasons("experts")


def test_dtensor_weights_run_as_they_do_with_the_stock_code():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.distributed.tensor.experimental import implicit_replication

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        layer, given, mesh = Experts().to(HALF), operands(HALF), init_device_mesh(DEVICE, (1,))
        for name in ("gate_up_proj", "down_proj"):
            setattr(layer, name, torch.nn.Parameter(DTensor.from_local(getattr(layer, name).data, mesh, [Replicate()])))
        with implicit_replication(), torch.no_grad():
            expected = layer(*given)
            tk.enable()
            found = layer(*given)
        assert type(found) is type(expected) is DTensor
        assert_alike({"y": found.to_local()}, {"y": expected.to_local()}, 0.03)
    finally:
        torch.distributed.destroy_process_group()


def tiny(name):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES), experts_implementation="grouped_mm")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.to(DEVICE)


def step(model):
    ids = torch.arange(1, 7, device=DEVICE).view(2, 3)
    return results(model, model(input_ids=ids, labels=ids, use_cache=False).loss)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.integration
def test_a_tiny_model_has_the_stock_loss_and_gradients(name, checkpointed):
    model = tiny(name)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = step(model)
    tk.enable()
    assert_alike(step(model), expected)
    assert calls() == (1 + checkpointed, 0)


def test_a_layer_with_the_default_gate_and_no_biases_needs_no_mask():
    tk.enable()
    layer = tiny("qwen3_moe").model.layers[0].mlp.experts
    layer._is_expert_parallel = True
    layer(*operands())
    with mock.patch("torch.where", side_effect=AssertionError):
        layer(*operands(sentinels=True))
    assert (calls(), tk.report().calls["gated_activation"]["triton"]) == ((2, 0), 2)


def test_a_model_generates_the_stock_tokens():
    model, prompt = tiny("qwen3_moe").eval(), torch.tensor([[3, 4]], device=DEVICE)
    expected = model.generate(prompt, min_new_tokens=2, max_new_tokens=2)
    tk.enable()
    assert torch.equal(model.generate(prompt, min_new_tokens=2, max_new_tokens=2), expected)
    assert calls()[1] == 0 < calls()[0]


def test_pefts_adapters_of_the_experts_parameters_get_the_stock_gradients():
    from peft import LoraConfig, get_peft_model

    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = get_peft_model(tiny("qwen3_moe"), LoraConfig(r=2, init_lora_weights=False, **targets))
    expected = step(model)
    assert sum("experts" in name and each is not None for name, each in expected.items()) == 4
    tk.enable()
    assert_alike(step(model), expected)
    assert calls() == (1, 0)


@pytest.mark.integration
def test_a_job_tunes_nothing_after_its_config_was_tuned(tmp_path, monkeypatch, few_candidates):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")  # so that what the command sets is undone
    monkeypatch.setenv("TUNED_KERNELS_EXCLUDE", "torch.*,*Norm,*rotary*,*loss*,*head*")
    model, table = tiny("qwen3_moe").to(HALF), str(tmp_path / "table.json")
    model.config.save_pretrained(tmp_path)
    main(["tune", str(tmp_path), "--dtype", "bfloat16", "--table", table])
    tk.enable(table=table)
    step(model)
    tk.freeze()
    assert (tk.report().tunings, calls()) == (0, (1, 0))


def release_with(monkeypatch, old, new):
    """Install the stock function as a release might change it."""
    source, made = inspect.getsource(moe.grouped_mm_experts_forward), {}
    assert old in source
    exec(source.replace(old, new), vars(moe), made)
    monkeypatch.setattr(moe, FUNCTION, made[FUNCTION])
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "grouped_mm", made[FUNCTION])


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("top_k_weights.reshape(-1)", "top_k_weights.reshape(-1) * 1.01", "differ from ours"),
        ("top_k_weights.reshape(-1)", "top_k_weights.reshape(-1).detach()", "fails on a probe"),
        ("top_k_weights.reshape(-1)", "top_k_weights.reshape(-1) * getattr(self, 'scale', 1)", "they read scale"),
        ("top_k_weights: torch.Tensor,", "top_k_weights: torch.Tensor, scale=1", "takes other arguments"),
    ],
)
def test_a_release_that_computes_something_else_runs_as_it_is(old, new, reason, monkeypatch):
    release_with(monkeypatch, old, new)
    assert_as_stock(Experts(scale=2), *operands())
    assert calls()[0] == 0
    assert reason in reasons("experts") + " ".join(each["reason"] for each in tk.report().patches)


def test_the_function_is_replaced_under_each_of_its_names_and_then_put_back():
    def held():
        return {moe.grouped_mm_experts_forward, moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"]}

    (stock,) = held()
    tk.enable()
    (patched,) = held()
    assert patched.__wrapped__ is stock
    tk.disable()
    assert held() == {stock}
    patched(Experts(), *operands())  # as a library that has wrapped it would
    assert calls() == (0, 0)


def test_a_function_that_another_library_has_registered_stays(monkeypatch):
    theirs = moe.batched_mm_experts_forward
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "grouped_mm", theirs)
    tk.enable()
    assert moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"] is theirs


USERS_PATCH = """
    import tuned_kernels as tk
    from transformers.integrations import moe

    stock = [moe.grouped_mm_experts_forward]  # in a list, since a patch replaces every global that holds it
    tk.enable()
    tk.register_patch("mine", "transformers.integrations.moe:grouped_mm_experts_forward", lambda given: lambda: given)
    assert moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"]() is moe.grouped_mm_experts_forward() is stock[0]
    tk.disable()
    assert moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"] is stock[0]
"""


@pytest.mark.integration
def test_a_users_patch_takes_the_place_of_ours():
    run_python(USERS_PATCH)
