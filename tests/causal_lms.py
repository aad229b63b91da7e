"""What the tests of Transformers' loss share: batches, a `Trainer`, and the results of a step."""

import torch
from transformers import Trainer, TrainingArguments

import tuned_kernels as tk
from census import CLASSES
from helpers import DEVICE, ON_GPU


def batch(rows=2, length=8, seed=0):
    ids = torch.randint(4, CLASSES, (rows, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    labels = ids.clone()
    labels[0, :3] = -100
    return {"input_ids": ids, "labels": labels}


def trainer_of(model, folder, kind=Trainer, options=None, **arguments):
    arguments = TrainingArguments(folder, use_cpu=not ON_GPU, report_to="none", save_strategy="no", **arguments)
    return kind(model, arguments, **(options or {}))


def results(model, loss):
    """The loss and every gradient. The model is left without gradients."""
    if loss.requires_grad:
        loss.backward()
    found = {"loss": loss.detach()} | {name: each.grad for name, each in model.named_parameters()}
    model.zero_grad()
    return found


def assert_alike(found, expected, tolerance=1e-4):
    """Each tensor to within this share of its largest entry, and with its dtype."""
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        if each is None:
            assert found[name] is None, name
        else:
            bound = tolerance * max(each.abs().max().item(), 1e-3)
            torch.testing.assert_close(found[name], each, rtol=0, atol=bound, msg=lambda text: f"{name}: {text}")  # noqa: B023


def loss_calls():
    """How many losses ran on Triton: of stored logits, and fused with the head."""
    calls = tk.report().calls
    return calls["cross_entropy"]["triton"], calls["linear_cross_entropy"]["triton"]


def reasons(op):
    return " ".join(each["reason"] for each in tk.report().fallbacks if each["op"] == op)


def peak_bytes(run):
    """The most memory that tensors made by `run` held at once."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()
