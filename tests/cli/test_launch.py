import json
import shutil
import signal
import subprocess

import pytest

import tuned_kernels as tk
from processes import PATH, free_port, run, run_python

LAUNCH = [shutil.which("tuned-kernels", path=PATH), "launch"]
TRAIN = """
import os, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Embedding(9, 16), torch.nn.LayerNorm(16)).to(device)
optimizer = torch.optim.SGD(model.parameters())
os.chdir("/")
for step in range(3):
    model(torch.randint(9, (step + 2,), device=device)).square().sum().backward()
    optimizer.step()
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("python", 1),
        ("torchrun --nproc-per-node 2 --master-port {port}", 2),
        ("accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}", 2),
    ],
)
def test_an_unmodified_script_runs_on_the_kernels_and_freezes(command, ranks, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    options = ["--report", "my reports", "--warmup-steps", "2", "--tune-budget-s", "0"]
    done = run(*LAUNCH, *options, "--", *command.format(port=free_port()).split(), "train.py", cwd=tmp_path)
    reports = [json.loads(path.read_text()) for path in sorted((tmp_path / "my reports").iterdir())]
    assert [(each["rank"], each["world_size"], each["frozen_at_step"]) for each in reports] == [
        (rank, ranks, 2) for rank in range(ranks)
    ]
    assert all(
        each["calls"]["layer_norm"] == each["calls"]["embedding"] == {"triton": 3, "torch": 0} for each in reports
    )
    assert len({each["table_digest"] for each in reports}) == 1
    assert done.stderr.count("tuned-kernels: frozen at step 2") == 1


def test_arguments_input_and_the_exit_status_pass_through():
    arguments = ["--", "--help", "", "a b", "$HOME; *", "--route"]
    source = "import json, sys; print(json.dumps([sys.argv[1:], sys.stdin.read()])); sys.exit(7)"
    done = run(*LAUNCH, "--", "python", "-c", source, *arguments, stdin="typed", status=7)
    assert (json.loads(done.stdout), done.stderr) == ([arguments, "typed"], "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_command_itself(number):
    with subprocess.Popen([*LAUNCH, "--", "sh", "-c", "echo $$; exec sleep 60"], stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(30) == -number


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "message"),
    [
        ("--route fast -- echo ran", {}, 2, "flag --route is 'fast'"),
        ("--warmup 2 -- echo ran", {}, 2, "the nearest is --warmup-steps"),
        ("--warmup_steps 0 -- echo ran", {}, 2, "flag --warmup-steps is '0'"),
        ("--report /dev/null/reports -- echo ran", {}, 2, "/dev/null is a file, and must be a folder"),
        ("--table / -- echo ran", {}, 2, "it is a folder, and must be a file"),
        ("--config missing.yaml -- echo ran", {}, 2, "missing.yaml cannot be read"),
        ("echo ran", {}, 2, "put the command after --"),
        ("-- echo ran", {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, 2, "TORCH_DEVICE_BACKEND_AUTOLOAD"),
        ("-- echo ran", {"TUNED_KERNELS": "maybe"}, 2, "it takes 1 or 0"),
        ("-- no-such-command", {}, 127, "cannot run 'no-such-command'"),
    ],
)
def test_a_mistake_gets_one_message_and_starts_nothing(arguments, variables, status, message):
    done = run(*LAUNCH, *arguments.split(), status=status, **variables)
    assert message in done.stderr
    assert (done.stdout, "Traceback" in done.stderr) == ("", False)


def test_the_variable_at_zero_beats_the_helper():
    done = run(*LAUNCH, "--", "printenv", "TUNED_KERNELS", TUNED_KERNELS=0)
    assert (done.stdout, done.stderr) == ("0\n", "tuned-kernels: TUNED_KERNELS=0 keeps the plugin off\n")


def test_the_helpers_file_stays_a_file_so_that_a_scripts_own_beats_it(tmp_path):
    (tmp_path / "a.yaml").write_text("warmup_steps: 7")
    done = run(
        *LAUNCH,
        "--config",
        "a.yaml",
        "--exclude",
        "a",
        "--exclude",
        "b",
        "--",
        "env",
        cwd=tmp_path,
        TUNED_KERNELS_ROUTE=None,
    )
    variables = {line for line in done.stdout.splitlines() if line.startswith("TUNED_KERNELS")}
    assert variables == {"TUNED_KERNELS=1", f"TUNED_KERNELS_CONFIG={tmp_path}/a.yaml", "TUNED_KERNELS_EXCLUDE=a,b,"}


def test_the_version_is_that_of_the_code_that_runs_and_torch_is_not_imported():
    source = """
        import atexit, sys
        from tuned_kernels.cli import main
        atexit.register(lambda: print("torch" in sys.modules))
        main()
    """
    assert run_python(source, "--version").stdout.split() == [tk.__version__, "False"]
