"""Gradients under DDP, FSDP2 and sequence parallelism, on gloo ranks."""

import copy

import pytest
import torch

import tuned_kernels as tk
from processes import run_ranks


def make_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(11, 16),
        torch.nn.RMSNorm(16),
        torch.nn.Linear(16, 16),
        torch.nn.LayerNorm(16),
        torch.nn.Linear(16, 11),
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model[4].weight = model[0].weight
    return model


def data_parallel(rank, join, wrapper):
    from torch.distributed.fsdp import fully_shard

    join()
    model, ids = make_model(), torch.randint(11, (2, 9))
    exact = copy.deepcopy(model).double()
    exact(ids).square().mean().backward()
    tk.enable()
    if wrapper == "FSDP2":
        for module in (model[1], model[3], model):
            fully_shard(module)
    wrapped = model if wrapper == "FSDP2" else torch.nn.parallel.DistributedDataParallel(model)
    wrapped(ids[rank]).square().mean().backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(
            ours.grad.full_tensor() if wrapper == "FSDP2" else ours.grad, theirs.grad.float(), rtol=1e-4, atol=1e-4
        )
    return tk.report().to_dict()


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_data_parallel_gradients_match_float64(wrapper):
    for report in run_ranks(data_parallel, 2, wrapper, on_cpu=True):
        assert [report["calls"][op] for op in ("embedding", "rms_norm", "layer_norm")] == [
            {"triton": 1, "torch": 0}
        ] * 3


def sequence_parallel(rank, join):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

    join()
    mesh, model, grads = init_device_mesh("cpu", (2,)), make_model(), []
    tk.enable()
    for stock in (model[1], model[3]):
        for placement, tokens in ((Shard(1), 7), (Shard(0), 4), (Shard(1), 1), (Replicate(), 3)):
            exact, layer = (
                copy.deepcopy(stock).double(),
                parallelize_module(copy.deepcopy(stock), mesh, SequenceParallel()),
            )
            whole, upstream = torch.randn(2, tokens, 16).requires_grad_(), torch.randn(2, tokens, 16)
            exact(whole.double()).backward(upstream.double())
            x, upstream = (distribute_tensor(each.detach(), mesh, [placement]) for each in (whole, upstream))
            with CommDebugMode() as traffic:
                y = layer.forward(x.requires_grad_())
                # Not into `x.grad`: for uneven shards, torch 2.11 gathers when it stores a leaf's gradient.
                grad_x, grad_weight = torch.autograd.grad(y, (x, layer.weight), upstream)
            assert (traffic.get_total_counts(), y.placements, y.shape) == (0, (placement,), whole.shape)
            grads.append(grad_weight.full_tensor().tolist())
            torch.testing.assert_close(torch.tensor(grads[-1]), exact.weight.grad.float(), rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(grad_x.full_tensor(), whole.grad, rtol=1e-4, atol=1e-4)

    layer(torch.randn(2, 3, 16)).sum().backward()  # as SequenceParallel's own hooks call it
    calls = tk.report().calls["layer_norm"]["triton"]

    def outcome():
        try:
            return model[3](distribute_tensor(torch.ones(2, 4, 16), mesh, [Shard(1)])).placements
        except RuntimeError as error:
            return str(error)

    with_plain_weight = outcome()
    tk.disable()
    assert with_plain_weight == outcome()
    return grads, calls


def test_sequence_parallel_norms_run_on_their_shards_with_no_communication():
    (first, first_calls), (second, second_calls) = run_ranks(sequence_parallel, 2, on_cpu=True)
    assert first == second
    assert (first_calls, second_calls) == (5, 4)  # the second rank's share of one token is empty


def between_parallel_linears(rank, join):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

    join()
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(2, 4, 16)
    model = nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 16), nn.Linear(16, 16, bias=False), nn.LayerNorm(16))
    exact = copy.deepcopy(model).double()
    exact(x.double()).sin().sum().backward()
    plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    tk.enable()
    model(x.chunk(2, 1)[rank].requires_grad_()).sin().sum().backward()
    for grad, layer in ((model[0].weight.grad.full_tensor(), exact[0]), (model[3].weight.grad, exact[3])):
        torch.testing.assert_close(grad, layer.weight.grad.float(), rtol=1e-4, atol=1e-4)
    return tk.report().to_dict()


def test_results_of_collectives_in_flight_are_waited_for_and_run_on_the_kernels():
    for report in run_ranks(between_parallel_linears, 2, on_cpu=True):
        assert [report["calls"][op] for op in ("rms_norm", "layer_norm")] == [{"triton": 1, "torch": 0}] * 2


class OneUnused(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.norm = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)
        self.table, self.bags = torch.nn.Embedding(3, 8), torch.nn.EmbeddingBag(3, 8)

    def forward(self, x):
        ids = torch.tensor([[1, 2]])
        return self.used(x), self.norm(x), self.table(ids), self.bags(ids)


def leave_outputs_out_of_the_loss(rank, join):
    join()
    tk.enable()
    model = torch.nn.parallel.DistributedDataParallel(OneUnused(), find_unused_parameters=True)
    model(torch.randn(2, 8))[0].sum().backward()
    with_gradients = [name for name, each in model.module.named_parameters() if each.grad is not None]
    return with_gradients, [tk.report().calls[op]["triton"] for op in ("layer_norm", "embedding", "embedding_bag")]


def test_under_ddp_a_layer_whose_output_is_not_in_the_loss_gets_no_gradient():
    assert run_ranks(leave_outputs_out_of_the_loss, 2, on_cpu=True) == [(["used.weight", "used.bias"], [1, 1, 1])] * 2
