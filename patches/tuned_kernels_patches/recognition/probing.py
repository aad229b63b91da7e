"""Find the formula that a call computes, by running the stock code on small seeded tensors in place of its own."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from tuned_kernels.patching.registry import Declined
from tuned_kernels.reporting.journal import summarize
from tuned_kernels_patches.recognition.pattern import Match, Operands, Pattern, argument
from tuned_kernels_patches.recognition.recording import Recorder, Stopped

Stock = Callable[[Operands], object]
Found = TypeVar("Found")

_TOLERANCE = 1e-5


class Failed(Declined):
    """The code has raised an error on a probe's tensors."""


class _Thread(threading.local):
    is_probing = False  # so a patch that the stock code reaches must stand aside, and count nothing


thread = _Thread()


def recognise(pattern: Pattern, stock: Stock, operands: Operands) -> Match:
    """Only the operands' shapes, dtypes and devices are read. Raises `Declined`."""
    device = next(iter(operands.values())).device
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    return in_isolation(lambda: _Probe(pattern, stock, operands).run(device, autocast))


def in_isolation(probe: Callable[[], Found]) -> Found:
    """On a new thread, which is outside of checkpointing, autocast, tracing, inference mode and a default device.

    Whatever stops the probe is raised as `Declined`, but for a lack of memory. That says nothing of the code, and the
    call itself needs more than its probe.
    """
    with ThreadPoolExecutor(1, "tuned-kernels-probe", setattr, (thread, "is_probing", True)) as pool:
        try:
            return pool.submit(probe).result()
        except (Declined, torch.OutOfMemoryError, MemoryError):
            raise
        except Stopped as stopped:
            raise Declined(str(stopped)) from None
        except Exception as error:
            raise Failed(f"it fails on a probe: {summarize(error)}") from None


class _Probe:
    def __init__(self, pattern: Pattern, stock: Stock, operands: Operands) -> None:
        self._pattern, self._stock, self._operands = pattern, stock, operands
        self._generator = torch.Generator().manual_seed(0)

    def run(self, device: torch.device, autocast: torch.dtype | None) -> Match:
        """First in fp32, where a small difference shows; then in the call's dtypes, which the code may branch on."""
        wide = self._draw(wide=True)
        results, recorder = self._call(wide)
        formulas = self._pattern.formulas(wide, recorder)
        formula = next((each for each in formulas if _close(results, self._exact(each, wide), _TOLERANCE)), None)
        if formula is None:
            raise Declined("its values match none of our formulas")
        self._check(formula, wide, results, _TOLERANCE)
        self._check_zeros(formula, wide)

        narrow = self._draw(wide=False)
        results, again = self._call(narrow)
        if again.numbers != recorder.numbers:
            raise Declined("its constants depend on the dtype")
        self._check(formula, narrow, results, self._rounding(results))
        if autocast:
            with torch.autocast(device.type, autocast), torch.no_grad():
                results, again = self._call({name: each.to(device) for name, each in narrow.items()})
            close = _close([each.cpu() for each in results], self._exact(formula, narrow), self._rounding(results))
            if again.numbers != recorder.numbers or not close:
                raise Declined("its values depend on autocast")
        with torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext():
            saved = self._saved({name: each.to(device) for name, each in narrow.items()} if autocast else narrow)
        return Match(formula, tuple(each.dtype for each in results), self._keeps_order(narrow), saved)

    def _rounding(self, results: Sequence[Tensor]) -> float:
        return max(_TOLERANCE, *(4 * torch.finfo(each.dtype).eps for each in (*self._operands.values(), *results)))

    def _draw(self, wide: bool) -> Operands:
        drawn = self._pattern.draw(self._operands, self._normal, wide)
        return {
            name: each.to(torch.float32 if wide else self._operands[name].dtype).requires_grad_()
            for name, each in drawn.items()
        }

    def _normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self._generator, dtype=torch.float64)

    def _call(self, operands: Operands) -> tuple[Sequence[Tensor], Recorder]:
        with Recorder(self._pattern.operators) as recorder:
            returned = self._stock(operands)
        results = returned if type(returned) is tuple and len(returned) > 1 else (returned,)
        if not all(isinstance(each, Tensor) for each in results):
            raise Declined("it does not return a tensor, or a tuple of tensors")
        return results, recorder

    def _exact(self, formula: Any, operands: Operands) -> Sequence[Tensor]:
        return self._pattern.exact(formula, {name: each.double() for name, each in operands.items()})

    def _check(self, formula: Any, operands: Operands, results: Sequence[Tensor], tolerance: float) -> None:
        wide = {name: each.detach().double().requires_grad_() for name, each in operands.items()}
        exact, upstream = self._exact(formula, wide), [self._normal(each.shape).to(each.dtype) for each in results]
        with torch.no_grad():
            inferred, _ = self._call(operands)
        if not (_close(results, exact, tolerance) and _close(inferred, exact, tolerance)):
            raise Declined("its values depend on the dtype, or on whether gradients are on")
        grads = torch.autograd.grad(results, list(operands.values()), upstream, materialize_grads=True)
        exact_grads = torch.autograd.grad(exact, list(wide.values()), [each.double() for each in upstream])
        if not _close(grads, exact_grads, 8 * tolerance):
            raise Declined("its gradients are not those of its values")

    def _check_zeros(self, formula: Any, operands: Operands) -> None:
        """Padding gives rows of zeros, where the least eps decides between zero and NaN."""
        zeroed = {**operands, argument(0): torch.zeros_like(operands[argument(0)])}
        results, exact = self._call(zeroed)[0], self._exact(formula, zeroed)
        same_nans = all(torch.equal(one.isnan(), other.isnan()) for one, other in zip(results, exact, strict=True))
        if not (same_nans and _close([x.nan_to_num() for x in results], [x.nan_to_num() for x in exact], _TOLERANCE)):
            raise Declined("its values differ from our formula's on a row of zeros")

    def _saved(self, operands: Operands) -> frozenset[str]:
        """What the code saves depends on which of the call's own operands need a gradient."""
        alike = {
            name: each.detach().requires_grad_(self._operands[name].requires_grad) for name, each in operands.items()
        }
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
            self._stock(alike)
        return frozenset(name for name, each in alike.items() if _is_covered(each, saved))

    def _keeps_order(self, operands: Operands) -> bool:
        try:
            kept = {not each.is_contiguous() for each in self._call(self._pattern.transposed(operands))[0]}
        except RuntimeError:  # its own `view` needs a contiguous input
            return False
        if len(kept) > 1:
            raise Declined("its results do not lie in memory alike")
        return kept.pop()


def _is_covered(operand: Tensor, saved: Sequence[Tensor]) -> bool:
    """Whether each element is in a saved view. A ReLU saves its result, and so only half of a packed input is."""
    memory = operand.untyped_storage()
    covered = torch.zeros(memory.nbytes() // operand.itemsize, dtype=torch.bool)

    def elements_of(view: Tensor) -> Tensor:
        return covered.as_strided(view.shape, view.stride(), view.storage_offset())

    for each in saved:
        if each.untyped_storage().data_ptr() == memory.data_ptr() and each.dtype is operand.dtype:
            elements_of(each).fill_(True)
    return bool(elements_of(operand).all())


def _close(results: Sequence[Tensor], exact: Sequence[Tensor], tolerance: float) -> bool:
    """Row by row, as the rows differ in scale."""
    return [each.shape for each in results] == [each.shape for each in exact] and all(
        bool(((result.double() - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)).all())
        for result, wanted in zip(results, exact, strict=True)
    )
