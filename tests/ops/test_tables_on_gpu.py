"""What the interpreter cannot show of bags: large batches, assertions, streams, graphs and compiles."""

import copy

import pytest
import torch
import torch.nn.functional as F

import tuned_kernels as tk
from helpers import assert_rounded, check_tables, draw_bags, exact_adagrad_, widened
from processes import run_python

pytestmark = pytest.mark.gpu
SHAPES = [(10, 16), (3000, 64), (200_000, 128), (50_000, 256), (999, 21), (999, 512)]


def make(shapes=SHAPES, optimizer="rowwise_adagrad"):
    with torch.device("cuda"):
        return tk.nn.EmbeddingTables(shapes, optimizer=optimizer, lr=0.5)


def draw(layer, size):
    """Ids, offsets and upstream gradients."""
    batches = [draw_bags(len(table), torch.randint(1, 41, (size,)).tolist()) for table in layer.weights]
    return *zip(*batches, strict=True), [torch.randn(size, table.shape[1], device="cuda") for table in layer.weights]


def train(layer, ids, offsets, upstream):
    torch.autograd.backward(layer(ids, offsets), upstream)
    return layer


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_twenty_large_steps_give_the_same_bits_with_no_wait_and_match_float64():
    layer = make()
    batch = draw(layer, 8192)
    first = train(copy.deepcopy(layer), *batch)
    for index, (table, state, ids, offsets, upstream) in enumerate(zip(*widened(layer), *batch, strict=True)):
        (grad,) = torch.autograd.grad(F.embedding_bag(ids, table, offsets, mode="sum"), table, upstream.double())
        exact = table.detach() - layer.lr * exact_adagrad_(state, grad, layer.eps)
        assert_rounded(first.weights[index].detach(), exact, slack=1e-4)
    for _ in range(20):
        twin = copy.deepcopy(layer)
        torch.cuda.set_sync_debug_mode("error")
        try:
            train(twin, *batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_same(twin, first)
    assert not tk.report().fallbacks


@pytest.mark.parametrize(
    ("ids", "offsets", "message"), [([0, 4], [0, 1], "outside its table"), ([0, 1], [0, 3], "pass the end")]
)
def test_bad_input_is_an_assertion_that_names_its_cause(ids, offsets, message):
    program = f"""
        import torch, tuned_kernels as tk
        layer = tk.nn.EmbeddingTables([(4, 8)], optimizer="sgd").cuda()
        layer([torch.tensor({ids}).cuda()], [torch.tensor({offsets}).cuda()])
        torch.cuda.synchronize()
    """
    assert message in run_python(program, status=1, CUDA_LAUNCH_BLOCKING=None).stderr


def test_a_captured_step_replays_on_new_ids():
    layer = make(SHAPES[:2])
    batch = draw(layer, 300)
    twin, graph = train(copy.deepcopy(layer), *batch), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        train(layer, *batch)
    graph.replay()
    for ids in batch[0]:
        ids.random_(10)
    train(twin, *batch)
    graph.replay()
    assert_same(layer, twin)


def test_a_forward_on_another_stream_is_updated_before_the_callers_stream_goes_on():
    layer, stream = make(SHAPES[:2]), torch.cuda.Stream()
    ids, offsets, upstream = draw(layer, 300)
    twin = train(copy.deepcopy(layer), ids, offsets, upstream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        loss = sum((pooled * grad).sum() for pooled, grad in zip(layer(ids, offsets), upstream, strict=True))
    loss.backward()
    assert_same(layer, twin)


def test_no_batch_compiles_after_the_freeze(few_candidates):
    tk.enable(route="auto", strict=True)
    layer, bag = make([(99, 16), (99, 40)]), torch.nn.EmbeddingBag(99, 72, device="cuda")
    for lengths in ([1], [16], [0, 1] * 600, [40] * 1025):
        check_tables(layer, [draw_bags(99, lengths) for _ in range(2)])
        bag(*draw_bags(99, lengths * 26)).sum().backward()  # the last is too large to be routed
        if not tk.report().frozen:
            tk.freeze()
    report = tk.report()
    assert (report.tunings, report.compiles_after_freeze, report.misses) == (4, 0, 0)
    assert report.calls["embedding_bag"] == {"triton": 1, "torch": 3}
