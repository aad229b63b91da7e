"""The ops under the rest of PyTorch: compilation, checkpointing, transforms, threads."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import tuned_kernels as tk
from helpers import DEVICE, exact_norm, randn, rig_timings
from tuned_kernels import ops

IDS = [[1, 5, 5], [0, 2, 1]]
close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4, check_dtype=False)


def block(
    table,
    weight,
    call=lambda op, *operands, **options: getattr(ops, op)(*operands, **options),
    look_up=ops.embedding,
    ids=None,
):
    """Every op, one after another."""
    x = look_up(torch.tensor(IDS, device=table.device) if ids is None else ids, table)
    y, total = call("add_layer_norm", call("rms_norm", x, weight, zero_centered=True), x, weight, weight)
    y = call("gated_rms_norm", y, total, weight, group_size=8)
    return call("l2_norm", call("gated_rms_norm", y, x, weight, gate_first=True, activation="sigmoid")) * x


def exact_block(table, weight, ids=None):
    return block(
        table.double(), weight.double(), functools.partial(exact_norm, total_dtype=torch.float64), F.embedding, ids
    )


def gradients(function, *operands):
    return torch.autograd.grad(function(*operands).sum(), operands)


@pytest.fixture
def operands():
    return randn(6, 16), randn(16)


def test_a_full_graph_with_dynamic_token_counts_is_compiled_once_across_the_freeze(operands, few_candidates):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (3, 7, 11, 2):
        ids = torch.randint(6, (tokens,), device=DEVICE)
        close(
            gradients(functools.partial(compiled, ids=ids), *operands),
            gradients(functools.partial(exact_block, ids=ids), *operands),
        )
        block(*operands)
        tk.step()
        tk.freeze()
    assert counter.frame_count == 1
    assert any("torch.compile" in each["reason"] for each in tk.report().fallbacks)


@pytest.mark.parametrize("mode", ["eager", "compiled", "float64", "meta"])
def test_outputs_for_transposed_heads_can_be_viewed_whoever_computes_them(mode):
    def flattened(x):
        return [each.view(-1) for each in (ops.l2_norm(x), *ops.add_layer_norm(x, x), ops.gated_rms_norm(x, x))]

    x = randn(2, 5, 3, 16).to({"float64": torch.float64, "meta": "meta"}.get(mode, DEVICE)).transpose(1, 2)
    function = torch.compile(flattened, backend="aot_eager", fullgraph=True) if mode == "compiled" else flattened
    assert [each.shape for each in function(x)] == [(480,)] * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_across_a_freeze_that_changes_the_configs(
    reentrant, operands, few_candidates, monkeypatch
):
    rig_timings(1, monkeypatch.setattr)
    block(*operands)
    loss = checkpoint(block, *operands, use_reentrant=reentrant).sum()
    before = tk.report().configs
    tk.freeze()
    loss.backward()
    assert tk.report().configs != before
    assert tk.report().calls["rms_norm"] == {"triton": 3, "torch": 0}
    close(tuple(each.grad for each in operands), gradients(exact_block, *operands))


def test_double_backward_matches_float64(operands):
    def penalty(function):
        return lambda *given: sum(
            each.square().sum() for each in torch.autograd.grad(function(*given).sum(), given, create_graph=True)
        )

    close(gradients(penalty(block), *operands), gradients(penalty(exact_block), *operands), rtol=2e-3, atol=2e-3)
    assert tk.report().calls["rms_norm"]["triton"] == 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda function, table, weight: torch.func.jacrev(function, (0, 1))(table, weight),
        lambda function, table, weight: torch.func.jvp(function, (table, weight), (table.cos(), weight.cos())),
        lambda function, table, weight: torch.func.vmap(function, (None, 0))(table, torch.stack([weight, -weight])),
        lambda function, table, weight: torch.autograd.functional.jacobian(function, (table, weight), vectorize=True),
    ],
    ids=["jacrev", "jvp", "vmap", "batched gradients"],
)
def test_transforms_match_float64(transform, operands):
    close(transform(block, *operands), transform(exact_block, *operands))


def test_forward_mode_keeps_its_tangent():
    x, tangent = randn(3, 8, grad=False), randn(3, 8, grad=False)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(ops.rms_norm(forward_ad.make_dual(x, tangent))).tangent
    close(result, torch.func.jvp(functools.partial(exact_norm, "rms_norm"), (x.double(),), (tangent.double(),))[1])


def test_a_traced_graph_holds_the_formula():
    graph, x = make_fx(lambda x: ops.rms_norm(x))(randn(3, 8, grad=False)), randn(3, 8)
    close(graph(x), exact_norm("rms_norm", x.double()))


def test_meta_and_fake_tensors_give_shapes_and_launch_nothing(launches):
    assert block(torch.empty(6, 16, device="meta"), torch.empty(16, device="meta")).shape == (2, 3, 16)
    with FakeTensorMode():
        assert gradients(block, randn(6, 16), randn(16))[0].shape == (6, 16)
    assert not launches


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast(DEVICE)],
    ids=["no_grad", "inference_mode", "autocast"],
)
def test_modes_change_neither_values_nor_dtypes(mode, operands):
    expected = block(*operands)
    with mode():
        assert torch.equal(block(*operands), expected)
    assert tk.report().calls["rms_norm"] == {"triton": 2, "torch": 0}


def test_threads_that_meet_new_keys_at_once_agree(operands):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: gradients(block, *operands), range(4)))
    for result in results:
        close(result, gradients(exact_block, *operands))


@pytest.mark.parametrize("free", ["storage", "data"])
def test_a_weight_may_be_freed_after_forward_and_gathered_again(free):
    x, weight = randn(4, 16), torch.nn.Parameter(randn(16))
    values, expected = weight.detach().clone(), gradients(ops.rms_norm, x, weight)
    loss = ops.rms_norm(x, weight).sum()
    weight.data.fill_(torch.nan)
    if free == "storage":  # as FSDP does
        weight.untyped_storage().resize_(0)
        _occupant = torch.full((16,), torch.nan, device=DEVICE)
        weight.untyped_storage().resize_(64)
        weight.data.copy_(values)
    else:  # as ZeRO-3 does
        weight.data = values
    assert all(map(torch.equal, torch.autograd.grad(loss, (x, weight)), expected))


def test_a_gradient_of_zeros_that_has_no_memory_is_not_launched_on(operands):
    for result in (ops.rms_norm(*operands), ops.embedding(torch.tensor(IDS, device=DEVICE), operands[0])):
        assert not torch.autograd.grad(result.sgn().sum(), operands[0])[0].any()
