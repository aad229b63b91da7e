import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tuned_kernels as tk
from helpers import DEVICE, FLOATS, ON_GPU, kernel_names, randn, refuse_to_build
from losses import assert_gradient, check_loss, counts, error, exact_loss, labels, reasons, widened
from processes import run_python
from tuned_kernels.ops import cross_entropy
from tuned_kernels.state import current

EVERY_OPTION = {"label_smoothing": 0.1, "logit_scale": 1.7, "softcap": 3.0, "z_loss": 0.01}


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE, requires_grad=dtype.is_floating_point)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("classes", [1, 2, 7, 16, 129, 5003])
def test_any_number_of_classes_matches_float64(classes, dtype):
    check_loss(randn(11, classes, dtype=dtype), labels(11, classes=classes, ignored=0.2))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [*({name: value} for name, value in EVERY_OPTION.items()), EVERY_OPTION], ids=str)
def test_each_option_matches_float64(options, reduction):
    check_loss(randn(2, 5, 37), labels(2, 5, classes=37, ignored=0.3), reduction=reduction, **options)


def test_a_cap_far_above_the_logits_loses_no_digits():
    check_loss(randn(4, 37), labels(4, classes=37), softcap=1e5, reduction="none")


@settings(max_examples=25)
@given(st.data())
def test_rows_of_any_alignment_and_stride_are_read_in_place(data):
    dtype, classes = data.draw(st.sampled_from(FLOATS)), data.draw(st.sampled_from([3, 13, 67, 120]))
    start, gap = data.draw(st.integers(0, 9)), data.draw(st.integers(0, 9))
    whole = randn(3, 4, 2, start + classes + gap, dtype=dtype)[..., start : start + classes]
    views = [whole, whole[:, :-1], whole.transpose(0, 1), whole[1:, ::2, 1], whole[0, 0, 1], whole[:1].expand_as(whole)]
    logits = data.draw(st.sampled_from(views))
    target = labels(*logits.shape[:-1], classes=classes).to(data.draw(st.sampled_from([torch.int32, torch.int64])))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        torch.autograd.grad(cross_entropy(logits, target), logits)
    assert not [
        each for each in profile.events() if each.name == "aten::clone" and each.input_shapes[0][-1:] == [classes]
    ]
    check_loss(logits, target, reduction=data.draw(st.sampled_from(["mean", "none"])))


def test_classes_with_gaps_between_them_and_strided_labels_and_gradients_are_right():
    target, upstream = labels(5, 3, classes=9).T, randn(5, 6, grad=False).T[::2]
    check_loss(randn(9, 3, 5).movedim(0, -1), target, upstream, reduction="none")


def test_many_tokens_are_summed_in_several_steps():
    check_loss(randn(9000 if ON_GPU else 600, 3), labels(9000 if ON_GPU else 600, classes=3, ignored=0.5))


def test_micro_batches_that_share_a_divisor_add_up_to_one_batch():
    logits, target = randn(16, 9), labels(16, classes=9)
    target[3:7] = -100
    parts = [cross_entropy(logits[part], target[part], reduction="sum") / 12 for part in (slice(7), slice(7, 16))]
    whole, grad = check_loss(logits, target, torch.ones((), device=DEVICE))
    torch.testing.assert_close((sum(parts), *torch.autograd.grad(sum(parts), logits)), (whole, grad))


def test_each_token_has_its_own_upstream_gradient_even_if_the_first_is_zero():
    check_loss(randn(4, 9), labels(4, classes=9), tensor([0, 1, -2, 0.25]).detach(), reduction="none")


def test_a_mean_is_over_the_counted_tokens():
    logits, target = randn(8, 5), tensor([3, 1, 3, 3, 3, 0, 3, 3], torch.int64)
    loss, _ = check_loss(logits, target, ignore_index=3)
    torch.testing.assert_close(loss, F.cross_entropy(logits[[1, 5]], target[[1, 5]], reduction="sum") / 2)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [0, 8])
