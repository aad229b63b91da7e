"""Turning the plugin on in a script that does not mention it."""

import json

import pytest

from processes import run, run_python

USE_A_NORM = """
import json, torch, tuned_kernels
torch.nn.RMSNorm(8, device=(device := "cuda" if torch.cuda.is_available() else "cpu"))(torch.ones(2, 8, device=device))
print(json.dumps(tuned_kernels.report().to_dict()))
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    "first",
    [
        "import torch",
        "import tuned_kernels; tuned_kernels.enable()",
        "from tuned_kernels import ops",
        "import tuned_kernels.nn",
        "import triton",
    ],
)
def test_any_order_of_imports_works_with_the_plugin_on(first):
    report = json.loads(run_python(first + USE_A_NORM, TUNED_KERNELS=1).stdout)
    assert report["calls"]["rms_norm"] == {"triton": 1, "torch": 0}


def test_a_model_whose_import_brings_torch_in_is_patched():
    report = json.loads(
        run_python("import transformers.models.llama.modeling_llama" + USE_A_NORM, TUNED_KERNELS=1).stdout
    )
    assert {patch["name"]: patch["state"] for patch in report["patches"]}[
        "transformers.llama.LlamaRMSNorm"
    ] == "applied"


@pytest.mark.parametrize("parsed", [False, True])
def test_the_flag_turns_it_on_and_stays_on_the_command_line(parsed):
    flags = ["--use-tuned-kernels", "--tuned-kernels-exclude", "*.embedding", "--tuned-kernels-warmup-steps", "5"]
    parse = "import argparse, sys, torch, tuned_kernels as tk; tk.add_arguments(argparse.ArgumentParser()).parse_args()"
    parse = parse if parsed else "import sys, torch"
    report = json.loads(run_python(f"{parse}; assert sys.argv[1:] == {flags}" + USE_A_NORM, *flags).stdout)
    assert [patch["name"] for patch in report["patches"] if patch["state"] != "applied"] == ["torch.embedding"]


@pytest.mark.parametrize("switch", [None, "0"])
def test_when_it_is_off_nothing_of_the_plugin_is_imported(switch):
    source = "import sys, torch; print([name for name in sys.modules if name.startswith('tuned_kernels')])"
    assert run_python(source, TUNED_KERNELS=switch).stdout.strip() == "['tuned_kernels_autoload']"


@pytest.mark.parametrize(
    ("arguments", "switch"), [(["--use-tuned-kernels"], "0"), (["--use_tuned_kernels", "False"], None), (["-h"], None)]
)
def test_a_flag_that_leaves_it_off_imports_no_kernel(arguments, switch):
    source = "import sys, torch; print('tuned_kernels.session' in sys.modules)"
    assert run_python(source, *arguments, TUNED_KERNELS=switch).stdout == "False\n"


def test_a_process_that_runs_no_layer_is_silent_and_imports_no_framework(tmp_path):
    source = """
        import sys, torch
        assert not torch.cuda.is_initialized()
        assert not {"transformers", "accelerate", "megatron", "rich"} & set(sys.modules)
    """
    done = run_python(source, TUNED_KERNELS=1, TUNED_KERNELS_REPORT=tmp_path / "reports")
    assert (done.stdout, done.stderr, (tmp_path / "reports").exists()) == ("", "", False)


def test_a_bad_variable_stops_the_script_with_one_line():
    done = run_python("import torch", status=2, TUNED_KERNELS=1, TUNED_KERNELS_ROOT="auto")
    assert (
        done.stderr
        == "tuned-kernels: variable TUNED_KERNELS_ROOT is not a setting; the nearest is TUNED_KERNELS_ROUTE\n"
    )


def test_without_a_gpu_calls_go_to_pytorch_and_the_report_says_so():
    report = json.loads(run_python(USE_A_NORM, TUNED_KERNELS=1, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="").stdout)
    assert (report["backend"], report["fallbacks"]) == (
        "torch",
        [{"op": "rms_norm", "reason": "there is no GPU", "calls": 1}],
    )


FORKED_RANK = """
import json, multiprocessing, torch, tuned_kernels as tk

def normalize(batch):
    return torch.nn.LayerNorm(1)(torch.ones(1)).tolist()

def rank():
    for _ in range(5):
        tk.step()
    list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=normalize, multiprocessing_context="spawn"))
    print(json.load(open("rank-0.json"))["steps"])

if __name__ == "__main__":
    (process := multiprocessing.get_context("fork").Process(target=rank)).start()
    process.join()
"""


def test_a_forked_rank_writes_its_last_report_and_its_data_loaders_worker_writes_none(tmp_path):
    (tmp_path / "train.py").write_text(FORKED_RANK)
    done = run("python", "train.py", cwd=tmp_path, TUNED_KERNELS=1, TUNED_KERNELS_REPORT=".")
    assert done.stdout in ("3\n", "5\n")  # as at the freeze, or brought up to date since
    assert [json.loads(path.read_text())["steps"] for path in tmp_path.rglob("rank-*.json")] == [5]
