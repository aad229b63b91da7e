"""Lightning's `ddp_spawn`, after `enable()` in the parent alone."""

import json
from pathlib import Path

import pytest
import small_job

from processes import run

pytestmark = pytest.mark.integration

SCRIPT = """
import json, pathlib, lightning, small_job, torch

class Job(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.model, self.losses = name, small_job.make_model(), []

    def training_step(self, *_):
        loss = small_job.loss_of(self.model, small_job.batch(self.global_rank))
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

    def on_train_end(self):
        pathlib.Path(f"{self.name}-{self.global_rank}.json").write_text(json.dumps(small_job.outcome(self.losses)))

def fit(name):
    trainer = lightning.Trainer(
        strategy="ddp_spawn", accelerator="cpu", devices=2, max_steps=small_job.STEPS, barebones=True
    )
    trainer.fit(Job(name), torch.utils.data.DataLoader(range(16)))

if __name__ == "__main__":
    import tuned_kernels

    tuned_kernels.enable(warmup_steps=2, report="reports")
    fit("tuned")
    tuned_kernels.disable()
    fit("stock")
"""


def test_spawned_ranks_run_the_kernels_with_the_parents_settings_and_follow_the_stock_loss(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "small_job.py").symlink_to(Path(small_job.__file__))
    run("python", "train.py", cwd=tmp_path, **small_job.ON_CPU)
    tuned, stock = (
        [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in (0, 1)] for name in ("tuned", "stock")
    )
    small_job.check(tuned, stock, warmup_steps=2)
    reports = [json.loads(path.read_text()) for path in (tmp_path / "reports").rglob("rank-*.json")]
    assert sorted((each["rank"], each["steps"]) for each in reports) == [(0, small_job.STEPS), (1, small_job.STEPS)]
    assert len({each["table_digest"] for each in reports}) == 1
