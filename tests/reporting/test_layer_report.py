"""`report(model)`, the line at the freeze, and the notice of a process that has swapped nothing."""

import sys

import pytest
import torch

import tuned_kernels as tk
from helpers import DEVICE, randn, route_small_calls
from tuned_kernels.reporting import layer_calls


def norms(*widths):
    return torch.nn.ModuleList(torch.nn.RMSNorm(width) for width in widths).to(DEVICE)


def run(layers, tokens=4):
    for layer in layers:
        layer(randn(tokens, layer.weight.shape[-1], dtype=layer.weight.dtype, grad=False))


def rows(model):
    return {row["layer"]: (row["owner"], row["triton"], row["torch"]) for row in tk.report(model).layers}


def reason(model, name):
    return next(row["reason"] for row in tk.report(model).layers if row["layer"] == name)


def test_layers_of_one_class_each_show_where_their_own_calls_went():
    tk.enable()
    route_small_calls(norm_elements=64, norm_tokens=0)
    model = norms(32, 8, 32, 32, 8)
    model[2].double()
    run(model[:3])
    run(model[4:], tokens=2), run(model[4:], tokens=64)
    assert rows(model) == {
        "0": ("tuned-kernels", 1, 0),
        "1": ("PyTorch", 0, 1),
        "2": ("PyTorch", 0, 1),
        "3": ("not seen", 0, 0),
        "4": ("mixed", 1, 1),
    }
    assert ("too small" in reason(model, "1"), "float64 has no kernel" in reason(model, "2")) == (True, True)
    assert tk.report().layers == []


def test_an_excluded_layer_is_pytorchs_and_names_its_patch():
    tk.enable(exclude="torch.rms_norm")
    run(model := norms(8))
    assert rows(model) == {"0": ("PyTorch", 0, 0)}
    assert reason(model, "0") == "patch torch.rms_norm is skipped: matched by the setting exclude"


def test_a_layer_whose_calls_turn_small_after_the_freeze_is_no_longer_shown_as_ours():
    tk.enable(tune_budget_s=0)
    route_small_calls(norm_elements=64, norm_tokens=0)
    run(model := norms(32))
    tk.freeze()
    assert rows(model)["0"][0] == "tuned-kernels"
    run(model, tokens=1)
    assert rows(model)["0"][0] == "PyTorch"
    assert "1 went to PyTorch: the call is too small" in reason(model, "0")
    run(model)
    assert rows(model)["0"][0] == "mixed"


def test_a_loss_that_is_made_for_one_call_counts_for_the_layer_that_made_it():
    class Head(torch.nn.Module):
        def forward(self, logits):
            return torch.nn.CrossEntropyLoss()(logits, torch.zeros(4, dtype=torch.long, device=DEVICE))

    tk.enable()
    model = torch.nn.Sequential(Head())
    model(randn(4, 8)), model(randn(4, 8))
    assert rows(model) == {"0": ("tuned-kernels", 2, 0)}


def reporting_frames(call):
    files = []
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [each for each in files if "tuned_kernels/reporting" in each or "tuned_kernels/session" in each]


@pytest.mark.parametrize("ends_by", ["the freeze", "the count of calls"])
def test_no_call_looks_for_its_layer_after_the_warm_up(ends_by, monkeypatch):
    monkeypatch.setattr(layer_calls, "_MOST_CALLS", 3)
    tk.enable(tune_budget_s=0)
    model = norms(8)
    assert reporting_frames(lambda: run(model))
    tk.freeze() if ends_by == "the freeze" else run([model[0]] * 3)
    before = tk.report().calls["rms_norm"]["triton"]
    run(model.double())  # a reason that the warm-up has not met
    assert reporting_frames(lambda: (run(model), run(model.float()))) == []
    assert tk.report().calls["rms_norm"] == {"triton": before + 1, "torch": 2}


def test_a_process_that_only_infers_soon_stops_counting_by_layer_and_resumes_if_it_trains(monkeypatch):
    monkeypatch.setattr(layer_calls, "_MOST_BEFORE_TRAINING", 2)
    tk.enable()
    model = norms(8, 8)
    with torch.no_grad():
        run([model[0]] * 3)
        assert reporting_frames(lambda: run(model[:1])) == []
    run([model[1]] * 3)
    assert rows(model) == {"0": ("tuned-kernels", 2, 0), "1": ("tuned-kernels", 3, 0)}
    assert tk.report().calls["rms_norm"]["triton"] == 7


def test_like_layers_of_a_list_share_a_printed_row():
    tk.enable()
    model = torch.nn.ModuleDict({"blocks": norms(8, 8, 8, 8)})
    run(model.blocks[:3])
    lines = [line.split()[:4] for line in str(tk.report(model)).splitlines()]
    assert ["blocks.[0-2]", "rms_norm", "tuned-kernels", "1"] in lines
    assert ["blocks.3", "rms_norm", "not", "seen"] in lines


def test_the_first_line_says_if_the_plugin_is_off():
    off = str(tk.report(norms(8))).splitlines()[0]
    tk.enable()
    assert ("the plugin is off" in off, "is off" in str(tk.report()).splitlines()[0]) == (True, False)


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or None, got a str"):
        tk.report("model")


def test_the_line_at_the_freeze_says_what_is_ours_and_what_is_left(caplog):
    tk.enable(tune_budget_s=0)
    route_small_calls(norm_elements=64, norm_tokens=0)
    run(norms(32, 8))
    run([torch.nn.LayerNorm(8, device=DEVICE)])
    torch.nn.Embedding(4, 4, device=DEVICE).requires_grad_(False)(torch.zeros(2, dtype=torch.long, device=DEVICE))
    tk.freeze()
    (line,) = [each for each in caplog.messages if "frozen at step" in each]
    assert "; on our kernels: rms_norm; left to " in line
    assert "layer_norm (small), rms_norm (1 of 2 calls, small)" in line
    assert "embedding (no backward)" in line


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("layer", [torch.nn.Identity(), torch.nn.Embedding(4, 4).requires_grad_(False)], ids=str)
def test_a_process_that_stepped_and_ran_no_kernel_says_so_once(layer, steps, capsys):
    tk.enable()
    for _ in range(steps):
        layer(torch.zeros(2, dtype=torch.long))
        tk.step()
    tk.disable()
    assert capsys.readouterr().err.count("no layer that it swaps has run") == min(steps, 1)


def test_a_process_whose_calls_were_all_small_is_not_called_idle(capsys):
    tk.enable()
    route_small_calls(norm_elements=64)
    run(norms(8))
    tk.step()
    tk.disable()
    assert (capsys.readouterr().err, tk.report().calls["rms_norm"]["torch"]) == ("", 1)
