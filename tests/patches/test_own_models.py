"""The norms of a model that is no framework's."""

import copy
import functools
import gc
import inspect
import pickle
import subprocess
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import own_models
import tuned_kernels as tk
from helpers import DEVICE, assert_rounded, randn, route_small_calls, tiny_qwen3
from own_models import GPT, NORMS
from tuned_kernels.dispatch import fallback

WIDTH = 16
OPS = {
    "LayerNorm": "layer_norm",
    "RMSNorm": "rms_norm",
    "WideLayerNorm": "layer_norm",
    "WithHelper": "rms_norm",
    "Inline": "rms_norm",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    return functools.partial(own_models.load, folder=tmp_path, monkeypatch=monkeypatch)


@pytest.fixture
def every_norm(load):
    """A model with one of each kind, which makes five calls of a norm."""
    module = load(NORMS)
    return torch.nn.Sequential(*(getattr(module, name)(WIDTH) for name in OPS)).to(DEVICE)


def kernel_calls():
    return {op: calls["triton"] for op, calls in tk.report().calls.items() if calls["triton"]}


def rows_of(module):
    """By name, less the number that tells it from the patch of an earlier test."""
    rows = [each for each in tk.report().patches if each["target"].startswith(f"{module.__name__}:")]
    return {each["name"].rstrip("0123456789").rstrip("."): each for each in rows}


def results(layer, x, *others):
    y = layer(x, *others)
    upstream = torch.linspace(-1, 2, y.numel(), device=DEVICE).bfloat16().view(y.shape).to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], upstream)


def check_against_float64(layer, x, *others):
    """Turns the plugin on, if it is not."""
    tk.enable()
    ours = results(layer, x, *others)
    tk.disable()
    wide = [each.detach().double().requires_grad_() for each in (x, *others)]
    for result, exact in zip(ours, results(copy.deepcopy(layer).double(), *wide), strict=True):
        assert_rounded(result, exact)


def losses(model, batch, steps):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := batch(model)).backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.usefixtures("few_candidates")
@pytest.mark.parametrize(
    ("name", "enabled_first", "calls"),
    [
        ("LayerNorm", True, {"layer_norm": 9, "rms_norm": 6}),
        pytest.param("RMSNorm", False, {"rms_norm": 15}, marks=pytest.mark.integration),
    ],
)
def test_a_gpt_in_the_style_of_nanogpt_trains_on_the_kernels_with_the_stock_losses(name, enabled_first, calls, load):
    ids, trained = torch.randint(50, (2, 7), device=DEVICE), []
    for is_on in (False, True):
        module = load(NORMS + GPT)
        if is_on and enabled_first:
            tk.enable(warmup_steps=2)
        torch.manual_seed(0)
        model = module.GPT(getattr(module, name)).to(DEVICE)
        if is_on and not enabled_first:
            tk.enable(warmup_steps=2)
        trained.append(losses(model, lambda model: model(ids), 3))
    assert trained[1] == pytest.approx(trained[0], rel=1e-4)
    report = tk.report()
    assert (kernel_calls(), report.frozen, report.fallbacks) == (calls | {"embedding": 3}, True, [])


@pytest.mark.parametrize(("name", "enabled_first"), [*((each, True) for each in OPS), ("Inline", False)])
def test_each_way_to_write_a_norm_runs_on_its_kernel_until_the_plugin_is_off(name, enabled_first, load):
    kind = getattr(module := load(NORMS), name)
    stock = kind.forward, kind.forward.__code__, module.norm.__code__
    if enabled_first:
        tk.enable()
    check_against_float64(kind(WIDTH).to(DEVICE), randn(2, 3, WIDTH))
    assert (kernel_calls(), tk.report().fallbacks) == ({OPS[name]: 1}, [])
    assert stock == (kind.forward, kind.forward.__code__, module.norm.__code__)
    assert vars(kind.forward) == vars(module.norm) == {}


def test_the_casts_around_a_direct_call_go_into_its_kernel(load):
    layer, x = load(NORMS).WideLayerNorm(WIDTH).to(DEVICE), randn(3, WIDTH, dtype=torch.bfloat16)
    check_against_float64(layer, x)
    assert {each["key"]["norm"]["x"] for each in tk.report().configs} == {"bfloat16"}


