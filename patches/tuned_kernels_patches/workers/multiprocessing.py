"""The processes of `multiprocessing`, which `torch.multiprocessing.spawn` and Lightning's `ddp_spawn` start.

The settings travel in the pickle of the `Process`. The environment would not do: a fork server keeps the one that it
was started with, and every unrelated subprocess would inherit it.
"""

import functools
from collections.abc import Callable
from typing import Any

from tuned_kernels.patching.code import WhenLoaded

_ATTRIBUTE = "_tuned_kernels_settings"


def starting(
    packed: Callable[[], str | None], adopt: Callable[[str], None], original: Callable[..., Any]
) -> Callable[..., Any]:
    """A plain fork pickles nothing, and has the plugin on already."""

    @functools.wraps(original)
    def start(self: Any) -> Any:
        if (settings := packed()) is None or _loads_data(self):
            return original(self)
        vars(self)[_ATTRIBUTE] = WhenLoaded(adopt, settings)
        try:
            return original(self)
        finally:
            vars(self).pop(_ATTRIBUTE, None)

    return start


def _loads_data(process: Any) -> bool:
    module = getattr(getattr(process, "_target", None), "__module__", None)
    return str(module).startswith(("torch.utils.data.", "torchdata."))
