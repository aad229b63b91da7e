"""Private names of torch and Triton: each test fails if one has moved, or means something else."""

import inspect
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from helpers import DEVICE, h100, randn
from tuned_kernels import ops
from tuned_kernels.ops.norms.keys import Norm, NormForwardKey
from tuned_kernels.runtime import build, modes, torch_internals, triton_internals
from tuned_kernels.tuning import families


def test_interception_is_seen_only_under_a_transform_or_a_trace():
    seen = []

    def look(x):
        seen.append(modes.interception())
        return x * 2

    look(torch.ones(2))
    torch.func.vmap(look)(torch.ones(2))
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    assert [bool(each) for each in seen] == [False, True, True]


def test_a_backward_is_noticed_and_its_callback_runs_at_its_end():
    events, x = [], torch.ones(1, requires_grad=True)

    def hook(grad):
        events.append(torch_internals.in_backward())
        torch_internals.after_backward(lambda: events.append(x.grad.item()))

    x.register_hook(hook)
    (3 * x).backward()
    assert [*events, torch_internals.in_backward()] == [True, 3, False]


def test_a_leafs_hooks_are_seen_and_so_is_whether_a_backward_will_accumulate():
    x, seen = torch.ones(1, requires_grad=True), []
    for register in (x.register_hook, x.register_post_accumulate_grad_hook):
        with register(lambda _: None):
            assert torch_internals.has_gradient_hooks(x)
        assert not torch_internals.has_gradient_hooks(x)
    y = x + 1
    y.register_hook(lambda _: seen.append(torch_internals.will_accumulate(y.grad_fn.next_functions[0][0])))
    torch.autograd.grad(y, x)
    y.backward()
    assert seen == [False, True]


def test_the_depth_of_optimizer_steps_is_read_from_the_stack():
    depths, inner = [], torch.optim.SGD([randn(1)])
    with register_optimizer_step_post_hook(lambda *_: depths.append(torch_internals.optimizer_step_depth())):
        torch.optim.SGD([randn(1)]).step(inner.step)
    assert depths == [2, 1]


@pytest.mark.parametrize("operator", ["rms_norm", "layer_norm"])
def test_the_autocast_policy_is_that_of_the_operator(operator):
    with torch.autocast(DEVICE, torch.bfloat16):
        dtype = getattr(torch, operator)(randn(2, 8, dtype=torch.bfloat16), (8,)).dtype
    assert torch_internals.autocasts_to_fp32(operator, DEVICE) == (dtype == torch.float32)


def test_tritons_launcher_still_takes_what_the_direct_launch_gives():
    from triton.compiler import CompiledKernel

    assert triton_internals.has_direct_launch()
    assert (
        "self.run(grid[0], grid[1], grid[2], stream, self.function, self.packed_metadata, launch_metadata,"
        in inspect.getsource(CompiledKernel)
    )
    assert callable(CompiledKernel._init_handles)


def test_bf16_is_rounded_to_nearest_even_as_on_a_gpu():
    x = torch.tensor([[1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-12, 2**-130]], device=DEVICE)
    ids = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    assert torch.equal(ops.embedding_backward_(torch.zeros_like(x, dtype=torch.bfloat16), ids, x), x.bfloat16())


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one():
    current_device, current_stream = torch_internals.cuda_accessors()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert current_stream(current_device()) == stream.cuda_stream


def test_a_flat_buffer_is_what_torch_empty_gives():
    place = torch.empty(0, device=DEVICE).device
    allocate = torch_internals.allocator(place)
    buffer = allocate((5,), (1,), torch.bfloat16)
    assert (type(buffer), buffer.shape, buffer.dtype, buffer.device) == (torch.Tensor, (5,), torch.bfloat16, place)
    assert callable(torch._C._dynamo.guards._empty_strided_cuda)
    with pytest.raises(torch.OutOfMemoryError if buffer.is_cuda else RuntimeError):
        allocate((2**50,), (1,), torch.float32)


def test_a_direct_launch_passes_addresses_and_then_scalars(monkeypatch):
    key = NormForwardKey(Norm("rms", 8, "float32", "float32"))
    (variant,), run, x = families.variants(key, families.candidates(key, h100())[0], h100()), mock.Mock(), torch.ones(8)
    monkeypatch.setattr(triton_internals, "direct_launch", lambda compiled: (run, ("function", "metadata")))
    monkeypatch.setattr(torch_internals, "cuda_accessors", lambda: (None, "stream of {}".format))
    build._direct(None, variant, h100())(3, 2, (x, *[None] * 7), "x's layout", "other's", 1, 0.5, 0)
    arguments = (x.data_ptr(), *[0] * 7, "x's layout", "other's", 1, 0.5, 0, None)
    run.assert_called_once_with(3, 2, 1, "stream of 0", "function", "metadata", *arguments)
