"""The step of a fused Adam or AdamW runs on our kernel, and gives what PyTorch's does."""

import copy
import inspect
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, ON_GPU, assert_rounded, kernel_names, randn, refuse_to_build, route_small_calls
from tuned_kernels.dispatch import fallback
from tuned_kernels.ops.adam import call

SHAPES = [(3, 5), (), (0, 4), (70_001,), (2, 2**16)]  # the last two have whole tiles


def parameters(dtype=torch.float32, shapes=SHAPES):
    torch.manual_seed(0)
    return [randn(*shape, dtype=dtype) for shape in shapes]


def with_gradients(params, seed=1):
    torch.manual_seed(seed)
    for each in params:
        each.grad = torch.randn_like(each)
    return params


def train(params, steps=2, kind=torch.optim.AdamW, **options):
    """Every tensor that a step writes."""
    optimizer = kind(params, **{"lr": 0.1, "fused": True} | options)
    for step in range(steps):
        with_gradients(params, step)
        optimizer.step()
    return written(optimizer)


def written(optimizer):
    return [tensor.detach() for param, state in optimizer.state.items() for tensor in (param, *state.values())]


def assert_as_stock(found, expected):
    """On a GPU, to the bit. PyTorch's code for the CPU rounds in other places."""
    for one, other in zip(found, expected, strict=True):
        tolerance = 0 if ON_GPU else max(4 * torch.finfo(one.dtype).eps, 1e-4)
        torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance, equal_nan=True)


def reasons():
    return [each["reason"] for each in tk.report().fallbacks]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_a_step_is_the_formula_in_float64_rounded_once(kind, dtype, launches):
    tk.enable()
    params, options = with_gradients(parameters(dtype)), {"lr": 0.1, "betas": (0.875, 0.9375)}
    options["weight_decay"] = 0.25 if kind is torch.optim.AdamW else 0
    optimizer = kind(params, **options, fused=True)
    for param in params:
        state = {"exp_avg": torch.randn_like(param), "exp_avg_sq": torch.rand_like(param) + 0.1}
        optimizer.state[param] = {"step": torch.tensor(2.0 + param.ndim, device=DEVICE), **state}
    exact = kind([each.detach().double() for each in params], **options, foreach=False)
    for wide, param in zip(exact.param_groups[0]["params"], params, strict=True):
        wide.grad = param.grad.double()
        exact.state[wide] = {name: each.double() for name, each in optimizer.state[param].items()}
    optimizer.step()
    exact.step()
    assert kernel_names(launches) == ["adam_advance", "adam_update"]
    for found, expected in zip(written(optimizer), written(exact), strict=True):
        assert_rounded(found, expected)


