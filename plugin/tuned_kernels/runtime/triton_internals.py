"""Every use of a Triton name that is not public. `tests/runtime/test_internals.py` fails when one moves."""

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError
from triton.runtime import cache
from triton.runtime.errors import OutOfResources, PTXASError

AUTOTUNER_RUN = "triton.runtime.autotuner:Autotuner.run"
AUTOTUNER_BENCH = "triton.runtime.autotuner:Autotuner._bench"  # times one config
# What a launch raises before its kernel has started. A failed compiler pass is a plain RuntimeError.
BUILD_ERRORS: tuple[type[Exception], ...] = (CompilationError, OutOfResources, PTXASError, RuntimeError)

_LEADING = ["gridX", "gridY", "gridZ", "stream", "function"]
# This launcher hands its arguments on to a C function as they are. The other kind packs them first.
_THIN_LAUNCHER = [*_LEADING, "args"]
_PACKING_LAUNCHER = [*_LEADING, "kernel_metadata", "launch_metadata", "launch_enter_hook", "launch_exit_hook", "args"]
_interpreter_lock = threading.Lock()


def is_interpreted(kernel: Any) -> bool:
    """Triton decides this when a kernel is defined, whatever the environment says later."""
    return not isinstance(kernel, triton.JITFunction)


def annotations(kernel: Any) -> dict[str, Any]:
    return {name: parameter.annotation for name, parameter in inspect.signature(kernel.fn).parameters.items()}


def compiled_variant(source: Any) -> tuple[str, dict[str, str]]:
    """Name the kernel that a compilation listener is told of, and all that is compiled in of each argument."""
    if not isinstance(source, triton.compiler.ASTSource):
        return "", {}
    variant = {name: str(source.signature.get(name)) for name in source.fn.arg_names}
    for (position, *_), fact in (*source.constants.items(), *source.attrs.items()):
        if fact != []:
            variant[source.fn.arg_names[position]] += f" {fact}"
    return f"{source.fn.__module__}.{source.name}", variant


def autotuned_source(autotuner: Any) -> tuple[str, bytes, list[str]]:
    """Return the kernel's name, its code, and the arguments in its key."""
    function = autotuner.base_fn
    return f"{function.__module__}.{function.__qualname__}", function.__code__.co_code, list(autotuner.keys)


def has_launched(autotuner: Any) -> bool:
    return hasattr(autotuner, "best_config")


def allowed_configs(autotuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the configs that the kernel's own pruning leaves for this call."""
    twin = copy.copy(autotuner)  # another thread's launch would clear the arguments
    twin.nargs = dict(zip(twin.arg_names, args, strict=False))
    return list(twin.prune_configs(kwargs))


def reset_outputs(autotuner: Any, args: Sequence[Any], kwargs: dict[str, Any], config: Any) -> None:
    """Do what `reset_to_zero` does before a key's first launch, and only then."""
    named = dict(zip(autotuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs()
    if autotuner.user_defined_pre_hook:
        autotuner.pre_hook(named, reset_only=True)
    else:  # not through Triton's own hook, which in 3.6 fails on an output that is None
        for name in autotuner.reset_to_zero:
            if named.get(name) is not None:
                named[name].zero_()


def divisible_by(count: int) -> list[list[Any]]:
    return [["tt.divisibility", count]]


def hash_library() -> None:
    """Compute the hash of Triton's own files that is part of every cache key. Triton keeps it."""
    cache.triton_key()


def launcher_class() -> Callable[[Any, Any], Any] | None:
    """Return what makes a kernel's launcher from its source and metadata, or None with no GPU or no C compiler."""
    try:
        return cast(Callable[[Any, Any], Any], triton.runtime.driver.active.launcher_cls)
    except Exception:
        return None


def load(compiled: Any) -> None:
    """Put a compiled kernel on the current device. Raises if it does not fit, or if there is no C compiler."""
    compiled._init_handles()


def has_direct_launch() -> bool:
    """Whether this Triton's launcher takes its arguments as `build` gives them."""
    from triton.backends.nvidia import driver

    return _parameters(getattr(driver, "CudaLauncher", object)) in (_THIN_LAUNCHER, _PACKING_LAUNCHER)


def _parameters(launcher: type) -> list[str]:
    return list(inspect.signature(launcher.__call__).parameters)[1:]


def direct_launch(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Return a loaded kernel's launcher, and what it takes between the stream and the kernel's own arguments."""
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)  # and no launch hooks
    if _parameters(type(run)) == _THIN_LAUNCHER and not (run.global_scratch_size or run.profile_scratch_size):
        # Its Python only allocates scratch memory, so call the C function itself, with what a dry run shows it gets.
        twin, stream, argument = copy.copy(run), object(), object()
        twin.launch = mock.Mock()
        twin(1, 2, 3, stream, *fixed, argument)
        passed = twin.launch.call_args.args
        if passed[:4] == (1, 2, 3, stream) and passed[-1] is argument:
            return run.launch, passed[4:-1]
    return run, fixed


@contextlib.contextmanager
def faithful_interpreter() -> Iterator[None]:
    """Make the interpreter, whose state is global, do what a GPU does for one launch."""
    from triton.runtime import interpreter

    def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
        """It would round the product."""
        return interpreter.TensorHandle(
            (x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    with (
        _interpreter_lock,
        mock.patch.multiple(interpreter, **_corrections(interpreter)),
        mock.patch.object(interpreter.InterpreterBuilder, "create_fma", fma),
        np.errstate(all="ignore"),  # numpy would warn of the arithmetic in masked lanes
    ):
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
