"""When the tables' fused optimizer takes a step, how it rounds, and what it keeps."""

import copy
import io
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tuned_kernels as tk
from helpers import DEVICE, check_tables, draw_bags, rig_timings
from tuned_kernels.runtime import device

HALVES = [torch.float16, torch.bfloat16]
# Written by the first release: EmbeddingTables([(3, 4)], optimizer="rowwise_adagrad", lr=0.25, eps=0.5) after a step.
FIRST_RELEASE = Path(__file__).with_name("tables_of_the_first_release.pickle")


@pytest.fixture(params=["triton", "torch"])
def route(request, monkeypatch):
    """Runs a test on the kernels and on their reference, and proves which ran."""
    if request.param == "torch":
        monkeypatch.setattr(device, "has_kernels", lambda place: False)
    yield
    assert [name for name, count in tk.report().calls["embedding_tables"].items() if count] == [request.param]


def make(shapes=((2, 4), (2, 4)), optimizer="sgd", lr=0.5, **options):
    return tk.nn.EmbeddingTables(shapes, optimizer=optimizer, lr=lr, **options).to(DEVICE)


def filled(value, dtype, lr, shape=(4, 256), **options):
    layer = make([shape], lr=lr, **options).to(dtype)
    layer.weights[0].detach().fill_(value)
    return layer


def pool(layer):
    """Each row of each table is a bag."""
    ids = [torch.arange(len(table), device=DEVICE)[:, None] for table in layer.weights]
    return layer(ids, [None] * len(ids))


def loss(layer):
    return sum(each.float().sum() for each in pool(layer))


def train(layer, steps=1):
    for _ in range(steps):
        loss(layer).backward()
    return layer.weights[0].detach().clone()


def changed(layer, action):
    before = copy.deepcopy(layer.state_dict())
    action()
    assert all(table.grad is None for table in layer.weights)
    return [name for name, value in layer.state_dict().items() if not torch.equal(value, before[name])]


def test_a_backward_in_eval_updates_nothing(route):
    layer = make(optimizer="rowwise_adagrad").eval()
    assert changed(layer, lambda: loss(layer).backward()) == []
    pending = loss(layer.train())
    assert changed(layer.eval(), pending.backward) == ["weights.0", "weights.1", "state.0", "state.1"]


@pytest.mark.parametrize("training", [True, False])
def test_autograd_grad_gets_the_dense_gradient_and_updates_nothing(training):
    layer, found = make().train(training), []
    assert changed(layer, lambda: found.extend(torch.autograd.grad(loss(layer), layer.weights[1]))) == []
    assert found[0].tolist() == [[1] * 4] * 2


def test_a_backward_with_inputs_updates_only_the_tables_among_them(route):
    layer, gain = make(), torch.ones((), device=DEVICE, requires_grad=True)
    assert changed(layer, lambda: (gain * loss(layer)).backward(inputs=[gain])) == []
    assert changed(layer, lambda: loss(layer).backward(inputs=[layer.weights[1]])) == ["weights.1"]


def test_a_table_that_is_frozen_after_forward_is_left_alone():
    layer = make()
    pending = loss(layer)
    layer.weights[0].requires_grad_(False)
    assert changed(layer, pending.backward) == ["weights.1"]


@pytest.mark.parametrize("view", [lambda grad: grad, lambda grad: grad.data], ids=["seen", "unseen"])
def test_a_gradient_that_is_overwritten_later_in_the_backward_gives_the_right_update(view, route):
    def overwrite(_):
        view(upstream).fill_(99)

    layer, upstream = filled(1, torch.float32, 0.5, (2, 4)), torch.ones(2, 4, device=DEVICE)
    early = torch.ones((), device=DEVICE, requires_grad=True) * 2  # its turn in backward comes after the tables'
    early.register_hook(overwrite)
    torch.autograd.backward([*pool(layer), early], [upstream, None])
    assert (layer.weights[0].unique().tolist(), upstream.unique().tolist()) == ([0.5], [99])


@pytest.mark.parametrize(
    ("dtype", "start", "lr"),
    [(torch.float16, 1, 1e-4), (torch.bfloat16, -1, 1e-3), (torch.float16, 2.0**-20, 1e-8)],
    ids=["fp16", "bf16", "subnormal"],
)
def test_steps_below_a_16_bit_spacing_add_up(dtype, start, lr, route):
    moved = (start - train(filled(start, dtype, lr), 20).double()) / (20 * lr)
    assert moved.mean().item() == pytest.approx(1, abs=0.08)
    assert 0.3 < moved.std(1).mean() < 0.8  # as twenty independent draws give; the same draw each time would give 2


@settings(max_examples=10)
@given(dtype=st.sampled_from(HALVES), exponent=st.integers(-26, 14), sign=st.sampled_from([1, -1]))
def test_a_row_is_rounded_to_a_neighbour_with_no_bias(dtype, exponent, sign):
    exact, info = sign * 1.3 * 2.0**exponent, torch.finfo(dtype)
    layer, spacing = filled(0, dtype, abs(exact)), max(2.0**exponent, info.tiny) * info.eps
    (-sign * loss(layer)).backward()
    errors = (layer.weights[0].detach().double() - exact) / spacing
    assert errors.abs().max() < 1
    assert errors.mean().abs() < 0.02


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_keeps_exact_values_infinities_and_nans(dtype, route):
    values = torch.tensor([0, 1, -3, 2.0**-24, torch.finfo(dtype).max, torch.inf, -torch.inf, torch.nan])
    layer = filled(0, dtype, 0.0, (16, 8))
    before = layer.weights[0].detach().copy_(values).clone()
    torch.testing.assert_close(train(layer), before, rtol=0, atol=0, equal_nan=True)