@settings(max_examples=8)
@given(
    sizes=st.lists(st.integers(1, 9000), min_size=1, max_size=4),
    gap=st.sampled_from([0, 1, 8]),
    dtypes=st.lists(st.sampled_from([torch.float32, torch.bfloat16]), min_size=4, max_size=4),
    betas=st.sampled_from([(0.9, 0.999), (0.0, 0.95)]),
    setup=st.sampled_from([(torch.optim.Adam, 0), (torch.optim.AdamW, 0), (torch.optim.AdamW, 0.1)]),
)
def test_steps_over_slices_of_flat_buffers_are_stocks_and_spare_the_gaps(sizes, gap, dtypes, betas, setup):
    kind, options = setup[0], {"betas": betas, "weight_decay": setup[1]}

    def run():
        buffers = [randn(gap + size + 1, dtype=dtype, grad=False) for size, dtype in zip(sizes, dtypes, strict=False)]
        return [*train([each[gap:-1] for each in buffers], 2, kind, **options), *buffers]

    tk.disable()
    torch.manual_seed(0)
    expected = run()
    tk.enable()
    torch.manual_seed(0)
    found = run()
    assert tk.report().calls["adam"] == {"triton": 2 * len(set(dtypes[: len(sizes)])), "torch": 0}
    assert_as_stock(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_every_bit_is_stocks_over_many_steps_and_at_the_ends_of_the_range(dtype, eps):
    def run():
        (param,) = parameters(dtype, [(2**20 + 3,)])
        optimizer = torch.optim.AdamW([param], lr=1e-3, eps=eps, fused=True)
        scales = 10 ** torch.linspace(-44, 20, len(param), device=DEVICE)
        for step in range(60):
            param.grad = (torch.randn_like(scales) * scales).to(dtype)
            param.grad[:4] = torch.tensor([0.0, -0.0, torch.inf, torch.nan])
            optimizer.step()
            optimizer.state[param]["step"] += step**2
        return written(optimizer)

    expected = run()
    tk.enable(tune_budget_s=0)
    assert_as_stock(run(), expected)
    assert tk.report().calls["adam"] == {"triton": 60, "torch": 0}


@pytest.mark.gpu
def test_a_parameter_of_over_2_to_the_31_elements_is_updated_to_its_end():
    tk.enable()
    param = torch.zeros(2**31 + 5000, dtype=torch.bfloat16, device=DEVICE)
    param.grad = torch.ones_like(param)
    torch.optim.AdamW([param], lr=0.5, fused=True).step()
    assert param.aminmax() == (-0.5, -0.5) and tk.report().calls["adam"]["triton"] == 1


def test_a_plan_follows_a_schedule_a_loaded_state_and_parameters_that_change():
    def run():
        params = parameters(shapes=[(8, 3), (5,), (2, 3, 4, 5)])
        params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(params, lr=0.1, fused=True)
        for step in range(5):
            with_gradients(params, step)[1].grad = params[1].grad if step != 1 else None
            optimizer.param_groups[0]["lr"] *= 0.5
            optimizer.step()
            if step == 2:
                optimizer.zero_grad()
                params[0].data = params[0].data.bfloat16()
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return written(optimizer), [each._version for each in params]

    expected, versions = run()
    tk.enable(tune_budget_s=0)
    found, our_versions = run()
    assert_as_stock(found, expected)
    assert our_versions == versions and tk.report().calls["adam"] == {"triton": 7, "torch": 0}


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def under_a_mode():
    with Watcher():
        return train(parameters())


def with_a_scaler():
    params, scaler = parameters(shapes=[(4,)]), torch.amp.GradScaler(DEVICE)
    optimizer = torch.optim.AdamW(params, fused=True)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(params[0].square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return written(optimizer)


def with_a_parameter_twice():
    with pytest.warns(UserWarning, match="duplicate"):
        return train(parameters(shapes=[(0,)]) * 2)


def with_weights_tied_by_their_data():
    first, between, last = parameters(shapes=[(6,), (2,), (3,)])
    last.data = first.data[3:]
    return train([first, between, last])


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda: train(parameters(), amsgrad=True), "amsgrad"),
        (lambda: train(parameters(), maximize=True), "maximize"),
        (lambda: train(parameters(), lr=torch.tensor(0.1, device=DEVICE)), "not a Python number"),
        (lambda: train(parameters(torch.float64)), "float64"),
        (lambda: train(parameters(), kind=torch.optim.Adam, weight_decay=0.1), "adds its weight decay"),
        (under_a_mode, "Watcher"),
        (with_a_scaler, "GradScaler"),
        (with_a_parameter_twice, "twice"),
        pytest.param(
            with_weights_tied_by_their_data,
            "share memory",
            marks=pytest.mark.skipif(ON_GPU, reason="PyTorch's own updates race where they are in one launch"),
        ),
    ],
)
def test_what_the_kernel_does_not_do_is_left_to_pytorch_with_its_reason(run, reason, launches):
    expected = run()
    tk.enable()
    assert all(map(torch.equal, run(), expected))
    assert not launches and [reason in each for each in reasons()] == [True]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda state: state.update(exp_avg=state["exp_avg"].T.contiguous().T), "do not lie in memory"),
        (lambda state: state.update(exp_avg=state["exp_avg"][:2]), "differs from its parameter"),
        (lambda state: state.update(exp_avg_sq=state["exp_avg_sq"].bfloat16()), "differs from its parameter"),
        (lambda state: state.update(exp_avg=torch._neg_view(state["exp_avg"])), "negated"),
        (lambda state: state.update(step=state["step"].double()), "count of steps"),
    ],
)
def test_a_state_that_stops_suiting_its_parameter_reaches_no_kernel(spoil, reason):
    (param,), planner = with_gradients(parameters(shapes=[(3, 5)])), call.Planner()
    state = {"exp_avg": param.grad * 0, "exp_avg_sq": param.grad * 0, "step": torch.zeros((), device=DEVICE)}

    def step():
        tensors = call.Tensors([param], [param.grad], *([each] for each in state.values()))
        return planner.step(tensors, call.Options(0.1, 0.9, 0.99, 1e-8, 0.0))

    assert step() is None
    spoil(state)
    assert reason in step() and state["step"] == 1


def test_a_step_of_few_elements_stays_with_pytorch():
    expected = train(parameters(shapes=[(49,), (50,)]))
    tk.enable()
    route_small_calls(adam_elements=100)
    assert all(map(torch.equal, train(parameters(shapes=[(49,), (50,)])), expected))
    train(parameters(shapes=[(50,), (50,)]), 1)
    assert tk.report().calls["adam"] == {"triton": 1, "torch": 2} and reasons() == [fallback.SMALL]


