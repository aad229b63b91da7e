"""Every use of a Triton name that is not public. `tests/test_internals.py` fails when one moves."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl

# Triton calls this once for each key that an autotuned kernel has not met, before it times anything.
AUTOTUNE_TARGET = "triton.runtime.autotuner:Autotuner.prune_configs"

_LEADING = ["gridX", "gridY", "gridZ", "stream", "function"]
_KNOWN_LAUNCHERS = (
    [*_LEADING, "args"],
    [*_LEADING, "kernel_metadata", "launch_metadata", "launch_enter_hook", "launch_exit_hook", "args"],
)
_interpreter_lock = threading.Lock()


def is_interpreted(kernel: Any) -> bool:
    """Triton decides this when a kernel is defined, whatever the environment says later."""
    return not isinstance(kernel, triton.JITFunction)


def annotations(kernel: Any) -> dict[str, Any]:
    return {name: parameter.annotation for name, parameter in inspect.signature(kernel.fn).parameters.items()}


def source_module(source: Any) -> str:
    """The module that defines the kernel which a compilation listener is told of."""
    return getattr(getattr(source, "fn", None), "__module__", None) or ""


def divisible_by(count: int) -> list[list[Any]]:
    return [["tt.divisibility", count]]


def load(compiled: Any) -> None:
    """Put a compiled kernel on the current device. Raises if it does not fit, or if there is no C compiler."""
    compiled._init_handles()


def has_direct_launch() -> bool:
    """Whether this Triton's launcher takes its arguments as `build` gives them."""
    from triton.backends.nvidia import driver

    launcher = getattr(driver, "CudaLauncher", object)
    return list(inspect.signature(launcher.__call__).parameters)[1:] in _KNOWN_LAUNCHERS


def direct_launch(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """A loaded kernel's launcher, and what it takes between the stream and the kernel's own arguments."""
    run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)  # and no launch hooks
    if triton.__version__.startswith("3.6.") and not (run.global_scratch_size or run.profile_scratch_size):
        # The C function itself, as the Python around it only allocates scratch memory.
        return run.launch, (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *metadata)
    return run, (compiled.function, *metadata)


@contextlib.contextmanager
def faithful_interpreter() -> Iterator[None]:
    """Make the interpreter, whose state is global, do what a GPU does for one launch."""
    from triton.runtime import interpreter

    # numpy would warn of the arithmetic in masked lanes.
    with _interpreter_lock, mock.patch.multiple(interpreter, **_corrections(interpreter)), np.errstate(all="ignore"):
        yield


def _corrections(interpreter: Any) -> dict[str, Any]:
    convert_float, patch_tensor = interpreter._convert_float, interpreter._patch_lang_tensor
    patch_language, scopes = interpreter._patch_lang, {}

    def convert(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        """It truncates to bf16, where a GPU rounds to nearest."""
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.view(np.uint16).astype(np.uint32) << 16
        return convert_float(values, source, target, rounding)

    def patch_index(tensor: Any, scope: Any) -> None:
        """It fails on run-time loop bounds under numpy 2.4."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_once(function: Any) -> Any:
        """It patches the language again at each call of a helper."""
        package = function.__module__.partition(".")[0]
        if package not in scopes:
            scopes[package] = patch_language(function)
        return scopes[package]

    class ReduceOps(interpreter.ReduceOps):  # type: ignore[misc]
        def generic_reduce(self, inputs: Any) -> Any:
            """It would sum pairs one element at a time."""
            if self.combine_fn.__name__ == "add_pairs":
                return tuple(self.sum(each) for each in inputs)
            return super().generic_reduce(inputs)

    return {
        "_convert_float": convert,
        "_patch_lang_tensor": patch_index,
        "_patch_lang": patch_once,
        "ReduceOps": ReduceOps,
    }
