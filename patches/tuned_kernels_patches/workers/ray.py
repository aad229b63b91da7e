"""Ray's actors and tasks. A variable in the runtime environment of each reaches its worker on any cluster.

The job's own runtime environment would not do, since it is fixed at `ray.init`, which may come before `enable()`.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from tuned_kernels.settings import workers


def creating_actors(packed: Callable[[], str | None], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def _remote(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if settings := packed():
            options["runtime_env"] = _with_variable(options.get("runtime_env"), settings)
        return original(self, args, kwargs, **options)

    return _remote


def submitting_tasks(packed: Callable[[], str | None], original: Callable[..., Any]) -> Callable[..., Any]:
    """A task comes with its runtime environment twice: as it is, for Ray Client, and serialized."""
    serialize = sys.modules[original.__module__].get_runtime_env_info  # if Ray has moved it, the patch is skipped

    @functools.wraps(original)
    def _remote(
        self: Any, args: Any = None, kwargs: Any = None, serialized_runtime_env_info: str | None = None, **options: Any
    ) -> Any:
        if settings := packed():
            options["runtime_env"] = _with_variable(options.get("runtime_env"), settings)
            serialized_runtime_env_info = serialize(options["runtime_env"], is_job_runtime_env=False, serialize=True)
        return original(self, args, kwargs, serialized_runtime_env_info, **options)

    return _remote


def _with_variable(runtime_env: Any, settings: str) -> Any:
    from ray.runtime_env import RuntimeEnv

    changed = copy.copy(runtime_env) if runtime_env else RuntimeEnv()
    changed["env_vars"] = {**changed.get("env_vars", {}), workers.FOR_WORKER: settings}
    return changed
