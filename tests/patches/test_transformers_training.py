"""Unmodified `Trainer` and `Accelerator` scripts, under plain `accelerate launch`: two gloo ranks, or one GPU."""

import json
from pathlib import Path

import pytest

from processes import free_port, run

SCRIPTS = Path(__file__).parents[2] / "scripts" / "huggingface"
TWO_CPU_RANKS = "distributed_type: MULTI_GPU\nnum_processes: 2\nmixed_precision: 'no'\n"
ONE_GPU = "distributed_type: 'NO'\nnum_processes: 1\nmixed_precision: bf16\n"
ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": 1,
    "ACCELERATE_USE_CPU": "true",
    "ACCELERATE_TORCH_DEVICE": "cpu",  # Transformers 5.17 cannot resume on the default, cpu:0
}
TRAINER = """--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 1e-2 --logging_steps 1
    --lr_scheduler_type constant --save_steps 3 --report_to none"""


def launch(folder, config, script, *arguments, **variables):
    folder.mkdir(exist_ok=True)
    (folder / "accelerate.yaml").write_text(f"compute_environment: LOCAL_MACHINE\n{config}")
    launcher = ["accelerate", "launch", "--config_file", "accelerate.yaml", "--main_process_port", free_port()]
    run(*launcher, SCRIPTS / script, "--output_dir", ".", *arguments, cwd=folder, **variables)


def trainer(folder, config, steps, *arguments, tuned=False, **variables):
    """Turned on by the flag."""
    flags = ["--use-tuned-kernels", "--tuned-kernels-report", "reports", "--tuned_kernels_warmup_steps", 2] * tuned
    flags += ["--resume_from_checkpoint", "checkpoint-3"] * (folder / "checkpoint-3").exists()
    flags += ["--use_cpu"] if variables else ["--bf16"]
    launch(folder, config, "with_trainer.py", *TRAINER.split(), "--max_steps", steps, *flags, *arguments, **variables)
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def accelerator(folder, config, steps, *arguments, tuned=False, **variables):
    """Turned on by the accelerate config."""
    config += "tuned_kernels:\n  report: reports\n  warmup_steps: 2\n" * tuned
    launch(folder, config, "with_accelerator.py", "--max_steps", steps, *arguments, **variables)
    return json.loads((folder / "losses.json").read_text())


def check_reports(folder, world_size, train):
    reports = [json.loads(path.read_text()) for path in (folder / "reports").glob("rank-*.json")]
    assert (len(reports), len({each["table_digest"] for each in reports})) == (world_size, 1)
    for report in reports:
        assert (report["steps"], report["frozen_at_step"], report["warnings"]) == (3, 2, [])
        assert (report["misses"], report["tunings_after_freeze"], report["compiles_after_freeze"]) == (0, 0, 0)
        assert report["calls"]["rms_norm"] == {"triton": 3 * 2 * 5, "torch": 0}  # steps, micro-batches, norms
        loss = "linear_cross_entropy" if train is trainer else "cross_entropy"
        assert report["calls"][loss] == {"triton": 3 * 2, "torch": 0}


@pytest.mark.integration
@pytest.mark.timeout(900)
@pytest.mark.parametrize("train", [trainer, accelerator])
def test_two_ranks_follow_the_stock_loss_freeze_on_one_digest_and_resume(train, tmp_path):
    expected = train(tmp_path / "stock", TWO_CPU_RANKS, 6, **ON_CPU)
    for steps in (3, 6):
        losses = train(tmp_path / "tuned", TWO_CPU_RANKS, steps, tuned=True, **ON_CPU)
        check_reports(tmp_path / "tuned", 2, train)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("arguments", [[], ["--lora"]], ids=["full", "lora"])
@pytest.mark.parametrize("train", [trainer, accelerator])
def test_a_gpu_follows_the_stock_loss_in_bf16(train, arguments, tmp_path):
    expected = train(tmp_path / "stock", ONE_GPU, 6, *arguments)
    for steps in (3, 6):
        losses = train(tmp_path / "tuned", ONE_GPU, steps, *arguments, tuned=True)
        check_reports(tmp_path / "tuned", 1, train)
    assert losses == pytest.approx(expected, rel=1e-2)
