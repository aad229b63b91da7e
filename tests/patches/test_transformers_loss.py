"""The loss of stored logits, which every model gets through `loss_function`."""

import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.loss import loss_utils

import census
import tuned_kernels as tk
from causal_lms import assert_alike, batch, loss_calls, peak_bytes, reasons, results, trainer_of
from helpers import DEVICE, FLOATS, assert_rounded, randn, route_small_calls

STOCK = dict(loss_utils.LOSS_MAPPING)  # a global that held the function itself would be swapped with it


def enable(**chosen):
    tk.enable(include="*loss*", **chosen)


def causal_loss(*args, **kwargs):
    return loss_utils.LOSS_MAPPING["ForCausalLM"](*args, **kwargs)


@pytest.fixture
def model():
    return census.tiny_model("llama")


@pytest.mark.parametrize(
    ("model_type", "fuses"),
    [
        ("llama", True),
        ("gemma2", True),  # capped and tied
        ("cohere", True),  # multiplied
        ("granite", True),  # divided
        ("mamba", True),  # cast to fp32
        ("recurrent_gemma", True),  # capped through torch.nn.functional
        ("gpt2", True),  # no loss type in its name
        ("bert", True),  # a head with a bias, inside another layer
        ("mixtral", True),
        ("gemma3", True),  # multimodal
        ("opt", True),
        ("bart", False),  # its own CrossEntropyLoss
    ],
)
@pytest.mark.integration
def test_a_sample_of_the_census_runs_the_kernels_and_is_right(model_type, fuses):
    outcome = census.examine(model_type, [{"include": "*loss*"}, {"include": "*loss*", "fuse_head": "always"}])
    assert (outcome.not_built, outcome.wrong) == (None, None)
    assert outcome.kernels == {"cross_entropy", *["linear_cross_entropy"] * fuses}


def test_the_census_finds_a_wrong_loss(monkeypatch):
    from tuned_kernels_patches.transformers import loss

    right = loss._target
    monkeypatch.setattr(loss, "_target", lambda *arguments: right(*arguments).roll(1, 0))
    assert "is off by" in census.examine("llama", [{"include": "*loss*"}]).wrong


@settings(max_examples=20)
@given(
    shape=st.sampled_from([(5,), (1, 4), (3, 2), (2, 2, 3)]),
    dtype=st.sampled_from(FLOATS),
    count=st.sampled_from([None, 7, torch.tensor(7)]),
    ignore_index=st.sampled_from([-100, 0, 10]),
    shifted=st.booleans(),
)
def test_the_loss_honours_every_argument_of_the_stock_one(shape, dtype, count, ignore_index, shifted):
    enable()
    logits, labels = randn(*shape, 11, dtype=dtype), torch.randint(1, 10, shape, device=DEVICE)
    labels.view(-1)[2] = ignore_index
    arguments = {"labels": None, "shift_labels": labels.flatten()} if shifted else {"labels": labels}
    before, _ = loss_calls()
    loss = causal_loss(
        logits, vocab_size=11, num_items_in_batch=count, ignore_index=ignore_index, use_cache=False, **arguments
    )
    wide = logits.detach().double().requires_grad_()
    rows, target = (wide, labels) if shifted else (wide[..., :-1, :], labels[..., 1:])
    total = F.cross_entropy(rows.reshape(-1, 11), target.flatten(), ignore_index=ignore_index, reduction="sum")
    exact = total / ((target != ignore_index).sum() if count is None else 7)
    assert (loss_calls()[0] - before, loss.dtype) == (1, torch.float32)
    assert_rounded(loss.detach(), exact.detach())
    assert_rounded(*torch.autograd.grad(loss, logits), *torch.autograd.grad(exact, wide))


