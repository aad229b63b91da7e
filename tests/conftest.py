import gc
import os

for name in [name for name in os.environ if name.startswith("TUNED_KERNELS")]:
    del os.environ[name]
os.environ["TUNED_KERNELS_ROUTE"] = "always"  # also for the processes that a module's fixture starts

import pytest  # noqa: E402
import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
torch.set_num_threads(1)

from hypothesis import HealthCheck, settings  # noqa: E402

import tuned_kernels as tk  # noqa: E402
from helpers import ON_GPU  # noqa: E402
from tuned_kernels.settings import Settings  # noqa: E402
from tuned_kernels.state import Routing, restart  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # `enable` and `disable` search the heap for layers, and the frameworks' imports fill most of it


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs an NVIDIA GPU, and there is none")


@pytest.fixture(autouse=True)
def fresh_plugin(tmp_path, monkeypatch):
    """The plugin is off, has met no key, sends every call to Triton, and has a cache folder of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    restart(Settings(route="always", table="none"), Routing())
    torch.manual_seed(0)
    yield
    tk.disable()


@pytest.fixture
def launches(monkeypatch):
    """The variant of each kernel that is launched, in order."""
    from helpers import record_launches

    return record_launches(monkeypatch.setattr)


@pytest.fixture
def few_candidates(monkeypatch):
    """Spares a GPU the compiles of a full tuning."""
    from helpers import limit_candidates

    limit_candidates(monkeypatch.setattr)
