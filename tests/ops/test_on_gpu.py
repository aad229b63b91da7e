"""What the interpreter cannot show: 64-bit offsets, streams, graphs, routes, compiles and memory."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import triton

import tuned_kernels as tk
from helpers import assert_rounded, exact_embedding_grad, exact_norm, randn
from tuned_kernels import ops

pytestmark = pytest.mark.gpu
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


@pytest.fixture
def much_memory():
    if torch.cuda.get_device_properties(0).total_memory < 48 * 2**30:
        pytest.skip("needs a GPU with 48 GiB")
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def compiles(monkeypatch):
    seen = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **details: seen.append(details["src"].name))
    return seen


def check_last_rows(op, x, others, parameters):
    """Only the last rows have an upstream gradient, so they alone make the parameters' too."""
    upstream = torch.zeros(x.shape, dtype=x.dtype, device="cuda")
    upstream[-9:].normal_()
    y = getattr(ops, op)(x.requires_grad_(), *others, *parameters)
    y = y[0] if isinstance(y, tuple) else y
    grad_x, *grads = torch.autograd.grad(y, (x, *parameters), upstream)
    wide = [
        each.detach().double().requires_grad_() for each in (x[-9:], *(other[-9:] for other in others), *parameters)
    ]
    exact = exact_norm(op, *wide, total_dtype=x.dtype)
    exact = exact[0] if isinstance(exact, tuple) else exact
    exact_grads = torch.autograd.grad(exact, (wide[0], *wide[1 + len(others) :]), upstream[-9:].double())
    for result, reference in zip((y[-9:], grad_x[-9:], *grads), (exact, *exact_grads), strict=True):
        assert_rounded(result.detach(), reference.detach())
    assert tk.report().calls[op]["torch"] == 0


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("rows", "width"), [(524296, 4096), (2**23 + 8, 256), (524500, 4095), (32776, 65536)])
def test_the_last_rows_past_two_to_the_31_elements_are_right(rows, width, much_memory):
    x, vector = torch.randn(rows, width, **BF16), randn(width, dtype=torch.bfloat16)
    check_last_rows("layer_norm", x, [], [vector, randn(width, dtype=torch.bfloat16)])
    check_last_rows("l2_norm", x, [], [])
    for op in ("add_rms_norm", "gated_rms_norm"):
        check_last_rows(op, x, [x.detach()], [vector])


@pytest.mark.xdist_group("large")
def test_more_than_two_to_the_31_rows_are_right(much_memory):
    check_last_rows("rms_norm", torch.randn(2**31 + 9, 2, **BF16), [], [randn(2)])


@pytest.mark.xdist_group("large")
def test_a_small_slice_of_a_huge_buffer_is_right(much_memory):
    buffer = torch.randn(2**17 + 64, 2**14, **BF16)
    check_last_rows("rms_norm", buffer[:, 256:384], [], [randn(128)])
    check_last_rows("rms_norm", buffer[:, 256:512].view(-1, 2, 128).transpose(0, 1)[1], [], [randn(128)])


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_reach_rows_past_two_to_the_31_elements(dtype, much_memory):
    table, grad = torch.zeros(2**19 + 8, 4096, **BF16), torch.randn(100, 4096, **BF16)
    ids = torch.randint(8, (100,), device="cuda", dtype=dtype)
    ops.embedding_backward_(table, ids + 2**19, grad)
    assert_rounded(table[2**19 :], exact_embedding_grad(ids, grad, 8))
    assert not table[: 2**19].any()