@pytest.mark.parametrize("fuse_head", ["auto", "always"])
def test_micro_batches_of_3_and_9_counted_tokens_sum_to_one_batch_of_12(fuse_head, model):
    inputs = batch(length=10)
    inputs["labels"][0, :7] = -100
    expected = results(model, model(**inputs).loss)
    enable(fuse_head=fuse_head)
    rows = [{name: each[row : row + 1] for name, each in inputs.items()} for row in range(2)]
    assert_alike(results(model, sum(model(**each, num_items_in_batch=12).loss for each in rows)), expected)
    assert loss_calls() == ((2, 0) if fuse_head == "auto" else (0, 2))


def test_a_script_gets_the_stock_logits_of_a_training_call_and_may_add_a_loss_of_its_own(model):
    def step():
        outputs = model(**batch())
        found = results(model, outputs.loss + outputs.logits.logsumexp(-1).square().mean())
        assert type(outputs.logits) is torch.Tensor
        return found, outputs.logits

    expected, stock_logits = step()
    enable()
    found, logits = step()
    assert_alike(found, expected)
    assert torch.equal(logits, stock_logits)
    assert loss_calls() == (1, 0)


def edited_step(model, edits=True, **sizes):
    outputs = model(**batch(**sizes))
    if edits:
        outputs.logits[..., :5] = -torch.inf
    return results(model, outputs.loss)


@pytest.mark.usefixtures("few_candidates")
@pytest.mark.parametrize("fuse_head", ["auto", "always"])
def test_logits_that_the_warm_up_edits_in_place_may_be_edited_after_the_freeze(fuse_head, model):
    expected = edited_step(model)
    enable(fuse_head=fuse_head)
    assert_alike(edited_step(model), expected)
    tk.freeze()
    assert_alike(edited_step(model), expected)
    assert loss_calls()[0] == 2


@pytest.mark.usefixtures("few_candidates")
@pytest.mark.parametrize("counted", [True, False], ids=["in place", "through data"])
def test_an_edit_that_the_warm_up_makes_in_small_batches_is_allowed_in_a_later_large_one(counted, model):
    def edited_step(model, **sizes):
        outputs = model(**batch(**sizes))
        (outputs.logits if counted else outputs.logits.data).mul_(2)
        return results(model, outputs.loss)

    expected = edited_step(model, length=32)
    enable()
    route_small_calls(loss_logits=32 * census.CLASSES)
    edited_step(model)
    tk.freeze()
    before, _ = loss_calls()
    assert_alike(edited_step(model, length=32), expected)
    assert loss_calls()[0] == before + 1


