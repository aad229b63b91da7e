"""Ray's actors and tasks. A variable in the runtime environment of each reaches its worker on any cluster.

The job's own runtime environment would not do, since it is fixed at `ray.init`, which may come before `enable()`.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from tuned_kernels.settings import workers

_SERIALIZED = "serialized_runtime_env_info"


def creating_actors(packed: Callable[[], str | None], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def _remote(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if settings := packed():
            options["runtime_env"] = _with_variable(options.get("runtime_env"), settings)
        return original(self, args, kwargs, **options)

    return _remote


def submitting_tasks(packed: Callable[[], str | None], original: Callable[..., Any]) -> Callable[..., Any]:
    """A task comes with its runtime environment twice: as it is, for Ray Client, and serialized."""
    if _SERIALIZED not in inspect.signature(original).parameters:
        raise TypeError(f"it takes no {_SERIALIZED}; give your tasks TUNED_KERNELS=1 in their runtime_env")
    serialize = sys.modules[original.__module__].get_runtime_env_info

    @functools.wraps(original)
    def _remote(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if settings := packed():
            options["runtime_env"] = _with_variable(options.get("runtime_env"), settings)
            options[_SERIALIZED] = serialize(options["runtime_env"], is_job_runtime_env=False, serialize=True)
        return original(self, args, kwargs, **options)

    return _remote


def _with_variable(runtime_env: Any, settings: str) -> Any:
    from ray.runtime_env import RuntimeEnv

    changed = copy.copy(runtime_env) if runtime_env else RuntimeEnv()
    changed["env_vars"] = {**changed.get("env_vars", {}), workers.FOR_WORKER: settings}
    return changed
