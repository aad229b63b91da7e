import copy
import functools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import tuned_kernels as tk
from helpers import (
    DEVICE,
    assert_rounded,
    check_tables,
    draw_bags,
    exact_adagrad_,
    exact_bags,
    kernel_names,
    rig_timings,
    widened,
)
from tuned_kernels.runtime import device, torch_internals
from tuned_kernels.state import current
from tuned_kernels.tuning import families

SHAPES = [(5, 16), (30, 6)]
OPTIMIZERS = [None, "sgd", "rowwise_adagrad"]


def make(shapes=SHAPES, **options):
    return tk.nn.EmbeddingTables(shapes, **{"lr": 0.5} | options).to(DEVICE)


def draw(layer, lengths=(3, 0, 4)):
    """A batch for each table, each with one more bag than the last."""
    return [draw_bags(len(table), [*lengths, *[1] * index]) for index, table in enumerate(layer.weights)]


def pool(layer, batches):
    return layer(*zip(*batches, strict=True))


def sine_loss(batches, layer):
    return sum(each.sin().sum() for each in pool(layer, batches))


def snapshot(layer):
    return copy.deepcopy(layer.state_dict())


def assert_unchanged(layer, before):
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_twenty_steps_of_sgd_match_torchs_bags_and_optimizer_as_the_rate_changes():
    layer = make(mode="mean", optimizer="sgd")
    stock = [torch.nn.EmbeddingBag.from_pretrained(table.detach().clone(), freeze=False) for table in layer.weights]
    optimizer = torch.optim.SGD([bag.weight for bag in stock])
    for step in range(20):
        layer.lr = optimizer.param_groups[0]["lr"] = 1 / (2 + step)
        batches = draw(layer)
        optimizer.zero_grad()
        for outputs in (pool(layer, batches), [bag(*batch) for bag, batch in zip(stock, batches, strict=True)]):
            sum(each.sin().sum() for each in outputs).backward()
        optimizer.step()
    torch.testing.assert_close(list(layer.weights), [bag.weight for bag in stock])
    assert tk.report().calls["embedding_tables"] == {"triton": 20, "torch": 0}


def exact_step_(layer, wide, states, loss):
    """Row-wise Adagrad on float64 copies of the tables. `loss` is a function of the layer."""

    def exact_layer(ids, offsets):
        return [exact_bags(*each, layer.mode) for each in zip(ids, wide, offsets, strict=True)]

    grads = torch.autograd.grad(loss(exact_layer), wide, materialize_grads=True)
    for table, state, grad in zip(wide, states, grads, strict=True):
        table.detach().sub_(layer.lr * exact_adagrad_(state, grad, layer.eps))


def assert_matches(layer, wide, states):
    for result, exact in zip((*layer.weights, *layer.buffers()), (*wide, *states), strict=True):
        assert_rounded(result.detach(), exact.detach(), slack=1e-4)


def test_twenty_steps_of_rowwise_adagrad_match_float64():
    layer = make(optimizer="rowwise_adagrad", lr=0.1, eps=0.01)
    wide, states = widened(layer)
    for _ in range(20):
        loss = functools.partial(sine_loss, draw(layer))
        loss(layer).backward()
        exact_step_(layer, wide, states, loss)
    assert_matches(layer, wide, states)
    assert tk.report().calls["embedding_tables"] == {"triton": 20, "torch": 0}