@pytest.mark.usefixtures("few_candidates")
def test_a_first_edit_after_the_freeze_is_an_error_that_names_the_patch(model):
    enable()
    edited_step(model, edits=False)
    tk.freeze()
    with pytest.raises(RuntimeError, match=r"set exclude to transformers\.loss"):
        edited_step(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("keeps_logits", [False, True])
def test_the_warm_ups_copy_of_the_logits_leaves_the_peak_below_stocks(dtype, keeps_logits):
    source, labels = randn(2, 16, 2048, dtype=dtype), torch.randint(2048, (2, 16), device=DEVICE)

    def step():
        logits = source + 1
        loss = causal_loss(logits, labels, 2048)
        logits = logits if keeps_logits else None
        torch.autograd.grad(loss, source)

    stock = peak_bytes(step)
    enable()
    assert peak_bytes(step) < 0.8 * stock
    assert loss_calls() == (1, 0)


def test_trainer_still_knows_that_labels_are_shifted_and_disable_puts_every_entry_back(model, tmp_path, monkeypatch):
    enable()
    monkeypatch.setitem(loss_utils.LOSS_MAPPING, "Mine", loss_utils.ForCausalLMLoss)
    assert model.loss_function is loss_utils.ForCausalLMLoss is not STOCK["ForCausalLM"]
    assert trainer_of(model, tmp_path)._loss_shifts_labels
    model.loss_function = functools.partial(model.loss_function, ignore_index=0)
    assert b"tuned_kernels" not in pickle.dumps(model.loss_function)
    tk.disable()
    assert STOCK | {"Mine": STOCK["ForCausalLM"]} == loss_utils.LOSS_MAPPING
    model(**batch() | {"labels": batch()["input_ids"]})
    assert loss_calls() == (0, 0)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.parametrize(("enabled_first", "fuse_head"), [(False, "auto"), (True, "always")])
@pytest.mark.parametrize("place", ["model", "mapping", "helper", "functional"])
def test_a_loss_that_the_user_or_liger_has_set_stays(place, enabled_first, fuse_head, model, monkeypatch):
    plain = model(**batch()).loss
    if enabled_first:
        enable(fuse_head=fuse_head)
    theirs = doubled(STOCK["ForCausalLM"])
    match place:
        case "model":
            model.loss_function = theirs
        case "mapping":
            monkeypatch.setitem(loss_utils.LOSS_MAPPING, "Theirs", theirs)
            model.loss_type = "Theirs"
        case "helper":
            monkeypatch.setattr(loss_utils, "fixed_cross_entropy", doubled(loss_utils.fixed_cross_entropy))
        case "functional":
            monkeypatch.setattr(F, "cross_entropy", doubled(F.cross_entropy))
    enable(fuse_head=fuse_head)
    assert torch.equal(model(**batch()).loss, 2 * plain)
    assert loss_calls() == (0, 0)


@pytest.mark.parametrize(
    ("labels", "vocab_size", "error"),
    [
        (torch.ones(2, 3, dtype=torch.int32), 8, RuntimeError),
        (torch.ones(2, 2, dtype=torch.int64), 8, ValueError),
        (torch.ones(2, 3, dtype=torch.int64), 7, RuntimeError),
        (None, 8, TypeError),
    ],
)
def test_a_call_that_the_stock_loss_refuses_gets_its_error(labels, vocab_size, error):
    arguments = (randn(2, 3, 8), labels if labels is None else labels.to(DEVICE), vocab_size)
    with pytest.raises(error) as stock:
        causal_loss(*arguments)
    enable()
    with pytest.raises(error) as ours:
        causal_loss(*arguments)
    assert str(ours.value) == str(stock.value)


def test_logits_that_the_stock_loss_regroups_by_vocab_size_are_left_to_it():
    arguments = (randn(2, 3, 8), torch.ones(2, 6, dtype=torch.int64, device=DEVICE), 4)
    expected = causal_loss(*arguments)
    enable()
    assert torch.equal(causal_loss(*arguments), expected)
    assert "vocab_size classes" in reasons("cross_entropy")


@pytest.mark.usefixtures("few_candidates")
@pytest.mark.parametrize(
    ("compiled", "fuse_head"),
    [("wrapper", "auto"), ("wrapper", "always"), ("in place", "always"), ("forward", "always")],
)
@pytest.mark.integration
def test_a_training_call_compiles_to_one_graph_that_outlasts_the_freeze(compiled, fuse_head, model):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    batches = [batch(length=length) | {"use_cache": False} for length in (5, 9, 12)]
    expected = [results(model, model(**each).loss) for each in batches]
    enable(fuse_head=fuse_head)
    options, called = {"backend": (counter := CompileCounter()), "fullgraph": True, "dynamic": True}, model
    match compiled:
        case "wrapper":
            called = torch.compile(model, **options)
        case "in place":
            model.compile(**options)
        case "forward":
            model.forward = torch.compile(model.forward, **options)
    for inputs, stock in zip(batches, expected, strict=True):
        assert_alike(results(model, called(**inputs).loss), stock)
        tk.freeze()
    assert counter.frame_count == 1
    assert "torch.compile" in reasons("cross_entropy")


def test_one_glob_leaves_out_every_patch_of_the_loss(model, tmp_path):
    tk.enable(exclude="*loss*")
    trainer_of(model, tmp_path).compute_loss(model, batch())
    assert (loss_calls(), reasons("linear_cross_entropy")) == ((0, 0), "")