def test_with_no_counted_token_the_loss_is_pytorchs_and_the_gradient_zero(tokens, reduction):
    logits, target = randn(tokens, 5), labels(tokens, classes=5, ignored=1)
    loss = cross_entropy(logits, target, reduction=reduction)
    torch.testing.assert_close(loss, F.cross_entropy(logits, target, reduction=reduction), equal_nan=True)
    assert torch.equal(torch.autograd.grad(loss.sum(), logits)[0], torch.zeros_like(logits))


def test_ignored_rows_are_not_read():
    logits, target = randn(3, 37), tensor([1, -100, 2], torch.int64)
    loss, grad = check_loss(logits, target, torch.ones((), device=DEVICE), **EVERY_OPTION)
    logits.data[1] = math.nan
    again = cross_entropy(logits, target, **EVERY_OPTION)
    assert torch.equal(again, loss)
    assert torch.equal(torch.autograd.grad(again, logits)[0], grad)


def test_another_loss_on_the_same_logits_and_a_second_backward_are_right():
    logits, target = randn(4, 37), labels(4, classes=37)
    original, wide = logits.detach().clone(), widened(logits)
    loss = cross_entropy(logits, target) + 0.1 * logits.logsumexp(-1).square().mean()
    (exact,) = torch.autograd.grad(exact_loss(wide, target, z_loss=0.1), wide)
    for _ in range(2):
        assert_gradient(torch.autograd.grad(loss, logits, retain_graph=True)[0], exact)
    assert torch.equal(logits, original)
    assert counts("cross_entropy") == {"triton": 1, "torch": 0}


@pytest.mark.parametrize("options", [{}, {"reduction": "none", **EVERY_OPTION}], ids=["plain", "every option"])
def test_a_double_backward_matches_float64(options):
    logits, target = randn(4, 9), tensor([1, -100, 2, 8], torch.int64)

    def second(loss, x):
        (grad,) = torch.autograd.grad(loss(x, target, **options).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    assert error(second(cross_entropy, logits), second(exact_loss, widened(logits))) < 1e-5
    assert counts("cross_entropy")["triton"] == 1


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        ([0, 0, -math.inf], torch.float32),
        ([0] + [-math.inf] * 99, torch.bfloat16),
        ([65504, -65504], torch.float16),
        ([-65504, 65504], torch.float16),
        ([65504, 65504], torch.float16),
        ([1e30, 1e30, 0], torch.float32),
        ([torch.finfo(torch.float32).min] * 40, torch.float32),
    ],
)
def test_extreme_logits_give_finite_results_as_in_pytorch(row, dtype):
    loss, grad = check_loss(tensor([row], dtype), tensor([0], torch.int64))
    assert loss.isfinite()
    assert grad.isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("column", [0, 20, 36])
def test_an_overflow_reaches_the_loss_and_the_gradient_where_a_loss_scaler_looks_for_it(value, column):
    logits = randn(2, 37, dtype=torch.float16)
    logits.data[1, column] = value
    loss = cross_entropy(logits, tensor([5, 5], torch.int64), reduction="none")
    assert loss.isnan().tolist() == [False, True]
    assert torch.autograd.grad(loss.sum(), logits)[0].isnan().any(1).tolist() == [False, True]


def test_classes_that_are_never_a_label_get_their_small_gradients():
    logits = (randn(2, 32768, dtype=torch.bfloat16) / 100).detach().requires_grad_()
    _, grad = check_loss(logits, tensor([0, 1], torch.int64), torch.ones((), device=DEVICE))
    torch.testing.assert_close(grad[:, 2:].float(), torch.full((2, 32766), 2**-16, device=DEVICE), rtol=0.1, atol=0)


