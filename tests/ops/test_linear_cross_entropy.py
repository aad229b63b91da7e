import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from helpers import DEVICE, FLOATS, ON_GPU, kernel_names, randn, refuse_to_build
from losses import check_head, counts, error, exact_loss, labels, limit_chunks, reasons, widened
from tuned_kernels.ops import linear_cross_entropy
from tuned_kernels.ops.losses.chunks import chunk_tokens

EVERY_OPTION = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 3.0, "z_loss": 0.01}
CLASSES, WIDTH = 37, 16
in_one_chunk_or_several = pytest.mark.parametrize("chunk", [100, 4], ids=["one chunk", "several chunks"])
reduced_or_not = pytest.mark.parametrize("reduction", ["mean", "none"])


def head(*tokens, dtype=torch.float32, classes=CLASSES, width=WIDTH, ignored=0.0):
    weight = (randn(classes, width, dtype=dtype) * width**-0.5).detach().requires_grad_()
    return randn(*tokens, width, dtype=dtype), weight, labels(*tokens, classes=classes, ignored=ignored)


def exact_head(x, weight, target, bias=None, **options):
    return exact_loss(F.linear(x, weight, bias), target, **options)


@in_one_chunk_or_several
@reduced_or_not
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_loss_and_all_gradients_match_float64(dtype, reduction, chunk):
    limit_chunks(chunk, CLASSES, dtype)
    bias = randn(CLASSES, dtype=dtype)
    check_head(*head(2, 5, dtype=dtype, ignored=0.3), bias, reduction=reduction, **EVERY_OPTION)


@settings(max_examples=20)
@given(st.data())
def test_any_operands_may_be_frozen_under_any_reduction_and_chunk(data):
    limit_chunks(data.draw(st.sampled_from([3, 100])), CLASSES, torch.float32)
    (x, weight, target), bias = head(7, ignored=data.draw(st.sampled_from([0, 0.5]))), randn(CLASSES)
    target[0] = 1
    needs = data.draw(st.tuples(*[st.booleans()] * 3).filter(any))
    for operand, needed in zip((x, weight, bias), needs, strict=True):
        operand.requires_grad_(needed)
    check_head(x, weight, target, bias, reduction=data.draw(st.sampled_from(["mean", "sum", "none"])))


def test_strided_operands_and_a_single_token_are_right():
    x, weight = randn(5, 3, 2 * WIDTH).transpose(0, 1)[..., ::2], randn(WIDTH, CLASSES).T
    check_head(x, weight, labels(5, 3, classes=CLASSES).T.int(), reduction="none")
    check_head(*head(), reduction="none")


@in_one_chunk_or_several
@reduced_or_not
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_fp32_operands_get_fp32_gradients(dtype, reduction, chunk):
    limit_chunks(chunk, CLASSES, dtype)
    _, (_, grad_weight, _) = check_head(*head(9), randn(CLASSES), dtype=dtype, reduction=reduction)
    assert not torch.equal(grad_weight, grad_weight.to(dtype).float())


@in_one_chunk_or_several
@pytest.mark.parametrize(("dtype", "upstream"), [(torch.float16, 2.0**17), (torch.bfloat16, 1 / 3000)])
def test_a_loss_scale_keeps_the_gradients_of_unlikely_classes(dtype, upstream, chunk):
    limit_chunks(chunk, CLASSES, dtype)
    (x, weight, target), bias = head(32, dtype=dtype), torch.zeros(CLASSES, dtype=dtype, device=DEVICE)
    bias[-1], target = -15, target.clamp(max=CLASSES - 2)  # its probability is below what fp16 can hold
    _, (_, grad) = check_head(x, weight, target, bias, torch.tensor(upstream, device=DEVICE))
    wide = widened(weight)
    (exact,) = torch.autograd.grad(exact_head(x.double(), wide, target, bias.double()) * upstream, wide)
    assert error(grad[-1], exact[-1]) < 0.05


def test_classes_that_are_never_a_label_get_their_small_gradients():
    x, weight, target = head(4, dtype=torch.bfloat16, classes=32768)
    weight.data /= 100
    _, (_, grad) = check_head(x, weight, target % 4, upstream=torch.ones((), device=DEVICE))
    assert error(grad[4:], (x.double().mean(0) / 32768).expand(32764, -1)) < 0.02


