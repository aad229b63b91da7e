"""Our keys in an accelerate config, and our flags in `HfArgumentParser`."""

import inspect
import os
from pathlib import Path
from unittest import mock

import pytest
from accelerate.commands.config import config_args

from processes import run, run_python
from tuned_kernels import settings
from tuned_kernels.settings import Settings
from tuned_kernels_patches.arguments import accelerate

HEAD = b"compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\nmixed_precision: 'no'\n"
CLEAN = Settings(warmup_steps=5, strict=True)


def workers_settings(path, **variables):
    """What a worker would run with, or None if the plugin stays off."""
    with mock.patch.dict(os.environ, variables):
        del os.environ["TUNED_KERNELS_ROUTE"]
        assert accelerate.checking_every_file(config_args.load_config_from_file)(str(path)).num_processes
        return settings.load({}, {}, os.environ) if settings.switch(os.environ) else None


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (HEAD + b"tuned_kernels:\n  warmup_steps: 5\n  strict: true\n", CLEAN),
        (b"\xef\xbb\xbftuned-kernels: # on\r\n  warmup-steps: '5'\r\n  strict: yes\r\n" + HEAD, CLEAN),
        (HEAD + b"use_tuned_kernels: true\ntuned_kernels_warmup_steps: 5\ntuned-kernels-strict: true\n", CLEAN),
        (HEAD + b"use_tuned_kernels: true\n", Settings()),
        (HEAD + b"use-tuned-kernels: 'yes'\n", Settings()),
        (HEAD + b"tuned_kernels:\n", Settings()),
        (HEAD + b"use_tuned_kernels: false\ntuned_kernels:\n  strict: true\n", None),
        (HEAD, None),
        (HEAD + b"num_processes: 1\n", None),  # Accelerate takes a key twice, and the file is none of ours
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_settings_and_is_not_rewritten(content, expected, tmp_path):
    (path := tmp_path / "accelerate.yaml").write_bytes(content)
    assert (workers_settings(path), path.read_bytes()) == (expected, content)


def test_a_variable_beats_the_block(tmp_path):
    (path := tmp_path / "accelerate.yaml").write_bytes(HEAD + b"tuned_kernels: {warmup_steps: 9, strict: true}")
    assert workers_settings(path, TUNED_KERNELS_WARMUP_STEPS="5") == CLEAN
    assert workers_settings(path, TUNED_KERNELS="0") is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"tuned_kernels:\n  warmup: 5", "key tuned_kernels.warmup is not a setting; the nearest is .*warmup_steps"),
        (b"tuned_kernels:\n  warmup_steps: soon", "key tuned_kernels.warmup_steps is 'soon'"),
        (b"tuned_kernels: true", "the switch alone is use_tuned_kernels: true"),
        (b"use_tuned_kernels: maybe", "it takes true or false"),
        (b"tuned_kernels:\nwarmup_steps: 5", "accelerate.yaml had unknown keys .*warmup_steps"),
        (b"tuned_kernels_strict: true", "accelerate.yaml had unknown keys .*tuned_kernels_strict"),
        (b"use_tuned_kernel: true", "accelerate.yaml had unknown keys .*use_tuned_kernel'"),
        (b"tuned_kernels:\n  config: nowhere.yaml", "nowhere.yaml cannot be read"),
        (b"tuned_kernels: [", "accelerate.yaml cannot be read"),
        pytest.param(b"#" * 2**20, "over 1 MiB", id="large"),
        pytest.param(b"use_tuned_kernels: true\n" + b"#" * 2**20, "over 1 MiB", id="large, with our key"),
        (None, "accelerate.yaml cannot be read.*No such file"),
    ],
)
def test_a_bad_file_gets_one_message_that_names_the_cause(content, message, tmp_path):
    if content:
        (tmp_path / "accelerate.yaml").write_bytes(HEAD + content)
    with pytest.raises(SystemExit, match=message):
        workers_settings(tmp_path / "accelerate.yaml")


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs" / "accelerate").iterdir()), ids=lambda path: path.name
)
def test_each_example_file_turns_the_plugin_on(path):
    assert workers_settings(path).warmup_steps == 3


def test_a_program_that_reads_a_config_itself_takes_our_key_and_keeps_accelerates_errors(tmp_path):
    load = accelerate.accelerate_config(inspect.unwrap(config_args.load_config_from_file))
    with pytest.raises(FileNotFoundError):
        load(str(path := tmp_path / "accelerate.yaml"))
    path.write_bytes(HEAD + b"use_tuned_kernels: false")
    assert load(str(path)).num_processes == 1


def test_no_worker_starts_after_a_bad_key(tmp_path):
    (tmp_path / "accelerate.yaml").write_bytes(HEAD + b"tuned_kernels: {rout: auto}")
    (tmp_path / "train.py").write_text("print('started')")
    done = run("accelerate", "launch", "--config_file", "accelerate.yaml", "train.py", cwd=tmp_path, status=2)
    assert (done.stdout, done.stderr.splitlines()[-1]) == (
        "",
        "tuned-kernels: accelerate.yaml: key tuned_kernels.rout is not a setting; the nearest is tuned_kernels.route",
    )
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("switch", "enabled"), [("--use-tuned-kernels", True), ("--use_tuned_kernels=False", False)])
def test_the_parser_takes_the_flag_and_returns_what_it_did_without_it(switch, enabled):
    source = """
        from transformers import HfArgumentParser, TrainingArguments
        (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
        import tuned_kernels
        print(arguments.seed, tuned_kernels.report().enabled)
    """
    assert run_python(source, switch, "--seed", 7, "--tuned-kernels-route", "auto").stdout == f"7 {enabled}\n"
