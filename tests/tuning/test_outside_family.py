"""The family of docs/adding-an-op.md, which no shared code knows of."""

import importlib
import json
import re
import sys
from pathlib import Path

import torch

import tuned_kernels as tk
from helpers import DEVICE, assert_rounded, randn, record_launches, rig_timings
from processes import run_python, run_ranks

PAGE = Path(__file__).parents[2] / "docs/adding-an-op.md"


def write_family(folder, ending=""):
    (folder / "scaling.py").write_text("\n\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)) + ending)


def train(rank, join, folder):
    sys.path.insert(0, str(folder))
    scale, launches = importlib.import_module("scaling").scale, record_launches()
    join()
    rig_timings(1)
    tk.enable(table=folder / "table.json", report=folder, warmup_steps=2)
    torch.nn.LayerNorm(8, device=DEVICE)(randn(2, 8))
    for tokens in (3, 5, 700):
        x = randn(tokens, 7, dtype=(torch.float32, torch.bfloat16)[rank])  # so rank 0 tunes a key that it never met
        (y := scale(x, 0.3)).backward(x.detach())
        for result in (y.detach(), x.grad):
            assert_rounded(result, x.detach().double() * 0.3)
        tk.step()
    return tk.report(), [variant.spec.block for variant in launches if variant.kernel.__name__ == "scale_block"]


def test_it_is_tuned_frozen_across_two_ranks_saved_and_reported(tmp_path):
    write_family(tmp_path)
    (first, _), (second, blocks) = run_ranks(train, 2, tmp_path)
    assert blocks == [1024] * 4 + [4096] * 2
    assert first.table_digest == second.table_digest is not None
    assert (first.tunings, second.tunings, second.misses, second.warnings) == (4, 0, 0, [])
    assert second.calls["scale"] == {"triton": 3, "torch": 0}
    assert json.loads((tmp_path / "rank-1.json").read_text())["calls"]["scale"]["triton"] == 3
    saved = [each for each in json.loads((tmp_path / "table.json").read_text())["entries"] if "dtype" in each["key"]]
    assert {(each["key"]["dtype"], each["config"]["block"]) for each in saved} == {
        ("float32", 4096),
        ("bfloat16", 4096),
    }

    # An edit of one family's source costs only that family its tunings.
    assert run_ranks(train, 2, tmp_path)[0][0].tunings == 0
    write_family(tmp_path, "# edited\n")
    assert run_ranks(train, 2, tmp_path)[0][0].tunings == 2


def test_a_process_that_lacks_the_family_passes_its_entries_over(tmp_path):
    entry = {
        "platform": {"device": "interpreter", "triton": "3", "source": "0"},
        "key": {"kernel": "scale"},
        "config": {},
    }
    (tmp_path / "table.json").write_text(json.dumps({"format": 1, "entries": [entry]}))
    source = f"""
        import torch, tuned_kernels as tk
        tk.enable(table="table.json", strict=True)
        tk.ops.l2_norm(torch.ones(2, 8, device="{DEVICE}"))
        tk.freeze()
    """
    run_python(source, cwd=tmp_path)
    first, added = json.loads((tmp_path / "table.json").read_text())["entries"]
    assert (first, added["key"]["kernel"]) == (entry, "norm_forward")
