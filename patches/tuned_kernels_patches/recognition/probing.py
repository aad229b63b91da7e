"""Find the formula that a call computes, by running the stock code on small seeded tensors in place of its own."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tuned_kernels.journal import summarize
from tuned_kernels.launchers import reference
from tuned_kernels.ops.norm_plan import Form, describe
from tuned_kernels.registry import Declined
from tuned_kernels_patches.recognition.watching import Stopped, Watch

X, GATE = "<input>", "<gate>"  # the other operands go by their attributes' names
Operands = dict[str, Tensor]
Stock = Callable[[Operands], object]

_SCALES = (-9, -7, -6, -5, -4, -3, -2, -1, 0, 1, 3)  # powers of ten: eps shows in the rows of about its root
_TOLERANCE = 1e-5


@dataclass(frozen=True, slots=True)
class Formula:
    form: Form
    weight: str | None
    bias: str | None
    eps: float
    out_dtype: torch.dtype = torch.float32
    keeps_order: bool = False  # the stock output lies in memory as the input does, which a later `view` may rely on


def recognise(stock: Stock, operands: Mapping[str, Tensor]) -> Formula:
    """Only the operands' shapes, dtypes and devices are read. Raises `Declined`."""
    x = operands[X]
    if not 2 <= x.ndim <= 6:
        raise Declined(f"its input has {x.ndim} dimensions")
    for name, operand in operands.items():
        if operand.shape != (x.shape if name in (X, GATE) else x.shape[-1:]):
            raise Declined(
                f"its {name.strip('<>')} does not have the {'shape' if name == GATE else 'width'} of its input"
            )
    probe = _Probe(stock, x.ndim, x.shape[-1], {name: operand.dtype for name, operand in operands.items()})
    autocast = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None
    # A new thread is outside of checkpointing, autocast, tracing, inference mode and a default device.
    with ThreadPoolExecutor(1, "tuned-kernels-probe") as thread:
        try:
            return thread.submit(probe.run, x.device, autocast).result()
        except Declined:
            raise
        except Stopped as stopped:
            raise Declined(str(stopped)) from None
        except Exception as error:
            raise Declined(f"it fails on a probe: {summarize(error)}") from None


class _Probe:
    def __init__(self, stock: Stock, dimensions: int, width: int, dtypes: dict[str, torch.dtype]) -> None:
        self._stock, self._dtypes = stock, dtypes
        self._shape = (*[2] * (dimensions - 2), len(_SCALES), width)
        self._generator = torch.Generator().manual_seed(0)

    def run(self, device: torch.device, autocast: torch.dtype | None) -> Formula:
        """First in fp32, where a small difference shows; then in the call's dtypes, which the code may branch on."""
        wide = self._draw(dict.fromkeys(self._dtypes, torch.float32), _SCALES)
        y, watch = self._call(wide)
        formula = next((each for each in self._formulas(watch) if _close(y, _exact(each, wide), _TOLERANCE)), None)
        if formula is None:
            raise Declined("its values match none of our formulas")
        self._check(formula, wide, y, _TOLERANCE)

        narrow = self._draw(self._dtypes, [0])
        y, again = self._call(narrow)
        if again.numbers != watch.numbers:
            raise Declined("its constants depend on the dtype")
        self._check(formula, narrow, y, self._rounding(y))
        if autocast:
            with torch.autocast(device.type, autocast), torch.no_grad():
                y, again = self._call({name: each.to(device) for name, each in narrow.items()})
            if again.numbers != watch.numbers or not _close(y.cpu(), _exact(formula, narrow), self._rounding(y)):
                raise Declined("its values depend on autocast")
        return replace(formula, out_dtype=y.dtype, keeps_order=self._keeps_order(narrow))

    def _rounding(self, y: Tensor) -> float:
        return max(_TOLERANCE, *(4 * torch.finfo(each).eps for each in (*self._dtypes.values(), y.dtype)))

    def _draw(self, dtypes: Mapping[str, torch.dtype], scales: tuple[int, ...] | list[int]) -> Operands:
        operands = {name: self._normal(self._shape if name in (X, GATE) else self._shape[-1:]) for name in dtypes}
        operands[X] = (operands[X] + 0.5) * 10.0 ** torch.tensor(scales, dtype=torch.float64)[:, None]
        return {name: each.to(dtypes[name]).requires_grad_() for name, each in operands.items()}

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64)

    def _call(self, operands: Operands) -> tuple[Tensor, Watch]:
        with Watch() as watch:
            y = self._stock(operands)
        if not isinstance(y, Tensor) or y.shape != operands[X].shape:
            raise Declined("it does not return one tensor of its input's shape")
        return y, watch

    def _formulas(self, watch: Watch) -> Iterator[Formula]:
        width, parameters = self._shape[-1], [name for name in self._dtypes if name not in (X, GATE)]
        groups = [None, *sorted(each for each in watch.reduced_widths if each < width and width % each == 0)]
        if GATE in self._dtypes:
            gates = itertools.product(("gate_after", "gate_before"), ("silu", "sigmoid"), groups)
            forms = [Form("gated_rms_norm", "rms", False, *each) for each in gates]  # type: ignore[arg-type]
        else:
            forms = [Form("rms_norm", "rms", group_size=each) for each in groups]
            forms += [Form("layer_norm", "layer"), Form("l2_norm", "l2")]
        # The largest first: one too small to show must not lose to zero.
        epsilons = sorted({0.0, *(each for each in watch.numbers if 0 < each < math.inf)}, reverse=True)
        for form, eps, named in itertools.product(forms, epsilons, itertools.permutations(parameters)):
            if len(named) <= {"l2": 0, "rms": 1, "layer": 2}[form.kind]:
                weight, bias, *_ = *named, None, None
                yield Formula(form, weight, bias, eps)
                if weight:
                    yield Formula(form._replace(zero_centered=True), weight, bias, eps)

    def _check(self, formula: Formula, operands: Operands, y: Tensor, tolerance: float) -> None:
        wide = {name: each.detach().double().requires_grad_() for name, each in operands.items()}
        exact, upstream = _exact(formula, wide), self._normal(self._shape).to(y.dtype)
        with torch.no_grad():
            inferred, _ = self._call(operands)
        if not (_close(y, exact, tolerance) and _close(inferred, exact, tolerance)):
            raise Declined("its values depend on the dtype, or on whether gradients are on")
        grads = torch.autograd.grad(y, list(operands.values()), upstream, materialize_grads=True)
        exact_grads = torch.autograd.grad(exact, list(wide.values()), upstream.double())
        if not all(_close(*pair, 8 * tolerance) for pair in zip(grads, exact_grads, strict=True)):
            raise Declined("its gradients are not those of its values")

    def _keeps_order(self, operands: Operands) -> bool:
        transposed = {name: each.mT.contiguous().mT if each.ndim > 1 else each for name, each in operands.items()}
        try:
            return not self._call(transposed)[0].is_contiguous()
        except RuntimeError:  # its own `view` needs a contiguous input
            return False


def _exact(formula: Formula, operands: Operands) -> Tensor:
    x, gate, weight, bias = (
        operands[name].double() if name in operands else None for name in (X, GATE, formula.weight, formula.bias)
    )
    assert x is not None
    norm = describe(formula.form, x, gate, weight, bias, None)
    return reference.norm_forward(norm, x, gate, weight, bias, formula.eps)[0]


def _close(result: Tensor, exact: Tensor, tolerance: float) -> bool:
    """Row by row, as the rows differ in scale."""
    return bool(((result.double() - exact).norm(dim=-1) <= tolerance * exact.norm(dim=-1)).all())