def test_the_error_of_the_weights_gradient_does_not_grow_with_the_chunks(launches):
    tokens, most = (4096, 1024) if ON_GPU else (256, 64)  # a launch takes the interpreter a long time
    x, weight, target = head(tokens, dtype=torch.bfloat16, classes=8, width=8)
    wide, errors = widened(weight), []
    (exact,) = torch.autograd.grad(exact_head(x.double(), wide, target), wide)
    for chunks in (1, 16, most):
        limit_chunks(tokens // chunks + (chunks > 1), 8, torch.bfloat16)  # a row's bytes make room for the fp32 sum
        launches.clear()
        errors.append(error(torch.autograd.grad(linear_cross_entropy(x, weight, target), weight)[0], exact))
        assert kernel_names(launches).count("differentiate_logits") == chunks
    assert max(errors) < 1.2 * errors[0]


@pytest.mark.parametrize(
    ("chunk", "reduction", "frozen", "products"),
    [(100, "mean", False, 3), (100, "none", False, 3), (4, "mean", False, 3), (4, "none", False, 4)]
    + [(chunk, reduction, True, 2) for chunk in (100, 4) for reduction in ("mean", "none")],
)
def test_ignored_tokens_and_a_frozen_weight_cost_no_matrix_work(chunk, reduction, frozen, products):
    limit_chunks(chunk, CLASSES, torch.bfloat16)
    x, weight, target = head(15, dtype=torch.bfloat16)
    target[:9] = -100
    with FlopCounterMode(display=False) as counter:
        linear_cross_entropy(x, weight.requires_grad_(not frozen), target, reduction=reduction).sum().backward()
    assert counter.get_total_flops() == products * 2 * 6 * WIDTH * CLASSES
    assert counts("linear_cross_entropy") == {"triton": 1, "torch": 0}


def test_without_gradients_only_the_forward_kernels_run(launches):
    x, weight, target = head(5)
    with torch.inference_mode():
        loss = linear_cross_entropy(x, weight, target)
    assert error(loss, exact_head(x.double(), weight.double(), target)) < 1e-5
    assert kernel_names(launches) == ["summarize_logits", "finish_loss"]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [0, 8])
def test_with_no_counted_token_the_loss_is_pytorchs_and_the_gradients_zero(tokens, reduction):
    (x, weight, target), bias = head(tokens, ignored=1), randn(CLASSES)
    loss = linear_cross_entropy(x, weight, target, bias=bias, reduction=reduction)
    torch.testing.assert_close(loss, F.cross_entropy(x @ weight.T, target, reduction=reduction), equal_nan=True)
    assert not any(grad.any() for grad in torch.autograd.grad(loss.sum(), (x, weight, bias)))


@in_one_chunk_or_several
@reduced_or_not
def test_a_second_backward_a_checkpoint_and_later_edits_give_the_same_gradients(reduction, chunk):
    limit_chunks(chunk, CLASSES, torch.float32)
    x, weight, target = head(9, ignored=0.2)
    shape = target.shape if reduction == "none" else ()
    _, expected = check_head(x, weight, target, upstream=torch.full(shape, 2.0, device=DEVICE), reduction=reduction)
    recomputed = checkpoint(linear_cross_entropy, x, weight, target.clone(), reduction=reduction, use_reentrant=False)
    loss = linear_cross_entropy(x, weight, target, reduction=reduction).mul_(2)
    target.zero_()
    for each in (loss, loss, 2 * recomputed):
        torch.testing.assert_close(torch.autograd.grad(each.sum(), (x, weight), retain_graph=True), expected)


@in_one_chunk_or_several
def test_a_double_backward_and_batched_gradients_match_float64(chunk):
    limit_chunks(chunk, CLASSES, torch.float32)
    (x, weight, target), bias = head(9, ignored=0.2), randn(CLASSES)

    def higher(op, *leaves):
        loss = op(*leaves[:2], target, bias=leaves[2], **EVERY_OPTION)
        batched = torch.autograd.grad(loss, leaves, loss.new_tensor([1, -2]), True, is_grads_batched=True)
        grads = torch.autograd.grad(loss.square(), leaves, create_graph=True)
        return *batched, *torch.autograd.grad(sum(each.square().sum() for each in grads), leaves)

    exact = higher(exact_head, *map(widened, (x, weight, bias)))
    assert max(map(error, higher(linear_cross_entropy, x, weight, bias), exact)) < 1e-5


