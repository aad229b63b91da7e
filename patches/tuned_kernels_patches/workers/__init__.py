"""The patches that turn the plugin on, with this process's settings, in the workers that it starts."""

from collections.abc import Callable
from functools import partial

from tuned_kernels.patching.registry import Registry
from tuned_kernels_patches.workers import multiprocessing, ray

PREFIX = "workers."


def register(registry: Registry, packed: Callable[[], str | None], adopt: Callable[[str], None]) -> None:
    """`packed` gives the settings for a worker, or None while the plugin is off. A spawned worker calls `adopt`."""
    offer = registry.offer_once_imported
    start = "multiprocessing.process:BaseProcess.start"
    offer(f"{PREFIX}multiprocessing", start, partial(multiprocessing.starting, packed, adopt))
    offer(f"{PREFIX}ray.actors", "ray.actor:ActorClass._remote", partial(ray.creating_actors, packed))
    offer(f"{PREFIX}ray.tasks", "ray.remote_function:RemoteFunction._remote", partial(ray.submitting_tasks, packed))