LAYER = """
from torch.nn import functional
from torch.nn.functional import rms_norm as imported

def by_hand_norm(x, eps=0.1):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)

def enclosing():
    def helper(x):
        return F.rms_norm(x, [16], None, 0.1)

    return lambda x: helper(x)

enclosed = enclosing()

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rms_norm, self.gain = nn.Linear(16, 16), nn.Parameter(torch.linspace(1, 2, 16))

    @staticmethod
    def static(x):
        return F.rms_norm(x, (16,), eps=0.1)

    @torch.autocast("cpu", enabled=False)
    def decorated(self, x):
        return F.rms_norm(x, (16,), eps=0.1)

    def forward(self, x):
        return F.gelu(self.rms_norm({}))
"""


@pytest.mark.parametrize(
    "call",
    [
        "torch.nn.functional.rms_norm(x, (16,), self.gain, 0.1)",
        "nn.functional.layer_norm(x, [16], bias=self.gain)",
        "functional.layer_norm(input=x, normalized_shape=x.shape[-1:], weight=self.gain, eps=0.1)",
        "torch.rms_norm(x, (16,), self.gain, 0.1)",
        "imported(x, (16,), self.gain, 0.1)",
        "[F.rms_norm(each, (16,), self.gain, 0.1) for each in [x]][0]",
        "(F.rms_norm if x.ndim else F.layer_norm)(x, (16,), self.gain, eps=0.1)",
        "F.rms_norm(*[x if x.ndim else None, tuple([n for n in x.shape[1:]])], **dict(weight=self.gain, eps=0.1))",
        "self.static(x) * self.gain",
        "self.decorated(x) * self.gain",
        "enclosed(x) * self.gain",
        "by_hand_norm(x) * self.gain",
    ],
)
def test_a_call_among_other_work_is_swapped_however_it_is_spelt(call, load):
    check_against_float64(load(LAYER.format(call)).Layer().to(DEVICE), randn(3, WIDTH))
    assert (sum(kernel_calls().values()), tk.report().fallbacks) == (1, [])


AS_A_VALUE = """
import contextlib, functools

@contextlib.contextmanager
def doubled():
    stock = F.layer_norm
    F.layer_norm = lambda *args: 2 * stock(*args)
    try:
        yield
    finally:
        F.layer_norm = stock

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Identity()

    def values(self, *more):
        self.kept = F.layer_norm if self.training else F.rms_norm
        return self.kept, functools.partial(F.layer_norm, eps=0.1).func, [F.layer_norm, *more][0], id(F.layer_norm)

    def forward(self, x):
        with doubled():
            y = F.layer_norm(x, (16,))
        return y + F.layer_norm(x, (16,)) * (self.values()[0] is F.layer_norm)
"""


def test_a_function_of_pytorchs_that_is_kept_or_compared_is_still_itself(load, monkeypatch):
    monkeypatch.setattr(F, "layer_norm", stock := F.layer_norm)
    tk.enable()
    layer, x = load(AS_A_VALUE).Layer(), randn(2, WIDTH)
    assert layer.values() == (stock, stock, stock, id(stock))
    torch.testing.assert_close(layer(x), 3 * stock(x, (WIDTH,)))
    assert (F.layer_norm, pickle.loads(pickle.dumps(layer)).kept, kernel_calls()) == (stock, stock, {"layer_norm": 1})


HOLDING = """
def rmsnorm(x, eps: float = 0.1):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + float(eps))

class Holding(nn.Module):
    def __init__(self, width, held=rmsnorm):
        super().__init__()
        self.linear, self.held = nn.Linear(width, width), held

    def forward(self, x):
        return self.held(self.linear(rmsnorm(x)))

class HelpedNorm(nn.Module):
    def forward(self, x):
        return rmsnorm(x.float()).type_as(x)
"""