@reduced_or_not
def test_torch_compile_has_one_graph_with_the_kernels_in_it_for_all_token_counts(reduction, launches):
    limit_chunks(4, CLASSES, torch.float32)
    torch.compiler.reset()

    def loss(x, weight, target):
        return linear_cross_entropy(x, weight, target, reduction=reduction, softcap=3.0).square().sum()

    compiled = torch.compile(loss, backend="inductor" if ON_GPU else "aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in [(3, "default"), (11, "fail_on_recompile")]:
        x, weight, target = head(tokens, ignored=0.2)
        expected = torch.autograd.grad(loss(x, weight, target), (x, weight))
        launches.clear()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(torch.autograd.grad(compiled(x, weight, target), (x, weight)), expected)
        assert kernel_names(launches).count("differentiate_logits") == -(-tokens // 4)


def test_float64_and_transforms_go_to_pytorch():
    limit_chunks(4, CLASSES, torch.float64)
    x, weight, target = head(9, ignored=0.2)
    wide = widened(x), widened(weight)
    exact = torch.autograd.grad(exact_head(*wide, target), wide)
    torch.testing.assert_close(torch.autograd.grad(linear_cross_entropy(*wide, target), wide), exact)
    assert max(map(error, torch.func.grad(linear_cross_entropy, (0, 1))(x, weight, target), exact)) < 1e-5
    assert counts("linear_cross_entropy") == {"triton": 0, "torch": 2}


@in_one_chunk_or_several
def test_the_chunks_run_in_pytorch_if_a_kernel_cannot_be_built(chunk, monkeypatch):
    limit_chunks(chunk, CLASSES, torch.float32)
    refuse_to_build("differentiate_logits", monkeypatch.setattr)
    x, weight, target = head(9)
    wide = widened(x), widened(weight)
    grads = torch.autograd.grad(linear_cross_entropy(x, weight, target), (x, weight))
    assert max(map(error, grads, torch.autograd.grad(exact_head(*wide, target), wide))) < 1e-5
    assert reasons("linear_cross_entropy") == {"its kernel cannot be built"}


@pytest.mark.parametrize(
    ("change", "raised", "message"),
    [
        ({"x": torch.zeros(2, 3)}, ValueError, r"x must have shape \(2, 16\)"),
        ({"weight": torch.zeros(16)}, ValueError, r"weight must have shape \(classes, width\)"),
        ({"weight": torch.zeros(37, 16, dtype=torch.float16)}, TypeError, "weight must have the dtype of x"),
        ({"bias": torch.zeros(36)}, ValueError, r"bias must have shape \(37,\)"),
        ({"target": torch.zeros(2, 1, dtype=torch.int64)}, ValueError, r"target must have shape \(2,\)"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(change, raised, message, launches):
    arguments = dict(zip(("x", "weight", "target"), head(2), strict=True))
    with pytest.raises(raised, match=message):
        linear_cross_entropy(**arguments | {name: each.to(DEVICE) for name, each in change.items()})
    assert not launches


@pytest.mark.gpu
def test_a_captured_graph_follows_the_labels_of_each_replay():
    x, weight, target = head(64, dtype=torch.bfloat16, classes=1001, width=64)
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    check_head(x, weight, target)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = linear_cross_entropy(*leaves, target)
        grads = torch.autograd.grad(loss, leaves)
    target[::2] = -100
    graph.replay()
    expected, expected_grads = check_head(x, weight, target, upstream=torch.ones((), device=DEVICE))
    assert max(map(error, (loss, *grads), (each.double() for each in (expected, *expected_grads)))) < 0.01


@pytest.mark.gpu
@reduced_or_not
def test_logits_of_many_gib_take_two_at_a_time(reduction):
    x, weight, target = head(2**16, dtype=torch.bfloat16, classes=50257, width=64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = linear_cross_entropy(x, weight, target, reduction=reduction)
    grad, _ = torch.autograd.grad(loss.mean(), (x, weight))
    assert torch.cuda.max_memory_allocated() - before < 2.2 * 2**30
    last = widened(x[-8:])
    exact = exact_head(last, weight.double(), target[-8:], reduction="sum") / len(x)
    assert error(grad[-8:], torch.autograd.grad(exact, last)[0]) < 0.02


@pytest.mark.parametrize(("width", "tokens"), [(1024, 4096), (2048, 4864), (4096, 4096)])
def test_a_narrow_head_takes_smaller_chunks_than_its_limit_allows(width, tokens):
    weight = torch.empty(151936, width, device="meta")
    assert chunk_tokens(16384, weight, torch.bfloat16) == tokens
    assert chunk_tokens(7000, weight, torch.bfloat16) == 7000


def test_a_few_ignored_tokens_among_many_are_computed_and_count_for_nothing(launches):
    limit_chunks(300, 8, torch.bfloat16)
    target = torch.randint(8, (512,), device=DEVICE)
    target[7] = -100
    check_head(randn(512, 8, dtype=torch.bfloat16), randn(8, 8, dtype=torch.bfloat16), target)
    assert kernel_names(launches).count("scale_gradient") == 2
