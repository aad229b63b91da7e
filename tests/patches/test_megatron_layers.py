"""Megatron's layers one by one. Its stand-ins for CUDA change torch, so all run in one process of their own."""

import copy
import importlib
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import megatron_gpt
from helpers import DEVICE, assert_rounded, exact_embedding_grad, exact_norm, randn, route_small_calls
from megatron_gpt import VOCABULARY, Job
from processes import run_python, run_ranks
from tuned_kernels.state import Routing, current

pytestmark = pytest.mark.xdist_group("megatron_layers")
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def make_norm(**config):
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    return WrappedTorchNorm(config=megatron_gpt.make_config(Job(config=config)), hidden_size=16, eps=0.1).cuda()


def check(tk, op, function, x, *operands, dtype=None, **formula):
    before = tk.report().calls[op]["triton"]
    y = function(x)
    upstream = torch.randn_like(y)
    wide = [each.detach().double().requires_grad_() for each in (x, *operands)]
    exact = exact_norm(op, *wide, **formula).view(y.shape)
    assert (y.dtype, tk.report().calls[op]["triton"]) == (dtype or x.dtype, before + 1)
    results = (y, *torch.autograd.grad(y, (x, *operands), upstream))
    for result, wanted in zip(results, (exact, *torch.autograd.grad(exact, wide, upstream.double())), strict=True):
        assert_rounded(result.detach(), wanted.detach())


@case
def a_norm_has_the_stock_layers_name_and_attributes(tk):
    for normalization in ("RMSNorm", "LayerNorm"):
        ours = make_norm(normalization=normalization)
        tk.disable()
        stock = make_norm(normalization=normalization)
        tk.enable()
        assert type(ours) is not type(stock) and isinstance(ours, type(stock))
        assert repr(ours) == repr(stock) == repr(copy.deepcopy(ours))
        assert vars(stock).keys() <= vars(ours).keys()
        assert vars(stock.weight).items() <= vars(ours.weight).items()
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@case
def an_fp32_residual_stream_is_normalised_into_the_weights_dtype(tk):
    for normalization, op in (("RMSNorm", "rms_norm"), ("LayerNorm", "layer_norm")):
        layer = make_norm(normalization=normalization, fp32_residual_connection=True).bfloat16()
        check(tk, op, layer, randn(3, 2, 16), *layer.parameters(), eps=0.1, dtype=torch.bfloat16)


@case
def a_zero_centred_norm_stays_one_after_disable(tk):
    layer, x = make_norm(layernorm_zero_centered_gamma=True), randn(3, 16)
    assert not layer.weight.any()
    tk.disable()
    check(tk, "rms_norm", layer, x, layer.weight, eps=0.1, zero_centered=True)


@case
def megatrons_l2_norm_divides_by_the_root_of_the_mean_square(tk):
    heads = randn(5, 2, 3, 48)[..., 16:32]
    check(tk, "rms_norm", make_norm(normalization="L2Norm"), heads, eps=0.1)