def test_a_helper_that_a_layer_also_holds_is_swapped_and_is_still_pickled_by_name(load):
    layer, x = (module := load(HOLDING)).Holding(WIDTH).to(DEVICE), randn(2, WIDTH)
    expected, signature = layer(x), inspect.signature(module.rmsnorm)
    tk.enable()
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), expected)
    assert (kernel_calls(), inspect.signature(module.rmsnorm)) == ({"rms_norm": 2}, signature)
    for convert in (torch.jit.script, functools.partial(torch.compile, backend="eager", fullgraph=True)):
        assert torch.equal(convert(layer)(x), expected)
    tk.disable()
    assert torch.equal(layer(x), expected) and vars(module.rmsnorm) == {}


def test_a_norm_that_calls_a_swapped_helper_is_swapped_whole(load):
    tk.enable()
    (module := load(HOLDING)).Holding(WIDTH)
    check_against_float64(module.HelpedNorm(), randn(3, WIDTH, dtype=torch.bfloat16))
    assert (kernel_calls(), tk.report().fallbacks) == ({"rms_norm": 1}, [])
    assert {each["key"]["norm"]["x"] for each in tk.report().configs} == {"bfloat16"}


@pytest.mark.parametrize("holder", [None, types.SimpleNamespace()])
def test_a_norms_forward_still_runs_on_something_that_is_no_layer(holder, load):
    kind, x = load(HOLDING).HelpedNorm, randn(2, WIDTH)
    expected = kind()(x)
    tk.enable()
    kind()
    assert torch.equal(kind.forward(holder, x), expected)
    assert ["which is no layer" in each["reason"] for each in tk.report().fallbacks] == [True]


def test_a_norm_that_is_written_out_among_other_work_gets_a_row(load):
    tk.enable()
    (module := load(LAYER.format("x * torch.rsqrt(x.square().mean(-1, keepdim=True))"))).Layer()
    assert "among other work" in rows_of(module)["custom.Layer.forward"]["reason"]


def test_a_layer_that_is_more_than_a_norm_still_has_its_direct_call_swapped(load):
    source = """
    class ModulatedNorm(nn.Module):
        def forward(self, x, scale):
            return F.layer_norm(x, x.shape[-1:]) * (1 + scale)
    """
    check_against_float64(load(source).ModulatedNorm(), randn(3, WIDTH), randn(3, WIDTH))
    assert (kernel_calls(), [each["op"] for each in tk.report().fallbacks]) == ({"layer_norm": 1}, ["norm"])


@pytest.mark.parametrize("shape", ["(3, 16)", "16", "(8,)", "(16,), colour=1"])
def test_a_direct_call_that_no_kernel_takes_has_the_stock_result_or_error(shape, load):
    layer, x = load(LAYER.format(f"F.rms_norm(x, {shape})")).Layer().to(DEVICE), randn(3, WIDTH)

    def outcome():
        try:
            return layer(x).tolist()
        except (TypeError, RuntimeError, ValueError) as error:
            return type(error), str(error)

    expected = outcome()
    tk.enable()
    assert (outcome(), kernel_calls(), len(tk.report().fallbacks)) == (expected, {}, 1)


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize("replaced", ["function", "operator", "global"])
def test_a_direct_call_follows_what_a_script_replaces(replaced, is_small, load, monkeypatch):
    layer, x = (module := load(NORMS)).Inline(WIDTH).to(DEVICE), randn(3, WIDTH)
    tk.enable()
    route_small_calls(norm_elements=1000 * is_small)
    tk.freeze()
    layer(x)
    doubled = lambda x, *_, **__: 2 * x  # noqa: E731
    if replaced == "global":
        module.F = type("Other", (), {"rms_norm": doubled})
    else:
        monkeypatch.setattr(F if replaced == "function" else torch, "rms_norm", doubled)
    assert torch.equal(layer(x), x + layer.linear(2 * x))