@pytest.mark.parametrize(("vocabulary", "width", "tokens"), [(50304, 768, 65537), (2, 768, 16384), (10**6, 64, 300001)])
def test_twenty_large_backwards_give_the_same_bits_with_little_scratch_and_no_wait(vocabulary, width, tokens):
    ids, grad = (torch.rand(tokens, device="cuda") ** 6 * vocabulary).long(), torch.randn(tokens, width, **BF16)
    first = ops.embedding_backward_(torch.zeros(vocabulary, width, device="cuda"), ids, grad)
    assert_rounded(first, exact_embedding_grad(ids, grad, vocabulary), slack=1e-4)
    table = torch.empty_like(first)
    for _ in range(20):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.cuda.set_sync_debug_mode("error")
        ops.embedding_backward_(table.zero_(), ids, grad)
        torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.max_memory_allocated() - before < grad.nbytes / 5 + 64 * tokens
        assert torch.equal(table, first)


def model_of(width):
    return torch.nn.Sequential(tk.nn.Embedding(99, width), tk.nn.RMSNorm(width), tk.nn.LayerNorm(width)).to(**BF16)


def run(model, ids):
    y = model(ids)
    return y.detach(), *torch.autograd.grad(y.float().square().sum(), list(model.parameters()))


def test_no_token_count_compiles_after_a_warm_up_of_small_batches_though_a_new_width_does(compiles, few_candidates):
    tk.enable(route="auto")
    model = model_of(208)
    run(model, torch.randint(99, (16,), device="cuda"))
    assert tk.report().calls["rms_norm"] == {"triton": 0, "torch": 1}
    tk.freeze()
    compiles.clear()
    for tokens in (0, 1, 16, 128, 1024, 1025, 65536, 65537, 131073):
        run(model, ids := torch.randint(99, (tokens,), device="cuda"))
        with torch.inference_mode():
            model(ids)
    report = tk.report()
    assert (compiles, report.compiles_after_freeze, report.misses, report.calls["rms_norm"]["triton"]) == ([], 0, 0, 6)
    ops.l2_norm(randn(4, 216, grad=False))
    assert (compiles, tk.report().compiles_after_freeze, tk.report().misses) == (["norm_forward"], 1, 1)


def test_another_librarys_kernel_is_frozen_and_the_cause_of_its_compiles_is_named(few_candidates):
    import triton.language as tl

    @triton.autotune([triton.Config({"block": size}) for size in (32, 64)], key=["count"])
    @triton.jit
    def fill(out, count: tl.constexpr, block: tl.constexpr):
        tl.store(out + tl.arange(0, block), count)

    out = torch.empty(64, device="cuda")
    tk.enable()
    fill[(1,)](out, 5)
    tk.freeze()
    fill[(1,)](out, 6)
    report = tk.report()
    assert (out[0].item(), report.tunings, report.tunings_after_freeze, report.compiles_after_freeze) == (6, 1, 0, 1)
    assert [(each["argument"], each["count"]) for each in report.recompiles] == [("count", 1)]


def test_a_small_call_keeps_its_dtype_under_autocast():
    tk.enable(route="auto")
    with torch.autocast("cuda"):
        assert ops.layer_norm(randn(2, 64, dtype=torch.bfloat16)).dtype == torch.bfloat16
        assert ops.rms_norm(randn(2, 64, dtype=torch.bfloat16)).dtype == torch.bfloat16


