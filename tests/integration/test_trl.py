"""TRL's own commands and scripts, with a tiny model and no network."""

import json
import random

import pytest
import torch
import yaml
from small_job import ON_CPU

from processes import run

pytestmark = pytest.mark.integration

STEPS = 4
WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
ACCELERATE = "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\nmixed_precision: 'no'\n"
ARGUMENTS = {
    "model_name_or_path": "model",
    "dataset_name": "data",
    "max_steps": STEPS,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.02,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "report_to": "none",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
}


@pytest.fixture
def in_folder(tmp_path):
    """Runs a command beside a tiny model."""
    pytest.importorskip("trl")
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")
    tokenizer.save_pretrained(tmp_path / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    config = Qwen3Config(vocab_size=len(WORDS), num_attention_heads=2, num_key_value_heads=1, **sizes)
    Qwen3ForCausalLM(config).save_pretrained(tmp_path / "model")
    return lambda *command, **more: run(*command, cwd=tmp_path, HF_HOME=tmp_path / "hub", **OFFLINE, **ON_CPU, **more)


def write_job(folder, columns, **arguments):
    draw = random.Random(0)
    rows = [
        {name: " ".join(["", *draw.choices(WORDS[2:], k=draw.randint(2, 6))]) for name in columns} for _ in range(4)
    ]
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "job.yaml").write_text(yaml.safe_dump(ARGUMENTS | arguments))


def losses(folder):
    history = json.loads((folder / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def check(folder, forwards_per_step):
    stock = losses(folder / "stock")
    assert losses(folder / "tuned") == pytest.approx(stock, rel=1e-4)
    assert stock[-1] < stock[0] - 0.05
    (report,) = (json.loads(path.read_text()) for path in (folder / "reports").rglob("rank-*.json"))
    assert (report["steps"], report["frozen_at_step"], report["warnings"]) == (STEPS, 2, [])
    forwards = STEPS * forwards_per_step
    for op, layers in {"rms_norm": 5, "rotary": 1, "gated_activation": 1}.items():
        assert report["calls"][op] == {"triton": forwards * layers, "torch": 0}


def test_sft_with_lora_takes_the_flag_runs_the_kernels_and_follows_the_stock_loss(in_folder, tmp_path):
    lora = {"use_peft": True, "lora_target_modules": "all-linear", "lora_dropout": 0.0}
    write_job(tmp_path, ["text"], tuned_kernels_warmup_steps=2, **lora)
    flags = ["--use-tuned-kernels", "--tuned-kernels-report", "reports"]
    in_folder(
        "python", "-m", "trl.scripts.sft", "--config", "job.yaml", "--output_dir", "stock", *flags, TUNED_KERNELS=0
    )
    assert not (tmp_path / "reports").exists()
    in_folder("trl", "sft", "--config", "job.yaml", "--output_dir", "tuned", *flags)
    check(tmp_path, forwards_per_step=1)


def test_dpo_takes_the_accelerate_config_runs_the_kernels_and_follows_the_stock_loss(in_folder, tmp_path):
    write_job(tmp_path, ["prompt", "chosen", "rejected"])
    (tmp_path / "accelerate.yaml").write_text(ACCELERATE + "tuned_kernels: {warmup_steps: 2, report: reports}")
    in_folder("python", "-m", "trl.scripts.dpo", "--config", "job.yaml", "--output_dir", "stock")
    in_folder("trl", "dpo", "--config", "job.yaml", "--output_dir", "tuned", "--accelerate_config", "accelerate.yaml")
    check(tmp_path, forwards_per_step=2)  # the policy and the reference model


def test_a_command_that_does_not_train_reads_a_default_accelerate_config_with_our_key(tmp_path):
    pytest.importorskip("trl")
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate" / "default_config.yaml").write_text(ACCELERATE + "use_tuned_kernels: true")
    assert "- num_processes: 1" in run("trl", "env", HF_HOME=tmp_path, **OFFLINE).stdout