@pytest.mark.usefixtures("few_candidates")
def test_small_direct_calls_stay_with_pytorch_and_a_large_one_after_the_freeze_is_tuned(load):
    layer, small = load(NORMS).Inline(WIDTH).to(DEVICE), randn(2, WIDTH)
    expected = results(layer, small)
    tk.enable()
    route_small_calls(norm_elements=4 * WIDTH)
    waiting = checkpoint(layer, small, use_reentrant=False)
    tk.freeze()
    waiting.sum().backward()
    torch.testing.assert_close(results(layer, small), expected, rtol=0, atol=0)
    results(layer, randn(8, WIDTH))
    report = tk.report()
    assert report.fallbacks == [{"op": "rms_norm", "reason": fallback.SMALL, "calls": 3}]
    assert (kernel_calls(), report.misses) == ({"rms_norm": 1}, 0)


def test_a_tensor_subclass_sees_the_function_that_the_stock_code_calls(load):
    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    layer, x, seen = load(NORMS).LayerNorm(WIDTH).to(DEVICE), randn(2, WIDTH), []
    tk.enable()
    route_small_calls(norm_elements=1000)
    tk.freeze()
    layer(x)
    del layer.bias
    layer.bias = torch.ones(WIDTH, device=DEVICE).as_subclass(Watching)
    layer(x)
    assert F.layer_norm in seen


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_and_tracing_see_the_stock_code(every_norm):
    x = randn(2, WIDTH)
    expected = every_norm(x)
    tk.enable()
    every_norm(x)
    for convert in (
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda model: torch.jit.trace(model, x, check_trace=False),
        lambda model: torch.export.export(model, (x,)).module(),
    ):
        torch.testing.assert_close(convert(every_norm)(x), expected)
    assert sum(kernel_calls().values()) == 5


def test_a_model_compiles_to_one_graph_that_outlasts_the_freeze_even_if_it_builds_a_layer(every_norm, load):
    from torch._dynamo.testing import CompileCounter

    source = """
    from torch.nn.functional import rms_norm

    class Doubling(nn.Module):
        def forward(self, x):
            return 2 * x

    class Building(nn.Module):
        def forward(self, x):
            return Doubling()(nn.Softmax(-1)(rms_norm(x, (16,))))
    """
    model, x, counter = every_norm.append(load(source).Building()), randn(2, WIDTH), CompileCounter()
    expected = model(x)
    tk.enable()
    compiled = torch.compile(lambda x: model(x), backend=counter, fullgraph=True)
    for _ in range(2):
        assert torch.equal(compiled(x), expected)
        tk.freeze()
    assert (counter.frame_count, kernel_calls()) == (1, {})
    assert {(each["reason"], each["op"]) for each in tk.report().fallbacks} == {
        (fallback.COMPILED, op) for op in ("norm", "rms_norm", "layer_norm")
    }
    tk.disable()
    assert torch.equal(compiled(x), expected)
    unseen = load(NORMS)
    unseen.RMSNorm(WIDTH)
    assert rows_of(unseen) == {}


COMPILING = """
import tuned_kernels as tk

class Unit(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)

class Building(nn.Module):
    def forward(self, x):
        return nn.ReLU()(Unit()(norm(x)))

x, unit = torch.randn(2, 16), Unit()
expected = unit(norm(x)).relu()
tk.enable()
for _ in ("on", "off"):
    assert torch.equal(torch.compile(Building(), backend="eager", fullgraph=True)(x), expected)
    tk.disable()
"""


@pytest.mark.integration
def test_compiled_code_builds_a_layer_in_a_process_whose_plugin_was_on_before_the_compiler():
    """The compiler then wraps our `Module.__init__`, and not the other way round."""
    subprocess.run([sys.executable, "-c", own_models.PRELUDE + NORMS + COMPILING], check=True)


def test_a_copy_or_a_pickle_holds_nothing_of_the_plugin_and_is_swapped_where_it_is_loaded(load):
    pickled, x = pickle.dumps((first := load(NORMS)).RMSNorm(WIDTH).to(DEVICE)), randn(2, WIDTH)
    load(NORMS, name=first.__name__)  # as in a new process, which has built no layer of this class
    tk.enable()
    layer = pickle.loads(pickled)
    assert torch.equal(layer(x), copy.deepcopy(layer)(x))
    assert (kernel_calls(), b"tuned_kernels" in pickle.dumps(layer)) == ({"rms_norm": 2}, False)


