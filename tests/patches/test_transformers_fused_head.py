"""The output layer fused with the loss: in `Trainer`'s step by default, and in any loop under `fuse_head: always`."""

import copy
import functools
import io
import os
from unittest import mock

import peft
import pytest
import torch
from accelerate.state import AcceleratorState
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM, Trainer

import census
import tuned_kernels as tk
from causal_lms import assert_alike, batch, loss_calls, peak_bytes, reasons, results, trainer_of
from helpers import DEVICE, route_small_calls
from tuned_kernels.cli import main
from tuned_kernels.ops.losses.chunks import Chunks

FUSED = "linear_cross_entropy"


def enable(**chosen):
    tk.enable(include="*loss*", **chosen)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def model():
    return census.tiny_model("llama")


@pytest.fixture
def stepper(tmp_path):
    """For a model, a function that takes `Trainer`'s own training step and gives the loss and the gradients."""

    def make(model, **arguments):
        trainer = trainer_of(model, tmp_path, **arguments)
        prepared = trainer.accelerator.prepare(model)
        trainer.current_gradient_accumulation_steps = 1

        def step(**sizes):
            torch.manual_seed(0)
            return results(model, trainer.training_step(prepared, batch(**sizes), torch.tensor(12)))

        return step

    return make


def check(step, calls, reason="", tolerance=1e-4, **chosen):
    """Two steps are as stock's, with these counts of stored and fused losses."""
    expected = step()
    enable(**chosen)
    for _ in range(2):
        assert_alike(step(), expected, tolerance)
    assert loss_calls() == calls
    assert reason in reasons(FUSED) if reason else not reasons(FUSED)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 0.7}),
        ("cohere", {}),
        ("granite", {"logits_scaling": 8.0}),
        ("phi", {}),  # a bias
    ],
)
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "mixed"])
def test_trainers_step_fuses_scaled_capped_and_tied_heads(model_type, fields, bf16, stepper):
    model = census.tiny_model(model_type)
    model.config.update(fields)
    check(stepper(model, bf16=bf16), (0, 2), tolerance=4e-2 if bf16 else 1e-4)
    assert "forward" not in vars(model.lm_head)


