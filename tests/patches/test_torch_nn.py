import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, assert_rounded, draw_bags, exact_bags, randn, route_small_calls
from tuned_kernels.ops.bags import call as bag_call
from tuned_kernels.ops.bags import groups as bag_groups
from tuned_kernels.ops.bags.batches import Bags
from tuned_kernels.ops.norms import call as norm_call

LAYERS = {"rms_norm": nn.RMSNorm, "layer_norm": nn.LayerNorm}


def randomized(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer.to(DEVICE)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("op", LAYERS)
def test_a_patched_norm_returns_the_stock_dtype_and_float64s_values(op, autocast):
    compared = 0
    for x_dtype, weight_dtype in itertools.product(FLOATS[:2], repeat=2):
        layer, x = randomized(LAYERS[op](48, eps=1e-3)).to(weight_dtype), randn(5, 48, dtype=x_dtype)
        exact = copy.deepcopy(layer).double()(x.double())
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            try:
                dtype = layer(x).dtype
            except RuntimeError:
                continue  # stock refuses this mix
            tk.enable()
            y = layer(x)
            tk.disable()
        assert (y.dtype, tk.report().calls[op]) == (dtype, {"triton": 1, "torch": 0})
        assert_rounded(y, exact)
        compared += 1
    assert compared >= 2


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norms_default_eps_is_torchs(dtype):
    layer, x = nn.RMSNorm(16, elementwise_affine=False), 1e-3 * randn(3, 16, dtype=dtype)
    expected = layer(x)
    tk.enable()
    torch.testing.assert_close(layer(x), expected)
    assert tk.report().calls["rms_norm"]["triton"] == 1


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: nn.Embedding(9, 8, max_norm=1.0), "embedding"),
        (lambda: nn.Embedding(9, 8, sparse=True), "embedding"),
        (lambda: nn.Embedding(9, 8, scale_grad_by_freq=True), "embedding"),
        (lambda: nn.Embedding(9, 8, dtype=torch.float64), "embedding"),
        (lambda: nn.EmbeddingBag(9, 8, mode="max"), "embedding_bag"),
        (lambda: nn.EmbeddingBag(9, 8, max_norm=1.0), "embedding_bag"),
        (lambda: nn.EmbeddingBag(9, 8, sparse=True), "embedding_bag"),
        (lambda: nn.EmbeddingBag(9, 8, scale_grad_by_freq=True), "embedding_bag"),
        (lambda: nn.EmbeddingBag(9, 8, dtype=torch.float64), "embedding_bag"),
        (lambda: nn.LayerNorm((3, 8)), "layer_norm"),
        (lambda: nn.RMSNorm(8, dtype=torch.float64), "rms_norm"),
    ],
)
def test_an_unsupported_layer_runs_its_stock_forward_and_is_counted(make, op):
    stock = randomized(make())
    layer = copy.deepcopy(stock)
    x = torch.tensor([[1, 1, 4]], device=DEVICE) if "embedding" in op else randn(2, 3, 8, dtype=stock.weight.dtype)
    stock(x).sin().sum().backward()
    tk.enable()
    layer(x).sin().sum().backward()
    torch.testing.assert_close(layer.weight.grad, stock.weight.grad, rtol=0, atol=0)
    assert tk.report().calls[op] == {"triton": 0, "torch": 1}


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("op", LAYERS)
def test_a_wrong_width_is_the_stock_error_before_any_launch(op, affine, launches):
    tk.enable()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        LAYERS[op](128, elementwise_affine=affine, device=DEVICE)(randn(2, 64))
    assert not launches


def test_patch_undo_and_patch_again_bring_the_very_same_objects_back():
    classes = (nn.RMSNorm, nn.LayerNorm, nn.Embedding, nn.EmbeddingBag)
    before, init = [dict(vars(each)) for each in classes], torch.distributed.init_process_group
    layer = nn.LayerNorm(8, device=DEVICE)
    for _ in range(2):
        tk.enable()
        tk.enable()
        layer(input=randn(2, 8))
        assert type(layer) is nn.LayerNorm is classes[1]
        tk.disable()
        layer(randn(2, 8))
        assert tk.report().calls["layer_norm"] == {"triton": 1, "torch": 0}
        assert [dict(vars(each)) for each in classes] == before
        assert torch.distributed.init_process_group is init


def test_include_and_exclude_choose_patches_and_the_report_says_why():
    tk.enable(include="torch.*", exclude=["*.embedding"])
    patches = {patch["name"]: (patch["state"], patch["reason"]) for patch in tk.report().patches}
    assert patches["torch.rms_norm"] == ("applied", "")
    assert patches["torch.embedding"] == ("skipped", "matched by the setting exclude")
    assert "torch.embedding" in str(tk.report())


def test_a_third_party_cannot_take_a_built_in_target():
    with pytest.raises(ValueError, match=r"torch\.layer_norm"):
        tk.register_patch("mine", "torch.nn.modules.normalization:LayerNorm.forward", lambda original: original)


def small_model(module=nn):
    torch.manual_seed(0)
    return randomized(
        nn.Sequential(module.Embedding(9, 8, padding_idx=-1), module.RMSNorm(8), module.LayerNorm(8, bias=False))
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, ids: copy.deepcopy(model),
        lambda model, ids: pickle.loads(pickle.dumps(model)),
        lambda model, ids: torch.jit.script(model),
        lambda model, ids: torch.jit.load(io.BytesIO(torch.jit.trace(model, ids).save_to_buffer())),
        lambda model, ids: torch.fx.symbolic_trace(model),
        lambda model, ids: torch.export.export(model, (ids,)).module(),
    ],
    ids=["deepcopy", "pickle", "script", "trace", "fx", "export"],
)
@pytest.mark.parametrize("module", [nn, tk.nn], ids=["patched", "ours"])
def test_a_model_can_be_copied_and_converted(convert, module):
    model, ids = small_model(module), torch.tensor([1, 8, 3], device=DEVICE)
    expected = model(ids)
    tk.enable()
    converted = convert(model, ids.flip(0))
    torch.testing.assert_close(converted(ids), expected)