@case
def the_fused_layer_norm_needs_no_apex(tk):
    from megatron.core.fusions.fused_layer_norm import FusedLayerNorm

    options = {"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True, "persist_layer_norm": True}
    layer = FusedLayerNorm(megatron_gpt.make_config(Job(config=options)), 16).cuda()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    check(tk, "layer_norm", layer, randn(3, 2, 16), layer.weight, layer.bias, zero_centered=True)


def make_gated_delta_net():
    import fla.modules

    if not hasattr(fla.modules, "l2norm"):  # fla 0.6 has moved it, and Megatron has not followed
        sys.modules["fla.modules.l2norm"] = importlib.import_module("fla.modules.norm.l2norm")
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    sizes = ("key_head_dim", 8), ("value_head_dim", 8), ("num_key_heads", 2), ("num_value_heads", 2)
    options = {f"linear_{name}": size for name, size in (*sizes, ("conv_kernel_dim", 2))}
    options |= {"activation_func": torch.nn.functional.silu, "deterministic_mode": True}
    config = megatron_gpt.make_config(Job(config=options))
    config.gdn_kernel_backend = "torch"
    return GatedDeltaNet(
        config,
        GatedDeltaNetSubmodules(in_proj=ColumnParallelLinear, out_norm=WrappedTorchNorm, out_proj=RowParallelLinear),
        layer_number=1,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    ).cuda()


@case
def the_gated_delta_nets_l2_norm_is_ours(tk):
    check(tk, "l2_norm", sys.modules[type(make_gated_delta_net()).__module__].l2norm, randn(1, 5, 2, 8))


@case
def in_batch_invariant_mode_a_row_has_the_same_bits_in_any_batch(tk):
    from megatron.core.transformer.custom_layers import batch_invariant_kernels as mode

    layer, x = make_norm(), randn(64, 16)
    route_small_calls(norm_elements=32 * 16)
    for_transformer_engine = {
        name: mock.Mock() for name, each in vars(mode).items() if "_te_" in name and callable(each)
    }
    try:
        with mock.patch.multiple(mode, **for_transformer_engine), mode.set_batch_invariant_mode(True):
            rows = [layer(x[:count])[0] for count in (1, 64)]
        tk.freeze()
        assert torch.equal(*rows)
        assert (tk.report().calls["rms_norm"], tk.report().tunings) == ({"triton": 2, "torch": 0}, 0)
    finally:
        current().configure(routing=Routing())


def make_embedding(**config):
    job = Job(config=config)
    gpt = megatron_gpt.make_gpt(job)
    model = megatron_gpt.wrap(gpt, job)
    ids = torch.randint(VOCABULARY, (3, 40), device=DEVICE)
    return model, gpt.embedding.word_embeddings, ids, randn(3, 40, 16, dtype=gpt.config.params_dtype, grad=False)


@case
def the_embedding_adds_once_into_main_grad_and_allocates_no_table(tk):
    _model, layer, ids, upstream = make_embedding(bf16=True, params_dtype=torch.bfloat16)
    layer.weight.main_grad.fill_(1)
    for turn in (1, 2):
        looked_up = layer(ids)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            looked_up.backward(upstream)
        assert not {"aten::zeros", "aten::new_zeros", "aten::embedding_backward"} & {e.name for e in profile.events()}
        assert type(looked_up) is torch.Tensor and layer.weight.grad is None
        assert_rounded(layer.weight.main_grad, 1 + turn * exact_embedding_grad(ids, upstream, VOCABULARY))
        tk.freeze()


@case
def a_gradient_hook_on_the_table_still_sees_its_gradient(tk):
    _model, layer, ids, upstream = make_embedding()
    layer.weight.register_hook(lambda grad: 2 * grad)
    layer(ids).backward(upstream)
    assert_rounded(layer.weight.main_grad, 2 * exact_embedding_grad(ids, upstream, VOCABULARY))
    assert tk.report().calls["embedding"]["triton"] == 1


@case
def autograd_grad_gets_the_gradient_and_leaves_main_grad_alone(tk):
    _model, layer, ids, upstream = make_embedding()
    (grad,) = torch.autograd.grad(layer(ids), layer.weight, upstream)
    assert_rounded(grad, exact_embedding_grad(ids, upstream, VOCABULARY))
    assert not layer.weight.main_grad.any()


@case
def a_gradient_from_autograd_grad_can_be_differentiated(tk):
    _model, layer, ids, upstream = make_embedding()
    (grad,) = torch.autograd.grad(layer(ids), layer.weight, upstream.requires_grad_(), create_graph=True)
    probe = torch.randn_like(grad)
    torch.testing.assert_close(torch.autograd.grad(grad, upstream, probe)[0], probe[ids])


@case
def in_deterministic_mode_a_negative_id_counts_from_the_end(tk):
    _model, layer, ids, upstream = make_embedding(deterministic_mode=True)
    for turn in (1, 2):
        looked_up = layer(ids - VOCABULARY)
        looked_up.backward(upstream)
        assert torch.equal(looked_up, layer.weight[ids])
        assert_rounded(layer.weight.main_grad, turn * exact_embedding_grad(ids, upstream, VOCABULARY))
        layer.weight.register_hook(lambda grad: grad)  # the second gradient is a dense one


@case
def a_position_table_follows_a_padding_idx_that_is_set_later(tk):
    job = Job(positions="learned_absolute")
    gpt = megatron_gpt.make_gpt(job)
    _model, table = megatron_gpt.wrap(gpt, job), gpt.embedding.position_embeddings
    table.padding_idx = 1
    table(torch.arange(3, device=DEVICE)).sum().backward()
    assert table.weight.main_grad[:3, 0].tolist() == [1, 0, 1]


@case
def a_small_dense_gradient_of_a_position_table_is_left_to_pytorch(tk):
    table = megatron_gpt.make_gpt(Job(positions="learned_absolute")).embedding.position_embeddings
    route_small_calls()
    table(torch.arange(3, device=DEVICE))
    current().configure(routing=Routing())
    assert tk.report().calls["embedding"] == {"triton": 0, "torch": 1}


@case
def without_megatrons_ddp_the_gradient_is_dense(tk):
    layer = megatron_gpt.make_gpt(Job()).embedding.word_embeddings
    ids, upstream = torch.randint(VOCABULARY, (3, 40), device=DEVICE), randn(3, 40, 16, grad=False)
    layer(ids).backward(upstream)
    assert_rounded(layer.weight.grad, exact_embedding_grad(ids, upstream, VOCABULARY))
    assert tk.report().calls["embedding"]["triton"] == 1
    with torch.no_grad():
        looked_up = layer(ids)
    assert type(looked_up) is torch.Tensor and torch.equal(looked_up, layer.weight[ids])


@case
def every_seam_is_found_and_transformer_engine_is_reported(tk):
    make_gated_delta_net()
    importlib.import_module("megatron.core.models.gpt")
    for patch in tk.report().patches:
        if patch["name"].startswith(("megatron.cuda_graphs", "megatron.activation.triton")):  # imported on demand
            importlib.import_module(patch["target"].partition(":")[0])
    report = tk.report()
    left = {each["name"]: each["reason"] for each in report.patches if each["state"] != "applied"}
    left = {name: reason for name, reason in left.items() if name.startswith("megatron")}
    assert list(left) == ["megatron.transformer_engine"] and report.warnings == []
    assert "Transformer Engine's modules keep their own norms" in left["megatron.transformer_engine"]


@pytest.fixture(scope="module")
def failures():
    return run_ranks(megatron_gpt.run_cases, 1, __name__)[0]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.integration
def test_that(failures, name):
    assert name not in failures, failures[name]


def reuse_the_ids(rank, join):
    megatron_gpt.enter(join)
    import tuned_kernels as tk

    gradients = []
    for switch in (tk.disable, tk.enable):
        switch()
        job = Job(tensor=2)
        gpt = megatron_gpt.make_gpt(job)
        _model, layer = megatron_gpt.wrap(gpt, job), gpt.embedding.word_embeddings
        ids, _, _ = megatron_gpt.batch(8, seed=0)
        looked_up = layer(ids)
        ids.zero_()
        looked_up.sum().backward()
        gradients.append(layer.weight.main_grad.tolist())
    return gradients


def test_a_sharded_embedding_lets_its_ids_be_overwritten_before_the_backward():
    for stock, ours in run_ranks(reuse_the_ids, 2, on_cpu=True):
        assert ours == stock


@pytest.mark.integration
def test_a_release_whose_gated_delta_net_has_other_methods_gives_no_warning_under_strict():
    source = """
        import sys, megatron.core.ssm.gated_delta_net as home, tuned_kernels as tk
        for base in home.GatedDeltaNet.__mro__:
            for name in [name for name in vars(base) if "gated_norm" in name]:
                delattr(base, name)
        tk.enable(strict=True)
        print(tk.report().warnings)
    """
    assert run_python(source).stdout == "[]\n"


@pytest.mark.integration
@pytest.mark.parametrize("strict", [False, True])
def test_a_seam_that_has_moved_is_named_and_the_rest_still_apply(tmp_path, strict):
    (installed,) = importlib.util.find_spec("megatron").submodule_search_locations
    shutil.copytree(Path(installed, "core"), tmp_path / "megatron/core", ignore=shutil.ignore_patterns("*.so"))
    with (tmp_path / "megatron/core/__init__.py").open("a") as file:
        file.write("\ndel tensor_parallel.layers.VocabParallelEmbedding")
    source = """
        import torch, megatron.core.models.gpt, tuned_kernels
        print({each["name"]: each["state"] for each in tuned_kernels.report().patches}["megatron.norm"])
    """
    done = run_python(source, cwd=tmp_path, status=int(strict), TUNED_KERNELS=1, TUNED_KERNELS_STRICT=strict)
    assert "patch megatron.embedding on megatron.core.tensor_parallel.layers" in done.stderr
    assert done.stdout == ("" if strict else "applied\n")
