"""Set-ups in which a fused optimizer would train wrongly."""

import copy
import gc
import importlib.util

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import megatron_gpt
import tuned_kernels as tk
from helpers import DEVICE
from processes import run_python, run_ranks


class Model(torch.nn.Module):
    def __init__(self, optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.head = tk.nn.EmbeddingTables([(4, 8)], optimizer=optimizer), torch.nn.Linear(8, 1)

    def forward(self, row):
        return self.head(*self.tables([torch.tensor([[row]], device=self.head.weight.device)], [None])).sum()


def changed_rows(model, step):
    before = model.tables.weights[0].detach().clone()
    step()
    return (model.tables.weights[0] != before).any(1).nonzero().flatten().tolist()


def train_wrapped(rank, join):
    join()
    hidden = DistributedDataParallel(Model("sgd"))
    gc.freeze()
    fused = DistributedDataParallel(Model("sgd"))
    for call in (fused.module, fused, hidden):
        with pytest.raises(RuntimeError, match=r"replicated under DistributedDataParallel.*drift apart"):
            call(rank)
    with torch.no_grad():
        fused(rank)
    gc.unfreeze()

    def ignoring(*names):
        model = Model("rowwise_adagrad")
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        return DistributedDataParallel(model)

    with pytest.raises(RuntimeError, match="replicated"):  # it would overwrite each rank's state with rank 0's
        ignoring("tables.weights.0")(rank)
    with pytest.raises(RuntimeError, match="under FSDP"):
        fully_shard(Model("sgd"), mesh=init_device_mesh("cpu", (2,)))(rank)

    own, ordinary = ignoring("tables.weights.0", "tables.state.0"), DistributedDataParallel(Model(None))
    ordinary(rank).backward()
    averaged = ordinary.module.tables.weights[0].grad.any(1).tolist()
    return changed_rows(own.module, lambda: own(rank).backward()), averaged


def test_replicas_are_refused_on_every_rank_and_a_ranks_own_tables_and_ordinary_gradients_are_not():
    averaged = [True, True, False, False]
    assert run_ranks(train_wrapped, 2, on_cpu=True) == [([0], averaged), ([1], averaged)]


def train_under_megatron(rank, join):
    megatron_gpt.enter(join)
    model, job = Model("sgd").cuda(), megatron_gpt.Job()
    model.config = megatron_gpt.make_config(job)
    with pytest.raises(RuntimeError, match="replicated"):
        megatron_gpt.wrap(model, job)(rank)


def test_megatrons_replicas_are_refused():
    if not importlib.util.find_spec("megatron"):
        pytest.skip("needs Megatron-Core")
    assert run_ranks(train_under_megatron, 1) == [None]


def test_a_scaler_is_refused_before_any_update_while_it_is_on():
    def refused():
        with pytest.raises(RuntimeError, match=r"GradScaler on.*scaled gradients"):
            scaler.scale(model(1)).backward()

    model, scaler = Model("sgd").to(DEVICE), torch.amp.GradScaler(DEVICE, enabled=False)
    assert changed_rows(model, lambda: scaler.scale(model(1)).backward()) == [1]
    scaler = torch.amp.GradScaler(DEVICE)
    assert changed_rows(model, refused) == []
    ordinary = Model(None).to(DEVICE)
    scaler.scale(ordinary(1)).backward()
    assert ordinary.tables.weights[0].grad[1].all()
    scaler.cycle, scaler = scaler, None
    assert changed_rows(model, lambda: model(2).backward()) == [2]


@pytest.mark.parametrize("obtain", [lambda scaler: scaler, copy.deepcopy], ids=["built", "copied"])
def test_a_scaler_that_comes_later_is_refused_as_another_reference_to_its_class_goes(obtain):
    model, references = Model("sgd").to(DEVICE), [torch.amp.GradScaler]
    model(1).backward()
    references.clear()
    scaler = obtain(torch.amp.GradScaler(DEVICE))
    with pytest.raises(RuntimeError, match="GradScaler on"):
        scaler.scale(model(1)).backward()
    del scaler


def test_the_heap_is_not_searched_at_every_step(monkeypatch):
    model = Model("sgd").to(DEVICE)
    model(1).backward()
    monkeypatch.setattr(gc, "get_objects", None)
    assert changed_rows(model, lambda: model(2).backward()) == [2]


def test_a_parametrized_table_is_refused():
    model = Model("sgd").to(DEVICE)
    torch.nn.utils.parametrize.register_parametrization(model.tables.weights, "0", torch.nn.Tanh())
    with pytest.raises(RuntimeError, match="temporary copy"):
        model(1)


class Engine(torch.nn.Module):
    """Another library's data-parallel wrapper. Like DeepSpeed's, it gets around `Module.__setattr__`."""

    def __init__(self, model):
        super().__init__()
        self._modules["module"] = model
        for parameter in model.parameters():
            torch.distributed.broadcast(parameter.detach(), 0)

    def forward(self, row):
        return self.module(row)


def train_under_other_wrappers(rank, join):
    from torch.distributed._composable.replicate_with_fsdp import replicate

    def refused(call, cause):
        with pytest.raises(RuntimeError, match=f"cannot run replicated under .*{cause}.*drift apart"):
            call(rank)

    join()
    mesh, own = init_device_mesh("cpu", (2,)), Model("sgd")
    refused(replicate(Model("sgd"), mesh=mesh), "replicate")
    engine = Engine(Model("sgd"))
    refused(engine.module, "Engine")
    engine.eval()(rank).backward()

    late = Model("sgd")
    late(rank).backward()
    engine = Engine(late)
    gc.freeze()
    refused(engine, "Engine")
    gc.unfreeze()

    hooked = [Model("sgd"), Model("sgd")]
    hooked[0].tables.weights[0].register_post_accumulate_grad_hook(lambda table: None)
    accumulator = torch.autograd.graph.get_gradient_edge(hooked[1].tables.weights[0]).node
    accumulator.register_hook(lambda *_: None)
    for model in hooked:
        refused(model, "hooked their gradients")

    own.head, ignored = Engine(own.head), Model("sgd")
    own.head.weight = own.head.module.weight
    replicate(ignored, mesh=mesh, ignored_params=set(ignored.tables.parameters()))
    rows = [changed_rows(model, lambda model=model: model(rank).backward()) for model in (own, ignored)]
    gc.get_objects = None  # the heap is searched only once
    return rows, changed_rows(own, lambda: own(rank).backward())


def test_replicate_and_other_libraries_wrappers_are_refused_and_tables_outside_them_are_not():
    assert run_ranks(train_under_other_wrappers, 2, on_cpu=True) == [([[0], [0]], [0]), ([[1], [1]], [1])]


def test_a_scaler_is_refused_whatever_the_settings_and_though_the_heap_is_frozen():
    program = f"""
        import gc, os, pytest, torch, tuned_kernels as tk
        layer = tk.nn.EmbeddingTables([(4, 8)], optimizer="sgd").to("{DEVICE}")
        scaler, ids = torch.amp.GradScaler("{DEVICE}"), torch.ones(1, 1, dtype=torch.int64, device="{DEVICE}")
        gc.freeze()
        for switch in (lambda: tk.enable(exclude="*"), tk.disable):
            switch()
            (pooled,) = layer([ids], [None])
            with pytest.raises(RuntimeError, match="GradScaler on"):
                scaler.scale(pooled.sum()).backward()
        print("refused", flush=True)
        os._exit(0)  # autograd's thread for a GPU may still be dropping the error, and aborts if Python shuts down
    """
    assert run_python(program).stdout == "refused\n"


def test_compiled_autograd_is_refused_since_it_would_never_update():
    def refused():
        compiling = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
        with pytest.raises(RuntimeError, match="under compiled autograd"), compiling:
            loss.backward()

    model = Model("sgd").to(DEVICE)
    loss = model(1)
    assert changed_rows(model, refused) == []
    assert changed_rows(model, lambda: model(2).backward()) == [2]