SENDER = """
import sys
import {pickler} as pickler
import tuned_kernels as tk

model = nn.Sequential(*(kind(16) for kind in (LayerNorm, RMSNorm, WideLayerNorm, WithHelper, Inline)))
x = torch.randn(2, 16)
expected = model(x).detach()
tk.enable()
model(x)
sys.stdout.buffer.write(pickler.dumps((model, x, expected), **{options}))
"""
RECEIVER = """
import pickle, sys, torch

sys.modules["tuned_kernels"] = sys.modules["tuned_kernels_patches"] = None
model, x, expected = pickle.load(sys.stdin.buffer)
assert torch.equal(model(x), expected)
"""


def run_without_the_plugin(pickled):
    without = "import os; os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'"
    subprocess.run([sys.executable, "-c", without + RECEIVER], input=pickled, check=True)


@pytest.mark.integration
@pytest.mark.parametrize(("pickler", "options"), [("ray.cloudpickle", {}), ("dill", {"recurse": True})])
def test_a_model_from_main_that_is_pickled_by_value_runs_with_or_without_the_plugin(pickler, options, tmp_path):
    pytest.importorskip(pickler)
    script = tmp_path / "send.py"
    script.write_text(own_models.PRELUDE + NORMS + SENDER.format(pickler=pickler, options=options))
    pickled = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, check=True).stdout
    run_without_the_plugin(pickled)
    tk.enable()
    model, x, expected = pickle.loads(pickled)
    torch.testing.assert_close(model.to(DEVICE)(x.to(DEVICE)).cpu(), expected, rtol=1e-4, atol=1e-4)
    assert kernel_calls() == {"layer_norm": 2, "rms_norm": 3}


TRANSFORMERS_SENDER = """
import transformers

def rotate_half(x):
    return torch.cat((-x[..., 8:], x[..., :8]), -1)

def apply_rotary_pos_emb(q, k, cos, sin):
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin

def l2norm(x, eps):
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + eps)

class Scale(nn.Module):  # too many arguments for the search of any model, so only that of Transformers finds it
    def forward(self, x, first, second):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)

class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

class Model(transformers.PreTrainedModel):
    def __init__(self):
        super().__init__(transformers.PretrainedConfig())
        self.mlp, self.norm, self.scale = MLP(), Holding(16), Scale()
        self.post_init()

    def forward(self, x):
        angles = torch.linspace(0, 3, 8, device=x.device).repeat(len(x), 2)
        q, k = apply_rotary_pos_emb(self.mlp(x), self.norm(x), angles.cos(), angles.sin())
        return l2norm(q, 1e-2) + self.scale(k, None, None)

import sys
import ray.cloudpickle
import tuned_kernels as tk

model, x = Model(), torch.randn(2, 16)
expected = model(x).detach()
tk.enable()
model.to(sys.argv[1])(x.to(sys.argv[1]))
calls = {op: each["triton"] for op, each in tk.report().calls.items() if each["triton"]}
assert calls == {"rms_norm": 3, "l2_norm": 1, "rotary": 1, "gated_activation": 1}, calls
sys.stdout.buffer.write(ray.cloudpickle.dumps((model.cpu(), x, expected)))
"""


@pytest.mark.integration
def test_a_transformers_model_from_main_is_pickled_by_value_with_its_own_mlp_rotary_and_norms(tmp_path):
    pytest.importorskip("ray")
    script = tmp_path / "send.py"
    script.write_text(own_models.PRELUDE + HOLDING + TRANSFORMERS_SENDER)
    pickled = subprocess.run([sys.executable, script, str(DEVICE)], stdout=subprocess.PIPE, check=True).stdout
    run_without_the_plugin(pickled)
    tk.enable()
    model, x, expected = pickle.loads(pickled)
    torch.testing.assert_close(model.to(DEVICE)(x.to(DEVICE)).cpu(), expected, rtol=1e-4, atol=1e-4)