@settings(max_examples=12)
@given(
    tables=st.lists(
        st.tuples(
            st.sampled_from([1, 3, 4, 50]),
            st.sampled_from([1, 6, 16, 20, 129, 260]),
            st.lists(st.sampled_from([0, 1, 2, 7]), max_size=8),
            st.sampled_from([torch.int32, torch.int64]),
        ),
        max_size=3,
    ),
    mode=st.sampled_from(["sum", "mean"]),
    optimizer=st.sampled_from(OPTIMIZERS),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_any_tables_and_batches_match_float64(tables, mode, optimizer, dtype):
    torch.manual_seed(len(tables))
    tables = [
        *tables,
        (7, 8, [2], torch.int64),
        *([(2, 300, [1], torch.int64)] * any(each[1] > 256 for each in tables)),
    ]
    layer = make([each[:2] for each in tables], mode=mode, optimizer=optimizer).to(dtype)
    check_tables(layer, [draw_bags(rows, lengths, ids_dtype) for rows, _, lengths, ids_dtype in tables])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("last_width", [1, 2, 3, 4])
def test_the_gradients_may_be_slices_of_one_of_any_width(size, last_width):
    layer, ids = make([(2, 16), (2, 16), (2, 6), (2, last_width)]), torch.arange(size, device=DEVICE)[:, None]
    joined = torch.cat(layer([ids] * 4, [None] * 4), 1)
    upstream = torch.randn_like(joined)
    joined.backward(upstream)
    assert torch.equal(torch.cat([table.grad[:size] for table in layer.weights], 1), upstream)
    assert tk.report().calls["embedding_tables"] == {"triton": 1, "torch": 0}


def test_bags_of_one_size_and_runs_that_span_several_levels_are_updated_once(launches):
    layer = make([(2, 8), (9, 4)], optimizer="rowwise_adagrad")
    check_tables(
        layer, [(torch.randint(2, (700 if DEVICE == "cuda" else 70, 4), device=DEVICE), None), draw_bags(9, [1])]
    )
    assert kernel_names(launches).count("sum_table_runs") > 2


def test_the_launches_do_not_grow_with_the_tables(launches):
    names = []
    for count in (2, 34):
        layer = make([(3, 4 + 28 * (index % 2)) for index in range(count)], optimizer="sgd")
        check_tables(layer, [draw_bags(3, [1, 1]) for _ in range(count)])
        names.append(kernel_names(launches))
        launches.clear()
    assert names == [["list_ids", "pool_bags", "line_up", "sum_table_runs"]] * 2


@pytest.mark.xdist_group("large")
def test_int32_ids_reach_rows_past_two_to_the_31_elements():
    layer = make([(8, 256)] * 2, optimizer="sgd").bfloat16()
    layer.weights[0] = torch.empty(2**23 + 8, 256, dtype=torch.bfloat16, device=DEVICE)  # a CPU maps only what is used
    for table in layer.weights:
        table.detach()[-1] = 3
    ids = [torch.tensor([[len(table) - 1]], dtype=torch.int32, device=DEVICE) for table in layer.weights]
    weights = torch.ones(1, 1, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    tk.ops.embedding_bag(ids[0], layer.weights[0].detach(), mode="sum", per_sample_weights=weights).sum().backward()
    pooled = torch.cat(layer(ids, [None, None]))
    pooled.sum().backward()
    updated = torch.stack([table[-1] for table in layer.weights])
    assert [each.unique().tolist() for each in (weights.grad, pooled, updated)] == [[768], [3], [2.5]]
    assert not tk.report().fallbacks


def test_a_wide_table_leaves_the_narrow_ones_key_as_it_is():
    keys = []
    for shapes in (SHAPES, [*SHAPES, (3, 1024)]):
        layer = make(shapes)
        with torch.no_grad():
            pool(layer, draw(layer, [1]))
        keys.append([each["key"]["widths"] for each in tk.report().configs])
    assert keys == [[(14, 16)], [(14, 16), (1024,)]]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_unused_and_frozen_tables_are_left_alone(optimizer):
    layer = make([(4, 8)] * 3, optimizer=optimizer)
    layer.weights[0].requires_grad_(False)
    before = snapshot(layer)
    frozen, _, used = pool(layer, draw(layer))
    (frozen.sum() + used.sum()).backward()
    changed = {name for name, value in layer.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {name for name in before if optimizer and name.endswith("2")}
    assert [table.grad is not None for table in layer.weights] == [False, False, optimizer is None]
    assert not frozen.requires_grad


@pytest.mark.parametrize("lengths", [[], [0, 0], [2, 1]])
def test_any_batch_reaches_the_same_tables_as_ddp_needs_and_its_output_can_be_written(lengths):
    layer, reached = make(), []
    for index, table in enumerate(layer.weights):
        table.register_hook(lambda _, index=index: reached.append(index))
    pool(layer, [draw_bags(5, lengths)] * 2)[1].add_(1).sum().backward()
    assert sorted(reached) == [0, 1]
    assert layer.weights[0].grad is None
    assert layer.weights[1].grad.sum() == 6 * sum(lengths)


def test_a_traced_layer_takes_another_batch():
    layer = make()
    first, second = (tuple(zip(*draw(layer, lengths), strict=True)) for lengths in ((3, 0, 4), (1, 2, 3, 4, 5)))
    torch.testing.assert_close(torch.jit.trace(layer, first, check_trace=False, strict=False)(*second), layer(*second))


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_tables_used_twice_take_one_step_from_the_sum_and_backward_sees_the_old_rows(reentrant):
    layer = make(mode="mean", optimizer="rowwise_adagrad")
    first, second = draw(layer), draw(layer, [2, 2])
    gains = [torch.ones((), device=DEVICE, requires_grad=True) for _ in range(2)]

    def loss(layer, gain, wrap=lambda tower, gain: tower(gain)):
        both = wrap(lambda gain: sum((gain * each).sin().sum() for each in pool(layer, first)), gain)
        return both * wrap(lambda gain: (gain * pool(layer, second)[1]).cos().sum(), gain)

    wide, states = widened(layer)
    exact_layer = copy.deepcopy(layer).requires_grad_(False).double()
    loss(exact_layer, gains[0]).backward()
    exact_step_(layer, wide, states, lambda layer: loss(layer, 1.0))
    wrap = [] if reentrant is None else [lambda tower, gain: checkpoint(tower, gain, use_reentrant=reentrant)]
    loss(layer, gains[1], *wrap).backward()
    assert_matches(layer, wide, states)
    torch.testing.assert_close(gains[1].grad, gains[0].grad, rtol=1e-4, atol=1e-4)
    assert [each["reason"] for each in tk.report().fallbacks] == ["float64 has no kernel"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_backward_of_a_kept_graph_is_one_step(reentrant):
    layer = make([(2, 4)], optimizer="sgd")
    before, ids = snapshot(layer)["weights.0"], torch.ones(1, 1, dtype=torch.int64, device=DEVICE)
    gain = torch.ones((), device=DEVICE, requires_grad=True)
    loss = checkpoint(lambda gain: gain + layer([ids], [None])[0].sum(), gain, use_reentrant=reentrant)
    for _ in range(2):
        loss.backward(retain_graph=True)
    torch.testing.assert_close(before - layer.weights[0], torch.tensor([[0.0] * 4, [1.0] * 4], device=DEVICE))


def test_a_backward_that_fails_or_does_not_reach_the_tables_updates_nothing():
    layer, other = make(optimizer="sgd"), torch.ones((), device=DEVICE, requires_grad=True)
    before, early = snapshot(layer), other * 2
    early.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (pool(layer, draw(layer))[0].sum() + early).backward()
    torch.autograd.grad(pool(layer, draw(layer))[0].sum() * other, other)
    assert_unchanged(layer, before)
    check_tables(layer, draw(layer))


def test_a_backward_that_fails_at_its_very_end_leaves_no_update_for_the_next():
    layer, early = make(optimizer="sgd"), torch.ones((), device=DEVICE, requires_grad=True) * 2
    early.register_hook(lambda grad: torch_internals.after_backward(lambda: 1 / 0))  # where DDP ends its reduction
    with pytest.raises(ZeroDivisionError):
        (pool(layer, draw(layer))[0].sum() + early).backward()
    check_tables(layer, draw(layer))


def test_the_update_is_a_write_that_autograd_sees_and_ids_may_be_reused_before_it():
    layer = make([(3, 4)], optimizer="sgd")
    before, ids = snapshot(layer)["weights.0"], torch.ones(1, 1, dtype=torch.int64, device=DEVICE)
    stale, (pooled,) = layer.weights[0].square().sum(), layer([ids], [None])
    ids.fill_(99)
    pooled.sum().backward()
    assert (layer.weights[0] != before).any(1).tolist() == [False, True, False]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("reason", ["float64", "tensors are on"])
def test_tables_that_no_kernel_takes_train_in_pytorch(reason, optimizer, monkeypatch):
    layer = make(mode="mean", optimizer=optimizer).to(torch.float64 if reason == "float64" else torch.float32)
    if reason != "float64":
        monkeypatch.setattr(device, "has_kernels", lambda place: False)
    for batches in (draw(layer), draw(layer, [0]), draw(layer, [])):
        check_tables(layer, batches, kernels=False)
    assert reason in tk.report().fallbacks[0]["reason"]


def test_a_table_that_is_listed_twice_gets_both_updates():
    layer = make([(2, 4)] * 2, optimizer="sgd")
    layer.weights[1] = layer.weights[0]
    before, ids = snapshot(layer)["weights.0"], torch.ones(1, 1, dtype=torch.int64, device=DEVICE)
    sum(layer([ids, ids], [None, None])).sum().backward()
    torch.testing.assert_close(before[1] - 1, layer.weights[0][1])


def test_copies_casts_and_checkpoints_carry_the_state_in_fp32():
    layer = make(optimizer="rowwise_adagrad")
    check_tables(layer, draw(layer))
    before, restored = snapshot(layer), make(optimizer="rowwise_adagrad")
    restored.load_state_dict(before)
    assert list(before) == ["weights.0", "weights.1", "state.0", "state.1", "fused._extra_state"]
    for twin in (restored, copy.deepcopy(layer).bfloat16(), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(list(twin.buffers()), list(layer.buffers()), rtol=0, atol=0)
        check_tables(twin, draw(twin))
    assert_unchanged(layer, before)


def test_a_16_bit_checkpoint_that_is_assigned_to_a_meta_layer_gets_an_fp32_state():
    saved = {name: value.bfloat16() for name, value in make(optimizer="rowwise_adagrad").state_dict().items()}
    with torch.device("meta"):
        layer = tk.nn.EmbeddingTables(SHAPES, optimizer="rowwise_adagrad")
    layer.load_state_dict(saved, assign=True)
    assert {state.dtype for state in layer.buffers()} == {torch.float32}
    check_tables(layer, draw(layer))


@pytest.mark.parametrize("optimizer", [None, "sgd"])
def test_a_compiled_step_trains_as_the_eager_one(optimizer):
    def step(layer):
        loss = sum(each.sin().sum() for each in layer(ids, offsets))
        if optimizer:  # which cannot be one graph in any case
            loss.backward()
        return loss

    layer = make(optimizer=optimizer)
    twin, (ids, offsets) = copy.deepcopy(layer), zip(*draw(layer), strict=True)
    losses = [step(layer), torch.compile(step, backend="aot_eager", fullgraph=not optimizer)(twin)]
    if not optimizer:
        torch.autograd.backward(losses)
    torch.testing.assert_close(*([(table, table.grad) for table in each.weights] for each in (layer, twin)))
    assert tk.report().calls["embedding_tables"] == {"triton": 1 + bool(optimizer), "torch": int(not optimizer)}


def test_the_freeze_tunes_and_saves_the_keys_and_no_batch_is_a_new_one(tmp_path, few_candidates, monkeypatch):
    def train():
        tk.enable(table=tmp_path / "table.json", strict=True)
        layer = make(mode="mean", optimizer="rowwise_adagrad")
        check_tables(layer, draw(layer))
        weights = torch.ones(1, 2, device=DEVICE, requires_grad=True)
        tk.ops.embedding_bag(draw_bags(5, [2])[0][None], layer.weights[0], mode="sum", per_sample_weights=weights)
        before = snapshot(layer)
        tk.freeze()
        assert_unchanged(layer, before)
        assert all(slot.config == families.candidates(*place)[1] for place, slot in current().tuner.slots.items())
        check_tables(layer, draw(layer, [1] * 17))
        tk.disable()
        return tk.report()

    rig_timings(1, monkeypatch.setattr)
    first, second = train(), train()
    assert (first.tunings, second.tunings, first.misses, first.compiles_after_freeze) == (4, 0, 0, 0)
    assert first.configs == second.configs


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make([]), "shapes must list the .* of at least one table"),
        (lambda: make((4, 8)), r"shapes must list .* got \(4, 8\)"),
        (lambda: make([(4, 8), (0, 8)]), r"the rows of shapes\[1\] must be at least 1"),
        (lambda: make([(4, 8.0)]), r"the width of shapes\[0\] must be an integer"),
        (lambda: make(mode="max"), "mode must be one of .* got 'max'"),
        (lambda: setattr(make(), "mode", "max"), "mode must be one of .* got 'max'"),
        (lambda: make(optimizer="adam"), "optimizer must be one of .* got 'adam'"),
        (lambda: setattr(make(), "lr", -1), "lr must be finite and not negative"),
        (lambda: make()([None], [None] * 2), "ids must have an entry for each of the 2 tables, got 1"),
        (lambda: make()([None] * 2, [None] * 3), "offsets must have an entry for each of the 2 tables, got 3"),
        (lambda: make()(torch.zeros(2), [None] * 2), "ids must be a list"),
        (lambda: pool(make(), [draw_bags(5, [1]), (None, None)]), r"ids\[1\] must be a tensor"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(call, message, launches):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "formula"])
@pytest.mark.parametrize(("part", "message"), [(0, r"ids\[0\] .* outside the 5 rows"), (1, r"offsets\[0\] .* the end")])
def test_input_that_reaches_into_the_next_table_is_refused_and_updates_nothing(part, message, dtype, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")  # else a GPU asserts, which ends the process
    layer = make(optimizer="rowwise_adagrad").to(dtype)
    before, batches = snapshot(layer), draw(layer)
    batches[0][part][-1] = 9
    with pytest.raises((IndexError, ValueError), match=message):
        pool(layer, batches)
    assert_unchanged(layer, before)


def test_a_state_that_does_not_fit_its_table_is_refused():
    layer = make(optimizer="rowwise_adagrad")
    layer.weights[0] = torch.zeros(99, 16, device=DEVICE)
    with pytest.raises(ValueError, match=r"state of table 0 must have shape \(99,\)"):
        pool(layer, draw(layer))[0].sum().backward()