def lora(model, *targets, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("fuse_head", ["auto", "always"])
def test_lora_elsewhere_leaves_the_head_fused_and_without_a_gradient(fuse_head, model, stepper):
    check(stepper(lora(model, "q_proj", "up_proj")), (0, 2), fuse_head=fuse_head)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_leaves_the_head_fused(reentrant, model, stepper):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(stepper(model), (0, 2))


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        outputs = self.model(input_ids, labels=labels)
        assert type(outputs.logits) is torch.Tensor
        return {"loss": outputs.loss + outputs.logits.square().mean()}


class Subclass(LlamaForCausalLM):
    def forward(self, input_ids, labels):
        outputs = super().forward(input_ids, labels=labels)
        assert type(outputs.logits) is torch.Tensor
        return outputs


def hooked(model, register, hook):
    register(model)(hook)
    return model


def with_own_forward(model):
    head = model.lm_head
    head.forward = lambda x: 2 * torch.nn.Linear.forward(head, x)
    return model


def with_unnamed_head(model):
    model.get_output_embeddings = mock.Mock(side_effect=NotImplementedError)
    return model


WATCHED = {
    "lora on the head": (lambda model: lora(model, "lm_head"), "peft.tuners.lora"),
    "a saved copy of the head": (lambda model: lora(model, "q_proj", modules_to_save=["lm_head"]), "ModulesToSave"),
    "a forward hook": (lambda m: hooked(m, lambda m: m.lm_head.register_forward_hook, lambda *a: 2 * a[2]), "a hook"),
    "a backward hook": (
        lambda m: hooked(m, lambda m: m.lm_head.register_full_backward_pre_hook, lambda _, grads: (2 * grads[0],)),
        "a hook",
    ),
    "a hook on the model": (lambda m: hooked(m, lambda m: m.register_forward_hook, lambda *_: None), "a hook"),
    "a forward of its own": (with_own_forward, "does not run the forward of nn.Linear"),
    "a head that the model does not name": (with_unnamed_head, "does not name its head"),
    "a wrapper": (Wrapper, "a Wrapper"),
    "a subclass": (lambda model: Subclass(model.config).to(DEVICE), "does not call loss_function itself"),
}


@pytest.mark.parametrize("case", WATCHED)
def test_a_head_that_other_code_can_see_gets_stored_logits_and_the_report_says_why(case, model, stepper):
    change, reason = WATCHED[case]
    check(stepper(change(model)), (2, 0), reason)


def test_a_compiled_model_is_one_graph_in_trainers_step(model, tmp_path):
    trainer, inputs = trainer_of(model, tmp_path), batch() | {"use_cache": False}
    expected = results(model, trainer.compute_loss(model, inputs))
    enable()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_alike(results(model, trainer.compute_loss(compiled, inputs)), expected)
    assert "the model is compiled" in reasons(FUSED)


def test_a_parametrized_head_is_fused_and_its_weight_is_computed_once_a_step(model, stepper):
    torch.nn.utils.parametrize.register_parametrization(model.lm_head, "weight", torch.nn.Dropout(0.5))
    check(stepper(model), (0, 2))


def test_a_model_whose_own_forward_reads_the_logits_after_its_loss_is_right_and_then_stays_stored(stepper):
    model = census.tiny_model("bamba")
    model.z_loss_coefficient = model.config.z_loss_coefficient = 0.1
    check(stepper(model), (2, 1), "logsumexp")  # the first step's gradient also takes the stored way


def test_logits_that_a_patched_forward_keeps_for_later_are_those_of_their_own_step(model, stepper):
    kept, forward = [], model.forward
    model.forward = lambda **inputs: (outputs := forward(**inputs), kept.append(outputs.logits))[0]
    step = stepper(model)
    check(step, (2, 1), "outlives")
    model.lm_head.weight.data.zero_()
    assert torch.equal(kept[1], kept[0])


class Reading(Trainer):
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        assert type(outputs.logits) is torch.Tensor
        return loss


def test_a_trainer_that_asks_for_the_outputs_gets_real_logits(model, stepper):
    check(stepper(model, kind=Reading), (2, 0), "return_outputs")


@pytest.mark.parametrize(
    "arguments",
    [
        {"label_smoothing_factor": 0.1},
        {"options": {"compute_loss_func": lambda out, *_, **__: out.logits.square().mean()}},
    ],
    ids=["label_smoothing", "compute_loss_func"],
)
def test_a_trainer_that_computes_the_loss_itself_is_left_to_it(arguments, model, stepper):
    check(stepper(model, **arguments), (0, 0), "compute_loss_func or label smoothing")


def test_evaluation_gives_compute_metrics_the_stock_logits(model, tmp_path):
    samples = [{name: each[0].cpu() for name, each in batch(seed=seed).items()} for seed in range(3)]
    metrics = {"compute_metrics": lambda predictions: {"sum": predictions.predictions.sum()}}
    trainer = trainer_of(model, tmp_path, options=metrics)
    expected = trainer.evaluate(samples)
    enable(fuse_head="always")
    found = trainer.evaluate(samples)
    assert (found["eval_sum"], found["eval_loss"]) == (expected["eval_sum"], pytest.approx(expected["eval_loss"]))
    assert loss_calls() == (1, 0)


def test_never_stores_the_logits_also_when_it_is_set_later(model, stepper):
    step = stepper(model)
    enable()
    step()
    enable(fuse_head="never")
    step()
    assert loss_calls() == (1, 1)


def test_an_error_inside_the_step_leaves_the_head_as_it_was(model, tmp_path):
    enable()
    with pytest.raises(ValueError, match="batch_size"):
        trainer_of(model, tmp_path).compute_loss(model, batch() | {"labels": batch(length=5)["labels"]})
    assert "forward" not in vars(model.lm_head)


def test_a_step_that_is_retried_after_running_out_of_memory_still_fuses(model, stepper):
    step = stepper(model)
    expected = step()
    enable()
    with (
        mock.patch.object(Chunks, "_logits", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        step()
    assert_alike(step(), expected)
    assert (loss_calls(), reasons(FUSED)) == ((0, 1), "")


def in_a_checkpoint(loss, logits):
    return checkpoint(loss, logits, use_reentrant=False)


def beside_a_constant(loss, logits):
    with torch.no_grad():
        halved = logits / 2
    return loss(logits) - loss(halved)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


@pytest.mark.parametrize("take", [in_a_checkpoint, beside_a_constant, lambda loss, z: loss(Reversed.apply(z))])
def test_a_loss_that_autograd_does_not_record_plainly_gets_stored_logits(take, model, stepper):
    class Model(LlamaForCausalLM):
        def forward(self, input_ids, labels, **_):
            logits = self.lm_head(self.model(input_ids).last_hidden_state)
            loss = functools.partial(self.loss_function, labels=labels, vocab_size=census.CLASSES)
            return {"loss": take(loss, logits)}

    step = stepper(Model(model.config).to(DEVICE))
    expected = step()
    enable()
    assert_alike(step(), expected)
    assert loss_calls()[1] == 0 and "uses the logits" in reasons(FUSED)


@pytest.mark.usefixtures("few_candidates")
@pytest.mark.parametrize("lengths", [(8, 32), (32, 8)], ids=["small first", "large first"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_small_batches_are_stored_and_a_first_batch_of_the_other_kind_needs_no_compile(model_type, lengths, stepper):
    step = stepper(census.tiny_model(model_type))
    expected = step(length=lengths[1])
    enable()
    route_small_calls(head_logits=32 * census.CLASSES, loss_logits=0)
    step(length=lengths[0])
    tk.freeze()
    assert_alike(step(length=lengths[1]), expected)
    report = tk.report()
    assert (loss_calls(), report.misses, report.compiles_after_freeze) == ((1, 1), 0, 0)
    assert "small" in reasons(FUSED)


@pytest.mark.usefixtures("few_candidates")
@pytest.mark.parametrize("model_type", ["gemma2", "cohere"])
def test_the_tune_command_meets_the_keys_of_a_head_both_fused_and_stored(model_type, stepper, tmp_path):
    model, table = census.tiny_model(model_type), tmp_path / "table.json"
    model.config.save_pretrained(tmp_path)
    os.environ["TUNED_KERNELS_INCLUDE"] = "*loss*"
    main(["tune", str(tmp_path), "--dtype", "float32", "--table", str(table)])
    enable(table=table, fuse_head="auto")
    stepper(model)()
    model(**batch()).loss.backward()
    tk.freeze()
    assert (loss_calls(), len(tk.report().configs), tk.report().tunings) == ((1, 1), 4, 0)


def test_the_fused_step_never_holds_all_the_logits(stepper, monkeypatch):
    monkeypatch.setitem(census.SIZES, "vocab_size", 4096)
    monkeypatch.setitem(census.SPECIAL, "llama", {"hidden_size": 8, "num_hidden_layers": 1})
    step = stepper(census.tiny_model("llama"))
    step()  # whatever a first step allocates for good
    enable()
    logits = 4 * 4096 * 8 * 32
    route_small_calls(head_logits=0, head_chunk_bytes=logits // 8)
    assert peak_bytes(lambda: step(rows=8, length=32)) < logits / 2
    assert loss_calls() == (0, 1)


def saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def hook_then_step(outputs):
    outputs.logits.register_hook(lambda grad: 3 * grad)


def retained(outputs):
    outputs.logits.retain_grad()
    outputs.loss.backward(retain_graph=True)
    return outputs.logits.grad.clone()


def scale_then_edit(outputs):
    doubled = 2 * outputs.logits
    outputs.logits.detach().zero_()
    return torch.stack([doubled, outputs.logits])


def set_data(outputs):
    outputs.logits.data = torch.ones_like(outputs.logits)
    return outputs.logits


def node_hook(outputs):
    outputs.logits.grad_fn.register_prehook(lambda grads: (2 * grads[0],))


def in_inference_mode(outputs):
    with torch.inference_mode():
        found = outputs.logits.softmax(-1)
    return found + outputs.logits.mul_(2)


def penalty(outputs):
    (grad,) = torch.autograd.grad(outputs.loss, outputs.logits, create_graph=True)
    outputs.loss = outputs.loss + 100 * grad.square().sum()


def copied_without_gradient(outputs):
    with torch.no_grad():
        return torch.tensor(copy.deepcopy(outputs.logits.clone()).cpu().numpy())


def z_loss(outputs):
    outputs.loss = outputs.loss + outputs.logits.logsumexp(-1).square().mean()


READS = {
    "argmax": lambda outputs: outputs.logits.argmax(-1).float(),
    "a slice": lambda outputs: outputs.logits[:, -1],
    "a list of tensors": lambda outputs: torch.cat([outputs.logits, outputs.logits.float()]),
    "numpy": lambda outputs: torch.from_numpy(outputs.logits.detach().cpu().numpy()),
    "tolist": lambda outputs: torch.tensor(outputs.logits.tolist()),
    "deepcopy": lambda outputs: copy.deepcopy(outputs.logits.data),
    "a copy without a gradient": copied_without_gradient,
    "torch.save": lambda outputs: saved(outputs.logits),
    "print": lambda outputs: torch.tensor(float(repr(outputs.logits).startswith("tensor([[["))),
    "data_ptr": lambda outputs: torch.tensor(float(outputs.logits.data_ptr() == outputs.logits[0].data_ptr() != 0)),
    "a negative factor": lambda outputs: outputs.logits * -1,
    "a change of shape in place": lambda outputs: outputs.logits.clone().unsqueeze_(0),
    "an edit after a scale": scale_then_edit,
    "new data": set_data,
    "inference mode": in_inference_mode,
    "a hook": hook_then_step,
    "a hook on their node": node_hook,
    "retain_grad": retained,
    "a penalty on their gradient": penalty,
    "a z-loss": z_loss,
}


@pytest.mark.parametrize("read", READS)
def test_under_always_logits_that_are_used_before_backward_behave_as_stocks(read):
    model = census.tiny_model("gemma2")

    def step():
        outputs = model(**batch())
        seen = READS[read](outputs)
        return results(model, outputs.loss) | {"seen": seen if seen is None else seen.detach()}

    expected = step()
    enable(fuse_head="always")
    assert_alike(step(), expected)
    assert loss_calls()[1] == 1
    assert "uses the logits" in reasons(FUSED)


@pytest.mark.parametrize("read", ["argmax", "tolist", "torch.save", "data_ptr"])
def test_under_always_logits_that_are_first_read_after_backward_raise_an_error_that_names_the_setting(read, model):
    enable(fuse_head="always")
    outputs = model(**batch())
    outputs.loss.backward()
    assert outputs.logits.shape == (2, 8, census.CLASSES)
    with pytest.raises(RuntimeError, match="fuse_head is 'always'"):
        READS[read](outputs)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("copied", [torch.tensor, torch.no_grad()(lambda logits: logits.clone())])
def test_under_always_a_copy_outside_the_graph_may_be_read_after_backward(copied, model):
    expected = model(**batch()).logits
    enable(fuse_head="always")
    outputs = model(**batch())
    kept = copied(outputs.logits)
    outputs.loss.backward()
    torch.testing.assert_close(kept, expected)


@pytest.mark.parametrize("mixed", [False, True])
def test_under_always_logits_are_never_stale(mixed):
    model = census.tiny_model("phi")

    def logits_after_edits():
        twin = copy.deepcopy(model)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            outputs = twin(**batch(), output_hidden_states=True)
        for each in (twin.lm_head.weight, twin.lm_head.bias, outputs.hidden_states[-1]):
            each.data.zero_()  # as a fused optimizer does, this leaves the version counter alone
        return outputs.logits.detach()

    expected = logits_after_edits()
    enable(fuse_head="always")
    torch.testing.assert_close(logits_after_edits(), expected, rtol=0, atol=0)
    assert loss_calls() == (0, 1)


def test_under_always_a_second_and_a_double_backward_are_right(model):
    model.set_attn_implementation("eager")

    def step():
        loss = model(**batch()).loss
        (grad,) = torch.autograd.grad(loss, model.lm_head.weight, create_graph=True)
        return results(model, loss + grad.square().sum())

    expected = step()
    enable(fuse_head="always")
    assert_alike(step(), expected)
    assert loss_calls() == (0, 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_always_a_checkpoint_around_the_whole_model_is_right(reentrant, model):
    def step():
        inputs = batch()
        embeds = model.model.embed_tokens(inputs.pop("input_ids"))
        run = lambda x: model(inputs_embeds=x, use_cache=False, **inputs).loss  # noqa: E731
        return results(model, torch.utils.checkpoint.checkpoint(run, embeds, use_reentrant=reentrant))

    expected = step()
    enable(fuse_head="always")
    assert_alike(step(), expected)
    assert loss_calls()[1] == reentrant


def test_under_always_a_call_without_labels_or_gradients_gets_real_logits(model):
    enable(fuse_head="always")
    with torch.no_grad():
        assert type(model(**batch()).logits) is torch.Tensor
    assert type(model(batch()["input_ids"]).logits) is type(model.eval()(**batch()).logits) is torch.Tensor