@pytest.mark.parametrize(("dtype", "upstream"), [(torch.float16, 2.0**17), (torch.bfloat16, 1 / 3000)])
def test_the_upstream_gradient_is_applied_before_the_one_rounding(dtype, upstream):
    logits = (randn(8, 999, dtype=dtype) * 4).detach().requires_grad_()
    _, grad = check_loss(logits, labels(8, classes=999), tensor(upstream).detach())
    assert grad.count_nonzero() > 0.99 * grad.numel()


def test_the_result_may_be_edited_in_place():
    logits, target = randn(4, 9), labels(4, classes=9)
    _, grad = check_loss(logits, target, torch.full((4,), 3.0, device=DEVICE), reduction="none")
    loss = cross_entropy(logits, target, reduction="none").mul_(3)
    assert torch.equal(torch.autograd.grad(loss.sum(), logits)[0], grad)


def test_no_new_kernel_follows_a_new_count_of_tokens_or_of_ignored_labels(launches):
    for tokens, classes, ignored in [(1, 20, 0), (16, 32, 0.5), (33, 17, 0.9)]:
        check_loss(randn(tokens, classes), labels(tokens, classes=classes, ignored=ignored), reduction="sum")
    assert kernel_names(launches) == ["summarize_logits", "finish_loss", "differentiate_logits"] * 3
    assert len(set(launches)) == 3


def test_the_freeze_tunes_both_directions(few_candidates):
    tk.enable()
    check_loss(randn(4, 99), labels(4, classes=99))
    tk.freeze()
    assert {type(key).__name__ for _, key in current().tuner.choices} == {"LossForwardKey", "LossBackwardKey"}
    check_loss(randn(7, 99), labels(7, classes=99))
    assert (current().journal.misses, current().journal.compiles_after_freeze) == (0, 0)


@pytest.mark.parametrize("kernel", ["summarize_logits", "differentiate_logits"])
def test_either_direction_runs_in_pytorch_if_its_kernel_cannot_be_built(kernel, monkeypatch):
    refuse_to_build(kernel, monkeypatch.setattr)
    logits, target = randn(2, 3, 37), labels(2, 3, classes=37, ignored=0.3)
    wide = widened(logits)
    loss = cross_entropy(logits, target, **EVERY_OPTION)
    (grad,) = torch.autograd.grad(loss, logits)
    exact = exact_loss(wide, target, **EVERY_OPTION)
    torch.testing.assert_close(loss, exact.float())
    assert_gradient(grad, torch.autograd.grad(exact, wide)[0])
    assert reasons("cross_entropy") == {"its kernel cannot be built"}


def test_float64_transforms_and_the_compiler_get_the_plain_formula():
    logits, target = randn(2, 3, 9), labels(2, 3, classes=9, ignored=0.3)
    wide = widened(logits)
    exact = exact_loss(wide, target, **EVERY_OPTION)
    (exact_grad,) = torch.autograd.grad(exact, wide)

    def loss(x):
        return cross_entropy(x, target, **EVERY_OPTION)

    torch.testing.assert_close(loss(wide), exact)
    assert_gradient(torch.func.grad(loss)(logits), exact_grad)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_gradient(torch.autograd.grad(compiled(logits), logits)[0], exact_grad)
    assert counts("cross_entropy") == {"triton": 0, "torch": 3}


