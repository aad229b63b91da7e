"""Megatron's own parser and `pretrain`, which its wheel holds from 0.21 on."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from processes import PATH, free_port, run, run_python

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "scripts/megatron"
PARSE = """
import torch, tuned_kernels as tk
from megatron.training.arguments import parse_args
parse_args(tk.add_arguments)
from tuned_kernels.state import current
print(tk.report().enabled, current().settings.warmup_steps)
"""

needs_training = pytest.mark.skipif(
    not importlib.util.find_spec("megatron.training"), reason="this megatron-core has no megatron.training"
)


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]


def losses(done):
    return [float(each) for each in re.findall(r"lm loss: (\S+)", done.stdout)]


@needs_training
def test_pretrain_runs_with_the_flag_as_the_only_change_and_a_resumed_run_freezes_too(tmp_path):
    example = (SCRIPTS / "example.sh", "--save-interval", 2, "--no-save-rng", "--no-load-rng")
    stock = run(*example, "--save", tmp_path / "saved", TUNED_KERNELS=0)  # the parser still takes the flag
    ours = run(*example, "--load", tmp_path / "saved", "--ckpt-step", 2, "--tuned-kernels-report", tmp_path / "reports")
    assert "tuned-kernels:" not in stock.stdout + stock.stderr
    assert len(losses(stock)) == 6 and losses(ours) == pytest.approx(losses(stock)[2:], rel=1e-4)
    first, second = reports(tmp_path / "reports")
    assert first["table_digest"] == second["table_digest"] is not None
    for report in (first, second):
        assert (report["steps"], report["frozen_at_step"], report["warnings"]) == (4, 3, [])
        assert report["calls"]["embedding_backward_"] == {"triton": 16, "torch": 0}


@needs_training
def test_help_lists_the_flags_while_the_plugin_is_off():
    done = run_python("import torch, megatron.training.arguments as a; a.parse_args()", "--help")
    assert "--use-tuned-kernels" in done.stdout and "--tuned-kernels-warmup-steps" in done.stdout


@needs_training
@pytest.mark.parametrize(
    ("keys", "flags"),
    [("", ["--use-tuned-kernels", "--tuned-kernels-warmup-steps=7"]), ("tuned_kernels: {warmup_steps: 7}", [])],
)
def test_a_yaml_config_does_not_lose_the_plugin(tmp_path, keys, flags):
    (tmp_path / "gpt.yaml").write_text(f"disable_msc_deprecated: false\nenable_msc: false\n{keys}")
    assert run_python(PARSE, "--yaml-cfg", tmp_path / "gpt.yaml", *flags).stdout.endswith("True 7\n")


def test_the_slurm_script_starts_one_job_on_several_nodes(tmp_path):
    """Slurm's two commands are stood in for; torchrun and its rendezvous are real."""
    commands = {"scontrol": "echo 127.0.0.1; echo 127.0.0.1", "srun": '"$@" & "$@" && wait $!'}
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "train it.py").write_text(
        "import torch, tuned_kernels; torch.distributed.init_process_group('gloo'); tuned_kernels.freeze()"
    )
    slurm = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_ID": 77, "RANKS_PER_NODE": 1}
    run(SCRIPTS / "slurm.sh", "train it.py", cwd=tmp_path, PATH=f"{tmp_path}:{PATH}", MASTER_PORT=free_port(), **slurm)
    found = reports(tmp_path / "tuned-kernels/reports/77")
    assert [(each["rank"], each["world_size"], each["frozen"]) for each in found] == [(0, 2, True), (1, 2, True)]
