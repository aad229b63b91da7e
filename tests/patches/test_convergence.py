"""A pretrained model that is fine-tuned with every family on follows stock's loss. The runs are the benchmark's."""

import importlib
import json
import os
import statistics
from pathlib import Path

import pytest
import transformers

pytestmark = pytest.mark.integration


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/bench")
    return importlib.import_module("convergence")


@pytest.fixture
def pretrained(bench):
    """A machine with no network names its own copy of the model."""
    return bench.folder_of(os.environ.get("CONVERGENCE_MODEL", bench.MODEL))


def assert_follows(bench, losses, reference, factor):
    ours, stock = (bench.distance(losses[run], losses[reference]) for run in (bench.OURS, bench.STOCK))
    assert 0 < ours <= factor * stock
    steps, curve = len(losses[bench.OURS]), losses[bench.OURS]
    assert statistics.fmean(curve[steps // 2 :]) < statistics.fmean(curve[: steps // 10])


@pytest.mark.gpu
def test_over_300_steps_our_loss_is_as_near_to_fp32_as_stocks(bench, pretrained):
    losses = bench.curves(bench.Job(pretrained))
    for reference in bench.REFERENCES:
        assert_follows(bench, losses, reference, 1.25)


def cut_down(source, target, tokens):
    """Keep the first layer and the first tokens, which are the tokenizer's earliest merges."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=1)
    model.resize_token_embeddings(tokens)
    model.save_pretrained(target)
    tokenizer = json.loads(Path(source, "tokenizer.json").read_text())
    pairs = tokenizer["model"]
    pairs["vocab"] = {text: number for text, number in pairs["vocab"].items() if number < tokens}
    pairs["merges"] = [merge for merge in pairs["merges"] if merge.replace(" ", "") in pairs["vocab"]]
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))


def test_a_short_run_of_the_models_first_layer_follows_fp32_too(bench, pretrained, tmp_path):
    """This is what the interpreter has time for. A mean over so few steps is less certain, so the bound is wider."""
    cut_down(pretrained, tmp_path, tokens=512)
    job, reference = bench.Job(str(tmp_path), steps=30, length=8, lr=3e-4, tune_budget_s=0), bench.REFERENCES[1]
    losses = {run: bench.train(job, run) for run in (reference, bench.STOCK, bench.OURS)}
    assert_follows(bench, losses, reference, 2)