def test_our_own_layers_take_torchs_state_dict_and_need_no_enable():
    stock, ours, ids = small_model(), small_model(tk.nn), torch.tensor([[1, 8, 3, 1]], device=DEVICE)
    ours.load_state_dict(stock.state_dict())
    grads = [torch.autograd.grad(model(ids).sin().sum(), list(model.parameters())) for model in (ours, stock)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    assert [tk.report().calls[op]["triton"] for op in ("embedding", "rms_norm", "layer_norm")] == [1, 1, 1]
    torch.testing.assert_close(ours.double()(ids), stock.double()(ids))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_patched_bag_takes_the_layers_options_and_matches_float64(mode):
    options = {"mode": mode, "padding_idx": -1, "include_last_offset": True}
    layer, (ids, offsets) = nn.EmbeddingBag(3, 8, device=DEVICE, **options), draw_bags(3, [4, 0, 9, 0])
    weights = randn(13, grad=False) if mode == "sum" else None
    wide = randomized(layer).weight.detach().double().requires_grad_()
    tk.enable()
    pooled = layer(input=ids, offsets=offsets, per_sample_weights=weights)
    exact = exact_bags(ids, wide, offsets, per_sample_weights=weights, **options)
    (pooled.sum() + exact.sum()).backward()
    assert_rounded(pooled.detach(), exact.detach())
    assert_rounded(layer.weight.grad, wide.grad)
    assert tk.report().calls["embedding_bag"] == {"triton": 1, "torch": 0}


def test_a_small_batch_of_bags_stays_with_pytorch_and_its_keys_are_met(launches):
    layer, ids = nn.EmbeddingBag(9, 8, device=DEVICE), torch.randint(9, (2**10, 2**5), device=DEVICE)
    expected = layer(ids)
    tk.enable()
    route_small_calls()
    assert torch.equal(layer(ids), expected)
    assert "too small" in tk.report().fallbacks[0]["reason"]
    assert ([each["key"]["kernel"] for each in tk.report().configs], launches) == (["bag_forward", "bag_backward"], [])


@pytest.mark.parametrize(
    ("op", "width", "fewest_rows"),
    [("layer_norm", 4, 32), ("layer_norm", 16, 6), ("layer_norm", 32, 2), ("rms_norm", 16, 4)],
)
def test_a_narrow_layer_norm_is_small_for_longer(op, width, fewest_rows, monkeypatch):
    limits = {"_FEWEST_ELEMENTS": 64, "_FEWEST_WORK": 96 * 16, "_MOST_SMALL_ELEMENTS": 128, "_WIDEST_HEAD": 0}
    for name, size in limits.items():
        monkeypatch.setattr(norm_call, name, size)
    tk.enable()
    route_small_calls()
    layer = LAYERS[op](width, device=DEVICE)
    for rows, on_kernel in ((fewest_rows - 1, 0), (fewest_rows, 1)):
        layer(randn(rows, width))
        assert tk.report().calls[op] == {"triton": on_kernel, "torch": 1}


def test_bad_arguments_to_a_bag_get_the_stock_error(launches):
    tk.enable()
    with pytest.raises(ValueError, match="offsets has to be a 1D Tensor"):
        nn.EmbeddingBag(9, 8, device=DEVICE)(torch.tensor([1], device=DEVICE))
    assert not launches


def test_a_gpus_stock_layer_puts_every_id_in_a_bag_and_so_can_the_kernels():
    table, ids = torch.eye(4, device=DEVICE), torch.arange(4, device=DEVICE)
    (group,) = bag_groups.split("embedding_bag", [table], [True], ids.dtype, "sum", None)
    batches = [Bags(ids, ids[1:], 2, stretched=True)]
    assert group.fallback_reason([table], batches) is None
    (pooled,), listing = bag_call.pool(group, [table], batches)
    assert (pooled.tolist(), listing.owners.tolist()) == ([[1, 1, 0, 0], [0, 0, 1, 1]], [0, 0, 1, 1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda layer, ids: torch.jit.script(layer),
        lambda layer, ids: torch.jit.trace(layer, ids),
        lambda layer, ids: torch.export.export(layer, (ids,)).module(),
        lambda layer, ids: torch.compile(layer, backend="eager", fullgraph=True),
    ],
    ids=["script", "trace", "export", "compile"],
)
def test_a_patched_bag_can_be_converted(convert):
    layer, ids = nn.EmbeddingBag(9, 8, device=DEVICE), torch.tensor([[1, 8], [3, 3]], device=DEVICE)
    expected = layer(ids)
    tk.enable()
    torch.testing.assert_close(convert(layer, ids.flip(0))(ids), expected)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_compiled_code_may_build_a_norm_itself(kind):
    def normalize(x):
        return kind(8, elementwise_affine=False)(x)

    expected = normalize(x := torch.randn(2, 8, device=DEVICE))
    tk.enable()
    torch.testing.assert_close(torch.compile(normalize, backend="eager", fullgraph=True)(x), expected)
    assert ["torch.compile" in each["reason"] for each in tk.report().fallbacks] == [True]