@pytest.mark.parametrize(
    ("change", "raised", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a tensor"),
        ({"logits": torch.zeros(2, 5, dtype=torch.int64)}, TypeError, "logits must have a floating-point dtype"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "at least one class"),
        ({"target": torch.zeros(2)}, TypeError, "target must be int32 or int64"),
        ({"target": torch.zeros(3, dtype=torch.int64)}, ValueError, r"target must have shape \(2,\)"),
        ({"reduction": "average"}, ValueError, "reduction must be one of"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between 0 and 1"),
        ({"logit_scale": math.nan}, ValueError, "logit_scale must be finite"),
        ({"softcap": 0}, ValueError, "softcap must be above 0"),
        ({"z_loss": -1}, ValueError, "z_loss must be finite and not negative"),
        ({"group": 2}, TypeError, "group must be a process group"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(change, raised, message, launches):
    change = {name: each.to(DEVICE) if torch.is_tensor(each) else each for name, each in change.items()}
    with pytest.raises(raised, match=message):
        cross_entropy(**{"logits": randn(2, 5), "target": labels(2, classes=5)} | change)
    assert not launches


@pytest.mark.skipif(ON_GPU, reason="on a GPU the failure ends the process's use of it")
@pytest.mark.parametrize("label", [5, -1, 2**40, -(2**63)])
def test_a_label_outside_the_classes_raises_pytorchs_error(label):
    target = tensor([0, label], torch.int64)
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        cross_entropy(randn(2, 5), target)
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        tk.ops.linear_cross_entropy(randn(2, 3), randn(5, 3), target)


@pytest.mark.gpu
def test_a_label_outside_the_classes_is_a_device_side_assertion_on_a_gpu():
    program = """
        import torch, tuned_kernels as tk
        tk.ops.cross_entropy(torch.zeros(2, 5, device="cuda"), torch.tensor([0, 2**40], device="cuda")).item()
    """
    assert "device-side assert" in run_python(program, status=1).stderr


@pytest.mark.gpu
def test_the_last_of_over_two_billion_logits_are_right():
    logits = torch.zeros(2**31 // 50257 + 9, 50257, dtype=torch.bfloat16, device=DEVICE)
    logits[-4:].normal_()
    target, wide = labels(len(logits), classes=50257), widened(logits[-4:])
    losses = cross_entropy(logits.requires_grad_(), target, reduction="none")
    exact = exact_loss(wide, target[-4:], reduction="none")
    torch.testing.assert_close(losses[-4:], exact.float())
    assert_gradient(torch.autograd.grad(losses.sum(), logits)[0][-4:], torch.autograd.grad(exact.sum(), wide)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [32000, 50257, 262144])
def test_a_vocabulary_is_right_with_the_same_bits_twice_and_no_memory_but_its_gradient(classes):
    logits, target = randn(64, classes, dtype=torch.bfloat16), labels(64, classes=classes, ignored=0.2)
    upstream = torch.ones((), device=DEVICE)
    loss, grad = check_loss(logits, target, upstream)
    torch.cuda.reset_peak_memory_stats()
    before, again = torch.cuda.memory_allocated(), cross_entropy(logits, target)
    (grad_again,) = torch.autograd.grad(again, logits)
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes + 2**21
    assert torch.equal(again, loss)
    assert torch.equal(grad_again, grad)


def test_long_and_short_rows_compile_for_hopper_and_move_in_whole_vectors():
    program = """
        import itertools, torch
        from triton.backends.compiler import GPUTarget
        from tuned_kernels.ops.losses.keys import Logits, LossBackwardKey, LossForwardKey
        from tuned_kernels.runtime.build import compile_variant
        from tuned_kernels.runtime.device import Device
        from tuned_kernels.tuning import families

        h100 = Device(torch.device("cuda", 0), "H100", 132, 233472, 65536, GPUTarget("cuda", 90, 32))
        directions = ((LossForwardKey, ["ld"]), (LossBackwardKey, ["ld", "st"]))
        for (key, accesses), classes in itertools.product(directions, (64, 2**16)):
            key = key(Logits("bfloat16", classes))
            variant = families.variants(key, families.candidates(key, h100)[0], h100)[0]
            ptx = compile_variant(variant, h100).asm["ptx"]
            assert all(f"{each}.global.v4.b32" in ptx for each in accesses)
            atomics = [word for word in ptx.split() if word.startswith(("atom.", "red."))]
            assert all(each.endswith(".add.u64") for each in atomics)  # the checksum's, whose order changes no bit
    """
    run_python(program, TRITON_INTERPRET=None)