@pytest.mark.parametrize("frozen_first", [False, True])
def test_a_graph_captured_on_a_new_width_replays_right_across_a_freeze(frozen_first, few_candidates):
    if frozen_first:
        tk.freeze()
    model, ids = model_of(232 + 8 * frozen_first), torch.randint(99, (700,), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(model, ids)
        tk.freeze()
        assert tk.report().tunings == 0
    ids.random_(99)
    expected = run(model, ids)
    tk.step()
    assert tk.report().tunings == 5
    graph.replay()
    assert all(map(torch.equal, captured, expected))


def test_a_launch_goes_to_the_current_stream():
    x, stream = torch.zeros(64, 256, device="cuda"), torch.cuda.Stream()
    ops.rms_norm(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        y = ops.rms_norm(x.fill_(3))
    stream.synchronize()
    torch.testing.assert_close(y, torch.ones_like(y))


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("writer", ["kernel", "copy", "other stream"])
def test_a_norm_that_is_scheduled_early_waits_for_what_writes_its_input(writer, captured):
    source, weight = randn(8192, 4096, dtype=torch.bfloat16, grad=False), randn(4096, dtype=torch.bfloat16)
    x, upstream = torch.zeros_like(source, requires_grad=True), torch.zeros_like(source)
    other, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def write(target):
        current = torch.cuda.current_stream()
        other.wait_stream(current)
        with torch.cuda.stream(other if writer == "other stream" else current):
            target.data.zero_()
            target.data.copy_(source) if writer == "copy" else torch.mul(source, 1, out=target.data)
        current.wait_stream(other)
        return target

    def step():
        y = ops.rms_norm(write(x), weight)
        return y.detach(), *torch.autograd.grad(y, (x, weight), write(upstream))

    step()
    y = ops.rms_norm(x, weight)
    expected = y.detach(), *torch.autograd.grad(y, (x, weight), upstream)
    del y
    if captured:
        with torch.cuda.graph(graph):
            results = step()
        graph.replay()
    assert all(map(torch.equal, results if captured else step(), expected))


def test_partial_sums_that_are_dropped_from_the_cache_harm_no_neighbour_and_no_later_owner():
    x, weight, bias = (randn(*shape) for shape in ((300, 4099), (4099,), (4099,)))
    y, upstream = ops.layer_norm(x, weight, bias), torch.randn_like(x)
    first = torch.autograd.grad(y, (weight, bias), upstream, retain_graph=True)
    assert_rounded(first[1], upstream.double().sum(0))
    kept = []
    for turn in range(40):
        assert all(map(torch.equal, torch.autograd.grad(y, (weight, bias), upstream, retain_graph=True), first))
        kept.append(torch.full((2**18 + turn,), turn, dtype=torch.uint8, device="cuda").repeat(5))
    assert all((each == turn).all() for turn, each in enumerate(kept))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_run_there():
    x = torch.randn(5, 64, device="cuda:1")
    torch.testing.assert_close(ops.rms_norm(x), F.rms_norm(x, (64,), eps=1e-6))
    assert torch.cuda.current_device() == 0


def test_the_public_launch_gives_the_same_bits(monkeypatch):
    from tuned_kernels.runtime import build, triton_internals

    model, ids = model_of(256), torch.randint(99, (700,), device="cuda")
    direct = run(model, ids)
    monkeypatch.setattr(triton_internals, "has_direct_launch", lambda: False)
    monkeypatch.setattr(build, "_launches", {})
    tk.enable()
    assert all(map(torch.equal, run(model, ids), direct))
    assert all("_public" in launch.__qualname__ for launch in build._launches.values())


def test_a_freeze_with_no_memory_to_tune_in_keeps_the_defaults(few_candidates):
    model, ids = model_of(264), torch.randint(99, (64,), device="cuda")
    expected = run(model, ids)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 2**25) / torch.cuda.get_device_properties(0).total_memory
    )
    ballast = []  # for the free parts of blocks that earlier tests have left reserved
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(2**24, dtype=torch.uint8, device="cuda"))
        del ballast[-1:]
        tk.freeze()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        ballast.clear()
        torch.cuda.empty_cache()
    assert tk.report().frozen
    assert "keep their defaults: OutOfMemoryError" in tk.report().warnings[0]
    assert all(map(torch.equal, run(model, ids), expected))


def test_a_patched_embedding_leaves_small_batches_to_pytorch_and_is_ready_for_large_ones(compiles, few_candidates):
    tk.enable(route="auto")
    layer = torch.nn.Embedding(99, 272, **BF16)
    run(layer, torch.randint(99, (3072,), device="cuda"))
    tk.freeze()
    compiles.clear()
    run(layer, torch.randint(99, (3073,), device="cuda"))
    assert (tk.report().calls["embedding"], compiles) == ({"triton": 1, "torch": 1}, [])