def test_a_class_that_is_unpickled_by_value_over_its_patch_gets_a_row():
    pickler = pytest.importorskip("ray.cloudpickle")

    class ResetNorm(torch.nn.Module):
        def forward(self, x):
            return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 0.1)

    def state():
        return next(each["state"] for each in tk.report().patches if each["name"] == "custom.ResetNorm")

    tk.enable()
    pickled = pickler.dumps(ResetNorm())
    assert state() == "applied"
    pickle.loads(pickled)(randn(2, WIDTH))
    assert (state(), kernel_calls()) == ("skipped", {})


def test_classes_of_one_name_from_inside_a_function_each_get_their_own_formula():
    def make(eps):
        class Rescale(torch.nn.Module):
            def forward(self, x):
                return x / torch.sqrt((x * x).mean(-1, keepdim=True) + eps)

        return Rescale()

    x = randn(2, WIDTH)
    tk.enable()
    for eps in (0.1, 2.0):
        assert_rounded(make(eps)(x), F.rms_norm(x.double(), (WIDTH,), eps=eps))
    assert kernel_calls() == {"rms_norm": 2}


def test_a_class_with_no_norm_is_not_kept_alive():
    tk.enable()
    kind = weakref.ref(type(type("Passing", (torch.nn.Module,), {"forward": lambda self, x: x})()))
    gc.collect()
    assert kind() is None


def test_a_class_whose_forward_is_replaced_later_gets_a_row(load):
    tk.enable()
    (module := load(NORMS)).RMSNorm(WIDTH)
    assert list(rows_of(module)) == ["custom.RMSNorm"]
    module.RMSNorm.forward = lambda self, x: x
    assert [each["state"] for each in rows_of(module).values() if "has since put" in each["reason"]] == ["skipped"]


@pytest.mark.parametrize("name", OPS)
def test_one_name_excludes_all_of_a_norm(name, load):
    layer = getattr(module := load(NORMS), name)(WIDTH).to(DEVICE)
    tk.enable()
    [(short, row)] = rows_of(module).items()
    assert short == {"WithHelper": "custom.norm", "Inline": "custom.Inline.forward"}.get(name, f"custom.{name}")
    tk.enable(exclude=[row["name"]])
    layer(randn(2, WIDTH))
    assert (kernel_calls(), tk.report().fallbacks) == ({}, [])


