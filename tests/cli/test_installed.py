"""The package as users get it, run far from the checkout. Pip fetches the build backend from the package index."""

import json
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from processes import run

ROOT = Path(__file__).parents[2]
TRAIN = """
import torch, tuned_kernels, tuned_kernels_autoload, tuned_kernels_patches
print(tuned_kernels.__file__, tuned_kernels_autoload.__file__, tuned_kernels_patches.__file__, file=open("paths", "w"))
torch.manual_seed(0)
norm = torch.nn.RMSNorm(16, device="cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.SGD(norm.parameters())
while True:
    norm(torch.randn(4, 16).to(norm.weight)).exp().mean().backward()
    optimizer.step()
"""


@pytest.mark.integration
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_an_installed_package_runs_demo_and_compare(source, tmp_path):
    checkout, environment = tmp_path / "checkout", tmp_path / "venv"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".git", ".venv*", ".*cache", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy the working tree"]):
            run(*git, *arguments)
        requirement = f"git+{checkout.as_uri()}"

    # It borrows torch and pip. Python does not follow a borrowed folder's own .pth files, which lead to the checkout.
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, command = environment / "bin/python", environment / "bin/tuned-kernels"
    outside = {"cwd": tmp_path, "PYTHONPATH": None, "HF_HUB_OFFLINE": 1}
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement, **outside)
    shutil.rmtree(checkout)

    assert run(command, "demo", **outside).stdout.count("frozen at step 3") == 2
    options = ["--steps", 1, "--warmup-steps", 1, "--json", "figures.json"]
    run(command, "compare", *options, "--", python, "-c", TRAIN, **outside)
    assert [Path(each).parents[1] for each in (tmp_path / "paths").read_text().split()] == [packages] * 3
    found = json.loads((tmp_path / "figures.json").read_text())
    assert found["losses_agree"] and found["tuned"]["ranks"][0]["report"]["calls"]["rms_norm"]["triton"] == 2
