"""Compile a kernel from an explicit signature, and launch it with no look at its arguments.

Triton's own `kernel[grid](...)` specialises on the values that it is given, so that 1, multiples of 16 and 2³¹
each compile again. Here a `Variant` says all that the compiler may assume, and no token count is part of it.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from tuned_kernels.runtime import torch_internals, triton_internals
from tuned_kernels.runtime.device import Device
from tuned_kernels.runtime.layout import LAYOUT_FIELDS

# launch(grid_x, grid_y, tensors, *scalars). A tensor that the spec does not use may be None.
# Its device must be the current one, which `Slot.runner` sees to.
Launch = Callable[..., None]

_POINTERS = {"float32": "*fp32", "bfloat16": "*bf16", "float16": "*fp16", "int32": "*i32", "int64": "*i64"}
_SCALARS = {tl.int64: "i64", tl.float32: "fp32", tl.tuple: ("i64",) * LAYOUT_FIELDS, tl.constexpr: "constexpr"}


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel, whose arguments are pointers, then scalars, then `spec`.

    A scalar is annotated `tl.int64` or `tl.float32`, or `tl.tuple` if it is a `layout.Layout`.
    """

    kernel: Any
    pointers: tuple[tuple[str, int], ...]  # the dtype of each, and its alignment in bytes
    spec: Hashable
    warps: int
    pdl: bool = False  # it may be scheduled before the previous kernel has ended
    registers: int | None = None  # a thread's limit, so that as many programs fit together as the grid expects


class Source(ASTSource):  # type: ignore[misc]
    """Lets a compilation listener tell our kernels from other libraries'."""


# Never emptied: a CUDA graph may have captured any kernel that was ever launched.
_compiled: dict[tuple[Variant, Device], Any] = {}
_launches: dict[tuple[Variant, Device], Launch] = {}


def is_compiled(variant: Variant, device: Device) -> bool:
    return device.interpreted or (variant, device) in _compiled


def compile_variant(variant: Variant, device: Device) -> Any:
    """Needs no GPU, and may run in many threads at once."""
    if not is_compiled(variant, device):
        pointers = (_POINTERS[dtype] for dtype, _ in variant.pointers)
        signature = {
            name: next(pointers) if annotation is tl.tensor else _SCALARS[annotation]
            for name, annotation in triton_internals.annotations(variant.kernel).items()
        }
        alignments = {(index,): triton_internals.divisible_by(size) for index, (_, size) in enumerate(variant.pointers)}
        options: dict[str, Any] = {"num_warps": variant.warps, "num_stages": 1, "enable_fp_fusion": True}
        if variant.pdl:
            options["launch_pdl"] = True
        if variant.registers and device.nvidia:
            options["maxnreg"] = variant.registers
        source = Source(variant.kernel, signature, {"spec": variant.spec}, alignments)
        _compiled.setdefault((variant, device), triton.compile(source, device.target, options))
    return _compiled.get((variant, device))


def build(variant: Variant, device: Device) -> Launch:
    """Compile and load a variant, once. Raises whatever the compiler or the driver raises."""
    if device.interpreted:
        return _interpreted(variant)
    if (variant, device) not in _launches:
        compiled = compile_variant(variant, device)
        with torch.cuda.device(device.place):
            triton_internals.load(compiled)
        is_direct = launch_route(device) == "direct"
        _launches[variant, device] = _direct(compiled, variant, device) if is_direct else _public(compiled)
    return _launches[variant, device]


def launch_route(device: Device) -> str:
    if device.interpreted:
        return "interpreted"
    if not device.nvidia:
        return "Triton's public launch, as the direct one is for NVIDIA"
    if not triton_internals.has_direct_launch():
        return "Triton's public launch, which is slower: this Triton has no direct one"
    return "direct"


def _direct(compiled: Any, variant: Variant, device: Device) -> Launch:
    """The launch is written out for its arguments, as Inductor's are. A loop over them doubles its Python's time."""
    run, fixed = triton_internals.direct_launch(compiled)
    names = {f"fixed_{place}": each for place, each in enumerate(fixed)}
    arguments = list(triton_internals.annotations(variant.kernel))[:-1]  # less `spec`
    pointers, scalars = (
        [f"_{name}" for name in part]
        for part in (arguments[: len(variant.pointers)], arguments[len(variant.pointers) :])
    )
    addresses = [f"0 if {name} is None else {name}.data_ptr()" for name in pointers]
    source = f"""
def launch({", ".join(["grid_x", "grid_y", "tensors", *scalars])}):
    {", ".join(pointers)}, = tensors
    run(grid_x, grid_y, 1, stream({device.place.index}), {", ".join([*names, *addresses, *scalars])}, None)
"""
    exec(source, namespace := {**names, "run": run, "stream": torch_internals.cuda_accessors()[1]})
    return cast(Launch, namespace["launch"])


def _public(compiled: Any) -> Launch:
    def launch(grid_x: int, grid_y: int, tensors: Sequence[torch.Tensor | None], *scalars: Any) -> None:
        compiled[grid_x, grid_y, 1](*tensors, *scalars, None)

    return launch


def _interpreted(variant: Variant) -> Launch:
    def launch(grid_x: int, grid_y: int, tensors: Sequence[torch.Tensor | None], *scalars: Any) -> None:
        # The interpreter would forgive a broken promise that a GPU does not.
        pointers = []
        for tensor, (dtype, alignment) in zip(tensors, variant.pointers, strict=True):
            tensor = torch.empty(0, dtype=getattr(torch, dtype)) if tensor is None else tensor
            if tensor.dtype != getattr(torch, dtype) or tensor.data_ptr() % alignment:
                raise AssertionError(f"{variant} got a {tensor.dtype} tensor at {tensor.data_ptr():#x}")
            pointers.append(tensor.data)  # it copies every argument back, which must not count as a write
        with triton_internals.faithful_interpreter():
            variant.kernel[grid_x, grid_y](*pointers, *scalars, variant.spec)

    return launch
