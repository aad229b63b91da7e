"""Ray's actors and tasks, on a cluster of this machine alone."""

import json
import tempfile
from pathlib import Path

import pytest
import small_job

from processes import run

pytestmark = pytest.mark.integration

# It starts a cluster while the plugin is off. Another driver joins that cluster, and then this one turns the plugin on.
SCRIPT = """
import json, pathlib, subprocess, sys, ray, small_job, torch

@ray.remote(num_cpus=0, runtime_env={"env_vars": {"OWN": "kept"}})
class Rank:
    def train(self, rank, store):
        import os

        assert (os.environ["OWN"], os.environ["OF_THE_JOB"]) == ("kept", "kept")
        torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        return small_job.train(rank)

def train_on_actors(name):
    actors, store = [Rank.remote(), Rank.remote()], pathlib.Path(name).absolute().as_uri()
    save(name, ray.get([actor.train.remote(rank, store) for rank, actor in enumerate(actors)]))

def save(name, outcomes):
    pathlib.Path(f"{name}.json").write_text(json.dumps(outcomes))

job = {"env_vars": {"OF_THE_JOB": "kept"}}
if sys.argv[1] == "join":
    ray.init(sys.argv[2], runtime_env=job)
    train_on_actors("by_flag")
    sys.exit()

cluster = ray.init(
    "local", num_cpus=1, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, object_store_memory=10**8,
    runtime_env=job, _temp_dir=sys.argv[2],
)
address = cluster.address_info["gcs_address"]
assert address.startswith("127.0.0.1:")
flags = ["--use-tuned-kernels", "--tuned-kernels-warmup-steps", "2"]
subprocess.run([sys.executable, __file__, "join", address, *flags], check=True)

import tuned_kernels

task = ray.remote(small_job.train)
tuned_kernels.enable(warmup_steps=1)
save("task_by_call", [ray.get(task.remote())])
tuned_kernels.disable()
save("task_stock", [ray.get(task.remote())])
train_on_actors("stock")
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    pytest.importorskip("ray")
    folder = tmp_path_factory.mktemp("ray")
    (folder / "driver.py").write_text(SCRIPT)
    (folder / "small_job.py").symlink_to(Path(small_job.__file__))
    # Even with its usage statistics off, Ray asks the clouds' metadata servers where it runs, unless this file exists.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    private = {"HOME": folder, "XDG_CACHE_HOME": folder, "RAY_USAGE_STATS_ENABLED": 0, "RAY_ADDRESS": None}
    private["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = 0  # on Linux too, this keeps Ray on the loopback address
    with tempfile.TemporaryDirectory() as short:  # the path of a socket has few bytes
        run("python", "driver.py", "start", short, cwd=folder, **private, **small_job.ON_CPU)
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.mark.xdist_group("ray")
def test_a_drivers_flags_reach_its_actors_on_a_running_cluster_and_they_follow_the_stock_loss(outcomes):
    small_job.check(outcomes["by_flag"], outcomes["stock"], warmup_steps=2)


@pytest.mark.xdist_group("ray")
def test_enable_after_ray_has_started_reaches_a_task_and_disable_takes_that_back(outcomes):
    small_job.check(outcomes["task_by_call"], outcomes["task_stock"], warmup_steps=1)