@pytest.mark.parametrize("enabled_first", [False, True])
def test_a_norm_in_a_transformers_model_keeps_its_released_name(enabled_first, load):
    import transformers

    class Model(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.layers = torch.nn.Sequential(module.RMSNorm(WIDTH), module.LayerNorm(WIDTH))
            self.post_init()

    module = load(NORMS)
    if enabled_first:
        tk.enable()
    model = Model().to(DEVICE)
    tk.enable()
    model.layers(randn(2, WIDTH))
    assert set(rows_of(module)) == {"transformers.custom.RMSNorm", "transformers.custom.LayerNorm"}
    assert kernel_calls() == {"rms_norm": 1, "layer_norm": 1}


def test_the_classes_of_kernel_libraries_and_of_megatron_are_not_taken(load):
    tk.enable()
    for package in ("liger_kernel", "unsloth", "apex", "fla", "transformer_engine", "megatron"):
        module = load(NORMS, name=f"{package}.made_up_for_a_test")
        for name in OPS:
            getattr(module, name)(WIDTH).to(DEVICE)(randn(2, WIDTH))
        assert (kernel_calls(), tk.report().fallbacks) == ({}, []), package
        named = [package in each["reason"] for each in rows_of(module).values()]
        assert named == ([] if package == "megatron" else [True] * 3), package


STRANGER = """
seen, HAS_KERNEL = [], False

def has_kernel():
    return HAS_KERNEL

class Norm(nn.Module):
    calls = 0

    def forward(self, x, extra=False):
        {}
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)

    {}
"""


EFFECTS = [
    ("seen.append(1)", "", "uses seen"),
    ("self.__dict__['calls'] = 1", "", "changes its module"),
    ("self.__setattr__('calls', 1)", "", "changes its module"),
    ("torch.cuda.empty_cache()", "", "calls empty_cache"),
    ("torch.set_printoptions()", "", "calls set_printoptions"),
    ("pass", "def __del__(self): seen.append(1)", "__del__"),
    ("pass", "def __getattr__(self, name): return super().__getattr__(name)", "a way of its own"),
    ("if extra or has_kernel(): import os", "", "imports a module"),
]


def test_a_forward_with_an_effect_is_never_probed(load):
    tk.enable()
    for statement, method, reason in EFFECTS:
        layer = (module := load(STRANGER.format(statement, method))).Norm()
        layer(randn(2, WIDTH))
        assert reason in rows_of(module)["custom.Norm"]["reason"]
        assert (kernel_calls(), len(module.seen)) == ({}, statement.startswith("seen")), reason


@pytest.mark.parametrize("condition", ["HAS_KERNEL", "has_kernel()", "has_kernel() and not extra"])
def test_a_branch_for_other_hardware_counts_only_once_its_flag_is_set(condition, load):
    tk.enable()
    module, x = load(STRANGER.format(f"if {condition}: import os; return 2 * x", "")), randn(2, WIDTH)
    assert_rounded(module.Norm()(x), F.rms_norm(x.double(), (WIDTH,), eps=0.1))
    module.HAS_KERNEL = True
    assert torch.equal(module.Norm()(x), 2 * x)
    assert kernel_calls() == {"rms_norm": 1}


def test_an_mlp_that_joins_a_built_model_has_a_row_until_enable_is_called_again(load):
    source = """
    class LateMLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return F.silu(self.gate(x)) * self.up(x)
    """
    tk.enable()
    model, module = tiny_qwen3(), load(source)
    model.model.layers[0].mlp = module.LateMLP().to(DEVICE)
    assert "joined its model after" in rows_of(module)["transformers.custom.LateMLP.activation"]["reason"]
    tk.enable()
    model(torch.randint(50, (1, 3), device=DEVICE))
    assert [each["state"] for each in rows_of(module).values()] == ["applied"]
    assert kernel_calls()["gated_activation"] == 1


def sana(diffusers):
    """It has diffusers' own RMSNorm."""
    heads = {"num_attention_heads": 2, "attention_head_dim": 8}
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
    sizes = {"in_channels": 4, "out_channels": 4, "num_layers": 1, "caption_channels": 8, "sample_size": 4}
    model = diffusers.SanaTransformer2DModel(**heads, **cross, **sizes, qk_norm="rms_norm_across_heads")
    return model, (2, 4, 4, 4), "RMSNorm"


def wan(diffusers):
    heads = {"num_attention_heads": 2, "attention_head_dim": 12}
    sizes = {"in_channels": 4, "out_channels": 4, "num_layers": 1, "text_dim": 8, "freq_dim": 16, "ffn_dim": 16}
    return diffusers.WanTransformer3DModel(**heads, **sizes, rope_max_seq_len=8), (2, 4, 1, 4, 4), "FP32LayerNorm"


@pytest.mark.integration
@pytest.mark.usefixtures("few_candidates")
@pytest.mark.parametrize(("build", "enabled_first"), [(sana, True), (wan, False)])
def test_a_tiny_diffusers_transformer_trains_on_the_kernels_with_the_stock_losses(build, enabled_first):
    diffusers = pytest.importorskip("diffusers")
    trained, called = [], []
    for is_on in (False, True):
        if is_on and enabled_first:
            tk.enable(warmup_steps=2)
        torch.manual_seed(0)
        model, shape, own = build(diffusers)
        x, text, timestep = randn(*shape), randn(2, 3, 8), torch.tensor([10, 500], device=DEVICE)
        if is_on:
            tk.enable(warmup_steps=2)
            for layer in model.modules():
                if type(layer).__name__ in ("RMSNorm", "LayerNorm", "FP32LayerNorm"):
                    layer.register_forward_hook(lambda layer, *_: called.append(type(layer)))
        predict = functools.partial(model.to(DEVICE), x, encoder_hidden_states=text, timestep=timestep)
        trained.append(losses(model, lambda _, predict=predict, x=x: F.mse_loss(predict().sample, x), 3))
    assert trained[1] == pytest.approx(trained[0], rel=1e-3)
    assert getattr(diffusers.models.normalization, own) in called
    assert (sum(kernel_calls().values()), tk.report().fallbacks) == (len(called), [])