def test_a_step_of_many_small_parameters_stays_with_pytorch(monkeypatch):
    monkeypatch.setattr(call, "_FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(call, "_FEWEST_IN_A_PARAMETER", 10)
    tk.enable()
    route_small_calls()
    for shapes, left in (([(28,), (), ()], 0), ([(28,), (), (), (9,)], 1)):
        train(parameters(shapes=shapes), 1)
        assert tk.report().calls["adam"] == {"triton": 1, "torch": left}
    assert reasons() == [fallback.SMALL]


def test_plans_stop_being_made_for_lists_that_keep_changing(monkeypatch):
    monkeypatch.setattr(call, "_MOST_PLANNED", 4)
    tk.enable(tune_budget_s=0)
    params = parameters(shapes=[(4,)] * 3)
    optimizer = torch.optim.AdamW(params, fused=True)
    for unused in (0, 1, 2, 0):
        with_gradients(params)[unused].grad = None
        optimizer.step()
    assert [optimizer.state[each]["step"] for each in params] == [2, 3, 3]
    assert tk.report().calls["adam"] == {"triton": 3, "torch": 1} and reasons() == [call.KEEPS_CHANGING]


def test_a_group_with_a_parameter_twice_uses_up_no_plans(monkeypatch):
    monkeypatch.setattr(call, "_MOST_PLANNED", 2)
    tk.enable()
    with_a_parameter_twice()
    train(parameters(shapes=[(4,)]), 1)
    assert tk.report().calls["adam"] == {"triton": 1, "torch": 2} and call.KEEPS_CHANGING not in reasons()


def test_a_kernel_that_cannot_be_built_leaves_the_step_whole_to_pytorch(monkeypatch):
    expected = train(parameters())
    refuse_to_build("adam_update", monkeypatch.setattr)
    tk.enable()
    assert all(map(torch.equal, train(parameters()), expected))
    assert tk.report().calls["adam"] == {"triton": 0, "torch": 2}


def test_a_compiled_step_is_stocks():
    def run():
        torch.compiler.reset()
        params = with_gradients(parameters(shapes=[(4,)]))
        optimizer = torch.optim.AdamW(params, fused=True)
        torch.compile(optimizer.step, backend="eager")()
        return written(optimizer)

    expected = run()
    tk.enable()
    assert all(map(torch.equal, run(), expected)) and not tk.report().calls["adam"]["triton"]


def test_the_compiler_follows_none_of_our_step_after_a_group_with_no_gradients():
    """It never compiles a function again that has once had no tensors, but it does compile what that one calls."""

    def run():
        torch.compiler.reset()
        unused, param = parameters(shapes=[(3,), (4,)])
        optimizer = torch.optim.AdamW([{"params": [unused]}, {"params": with_gradients([param])}], fused=True)
        step = torch.compile(optimizer.step, backend="eager")
        step()
        step()
        return written(optimizer)

    expected = run()
    tk.enable()
    assert_as_stock(run(), expected)
    assert tk.report().calls["adam"]["triton"] == 2


@pytest.mark.parametrize("enabled_first", [False, True])
def test_the_patch_goes_on_and_off_though_the_compiler_has_wrapped_its_target(enabled_first, launches, monkeypatch):
    home = sys.modules["torch.optim.adam"]
    monkeypatch.setattr(home, "_fused_adam", inspect.unwrap(home._fused_adam))
    if enabled_first:
        tk.enable()
    torch._dynamo.eval_frame.TorchPatcher.patch.__wrapped__()  # which runs once in a process
    assert home._fused_adam.__globals__["__name__"] == "torch._dynamo.eval_frame"
    for switch, updates in ((tk.enable, 1), (tk.disable, 1), (tk.enable, 2)):
        switch()
        train(parameters(shapes=[(4,)]), 1)
        assert kernel_names(launches).count("adam_update") == updates


@pytest.mark.gpu
def test_a_captured_step_replays_as_stocks():
    def run():
        params = with_gradients(parameters())
        optimizer, graph = torch.optim.AdamW(params, fused=True, capturable=True), torch.cuda.CUDAGraph()
        optimizer.step()
        with torch.cuda.graph(graph):
            optimizer.step()
        graph.replay()
        graph.replay()
        return written(optimizer)

    expected = run()
    tk.enable()
    assert_as_stock(run(), expected)
    assert reasons() == ["a CUDA graph is being captured"]