def test_the_rounding_follows_torchs_seed_draws_nothing_and_resumes_from_a_state_dict(route):
    def seeded(seed):
        torch.manual_seed(seed)
        return filled(1, torch.bfloat16, 1e-3, optimizer="rowwise_adagrad")

    other, whole, resumed, first = train(seeded(2), 4), train(seeded(1), 4), seeded(3), seeded(1)
    generators = torch.get_device_module(DEVICE) if DEVICE == "cuda" else torch
    random_state = generators.get_rng_state()
    train(first, 2)
    resumed.load_state_dict(first.state_dict())
    assert (torch.equal(train(resumed, 2), whole), torch.equal(other, whole)) == (True, False)
    assert torch.equal(generators.get_rng_state(), random_state)


def test_tuning_a_16_bit_step_leaves_the_jobs_random_state_alone(few_candidates, monkeypatch):
    rig_timings(1, monkeypatch.setattr)
    tk.enable(strict=True, table="none")
    layer = make(optimizer="rowwise_adagrad").half()
    train(layer)
    generators = torch.get_device_module(DEVICE) if DEVICE == "cuda" else torch
    random_state = generators.get_rng_state()
    assert changed(layer, tk.freeze) == []
    assert torch.equal(generators.get_rng_state(), random_state)
    check_tables(layer, [draw_bags(2, [3, 1])] * 2)
    assert tk.report().tunings == 2


def test_lr_and_eps_come_back_from_a_state_dict():
    layer, restored = (torch.nn.Sequential(make(optimizer="rowwise_adagrad")) for _ in range(2))
    layer[0].lr, layer[0].eps = 0.1, 0.3
    torch.save(layer.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert (restored[0].lr, restored[0].eps) == (0.1, 0.3)
    check_tables(restored[0], [draw_bags(2, [3, 1])] * 2)


def test_a_layer_with_no_optimizer_saves_only_its_tables_and_loads_those_of_sgd():
    trained, served = make(), make(optimizer=None)
    served.load_state_dict(trained.state_dict())
    torch.testing.assert_close(served.state_dict(), dict(trained.named_parameters()))


def test_the_first_releases_pickle_and_checkpoint_load_and_train():
    stored = torch.load(FIRST_RELEASE, map_location=DEVICE, weights_only=False)
    unpickled, loaded = stored["layer"], make([(3, 4)], "rowwise_adagrad", lr=0.125)
    loaded.load_state_dict(stored["state_dict"], strict=True)
    assert (unpickled.lr, unpickled.eps, loaded.lr) == (0.25, 0.5, 0.125)
    for layer in (unpickled, loaded):
        assert torch.equal(layer.weights[0], stored["state_dict"]["weights.0"])
        assert layer.state[0].tolist() == [1, 1, 1]
        check_tables(layer, [draw_bags(3, [3, 1])])
        layer.reset_parameters()


def test_adagrad_with_no_eps_leaves_a_row_with_no_gradient_as_it_is(route):
    layer = filled(1, torch.float32, 0.5, (3, 4), optimizer="rowwise_adagrad", eps=0)
    pool(layer)[0].backward(torch.tensor([[0], [1e-30], [1e-9]], device=DEVICE).expand(3, 4))
    assert layer.weights[0][:, 0].tolist() == pytest.approx([1, 1, 0.5])


@pytest.mark.parametrize("at_once", [True, False])
def test_a_layer_that_was_built_on_meta_is_initialised(at_once):
    with torch.device("meta"):
        layer = tk.nn.EmbeddingTables([(99, 16)], optimizer="rowwise_adagrad", lr=0.25)
    for module in [layer] if at_once else layer.modules():
        module.to_empty(device=DEVICE, recurse=at_once)
        for tensor in (*module.parameters(at_once), *module.buffers(at_once)):
            tensor.detach().fill_(torch.nan)
        module.reset_parameters()
    assert (layer.weights[0].std().item(), layer.state[0].count_nonzero()) == (pytest.approx(1, abs=0.1), 0)
    check_tables(layer, [draw_bags(99, [3, 1])])


def test_a_checkpoint_that_is_assigned_to_a_meta_layer_resumes_to_the_bit():
    layer = filled(1, torch.bfloat16, 1e-3)
    train(layer)
    with torch.device("meta"):
        resumed = tk.nn.EmbeddingTables([(4, 256)], optimizer="sgd")
    resumed.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    assert torch.equal(train(resumed), train(layer))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_replays_of_a_graph_follow_lr_eps_and_a_loaded_state_and_round_as_eager_steps_do(dtype):
    layer = filled(1, dtype, 1e-3, optimizer="rowwise_adagrad")
    twin, graph, start = copy.deepcopy(layer), torch.cuda.CUDAGraph(), copy.deepcopy(layer.state_dict())
    train(copy.deepcopy(layer))  # builds the kernels
    with torch.cuda.graph(graph):
        loss(layer).backward()
    for change in ({}, {}, {"lr": 0.03}, {"eps": 2.0}, None, {}):
        for each in (layer, twin):
            if change is None:
                each.load_state_dict(start)
            for name, value in (change or {}).items():
                setattr(each, name, value)
        graph.replay()
        train(twin)
        torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("cause", ["autograd.grad", "without their layer"])
@pytest.mark.gpu
def test_a_capture_that_would_train_wrongly_is_refused(cause, monkeypatch):
    layer = make()
    pending = loss(layer)
    layer.fused.cpu()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match=cause):
        torch.autograd.grad(pending, layer.weights[0]) if cause == "autograd.grad" else pending.backward()
