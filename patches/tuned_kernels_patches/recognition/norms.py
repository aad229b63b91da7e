"""The norms' pattern: an input, perhaps a gate, and up to two vectors that the layer holds."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.dispatch.fallback import leave_to_torch
from tuned_kernels.dispatch.site import Bound
from tuned_kernels.ops.norms import call, reference
from tuned_kernels.ops.norms.formula import Formula, describe
from tuned_kernels.patching.registry import Declined
from tuned_kernels_patches.recognition.pattern import Match, Normal, Operands, argument, with_columns_outermost
from tuned_kernels_patches.recognition.recording import REDUCTIONS, Recorder

_X, _GATE = argument(0), argument(1)
_SCALES = (-9, -7, -6, -5, -4, -3, -2, -1, 0, 1, 3)  # powers of ten: eps shows in the rows of about its root
_SMALL = 1e-3  # a constant below this may be an eps that is too small to show, so the code's eps is then not zero


class _Candidate(NamedTuple):
    formula: Formula
    roles: tuple[str | None, ...]  # the names of the operands that are x, weight, bias and gate


class NormPattern:
    op = "norm"
    operators = REDUCTIONS | {"pow", "square", "sqrt", "rsqrt", "reciprocal", "silu", "sigmoid", "layer_norm"}
    fixed_dims: Sequence[int] = (1,)
    is_watched = True

    def draw(self, operands: Operands, normal: Normal, wide: bool) -> Operands:
        if _X not in operands or argument(2) in operands:
            raise Declined("it is called with arguments that none of our formulas has")
        x = operands[_X]
        if not 2 <= x.ndim <= 6:
            raise Declined(f"its input has {x.ndim} dimensions")
        for name, operand in operands.items():
            if name == _GATE and (operand.ndim, operand.shape[-1:]) != (x.ndim, x.shape[-1:]):
                raise Declined("its gate does not have the shape of its input")
            if name not in (_X, _GATE) and operand.shape != x.shape[-1:]:
                raise Declined(f"its {name} does not have the width of its input")
        shape = (*[2] * (x.ndim - 2), len(_SCALES), x.shape[-1])
        drawn = {name: normal(shape if name in (_X, _GATE) else shape[-1:]) for name in operands}
        scales = 10.0 ** torch.tensor(_SCALES if wide else [0], dtype=torch.float64)
        return drawn | {_X: (drawn[_X] + 0.5) * scales[:, None]}

    def formulas(self, operands: Operands, recorder: Recorder) -> Iterator[_Candidate]:
        width, vectors = operands[_X].shape[-1], [name for name in operands if name not in (_X, _GATE)]
        groups = [None, *sorted(each for each in recorder.reduced_widths if each < width and width % each == 0)]
        if _GATE in operands:
            gates = itertools.product(("gate_after", "gate_before"), ("silu", "sigmoid"), groups)
            forms = [Formula("gated_rms_norm", "rms", 0, None, False, *each) for each in gates]  # type: ignore[arg-type]
        else:
            forms = [Formula("rms_norm", "rms", 0, group_size=each) for each in groups]
            forms += [Formula("layer_norm", "layer", 0), Formula("l2_norm", "l2", 0)]
        epsilons = sorted((each for each in recorder.numbers if 0 < each < math.inf), reverse=True)
        if not any(each < _SMALL for each in epsilons):
            epsilons.append(0.0)
        for form, eps, named in itertools.product(forms, epsilons, itertools.permutations(vectors)):
            if len(named) <= {"l2": 0, "rms": 1, "layer": 2}[form.kind]:
                roles = (_X, *(*named, None, None)[:2], _GATE if _GATE in operands else None)
                for zero_centered in (False, True) if named else (False,):
                    yield _Candidate(form._replace(eps=eps, zero_centered=zero_centered), roles)

    def exact(self, formula: _Candidate, operands: Operands) -> Sequence[Tensor]:
        given: list[Any] = [name and operands[name] for name in formula.roles]
        return reference.normalize(describe(formula.formula, *given), *given, formula.formula.eps)[:1]  # type: ignore[call-arg]

    transposed = staticmethod(with_columns_outermost)

    def bind(self, match: Match, operands: Mapping[str, Tensor | None]) -> Bound | str:
        formula, roles = match.formula
        given: list[Any] = [name and operands[name] for name in roles]
        if given[3] is not None and given[3].shape != given[0].shape:
            raise ValueError("its gate does not have the shape of its input")  # the next call's may
        formula = formula._replace(out_dtype=match.dtypes[0])
        saved = [index for index, name in enumerate(roles) if name in match.saved]
        norm = call.bind(formula, *given, keeps_order=match.keeps_order, patch=match.patch, saved_by_stock=saved)
        if isinstance(norm, str) or list(operands) == list(roles[: len(operands)]):
            return norm
        places = [name and list(operands).index(name) for name in roles[1:]]

        def in_our_order(*tensors: Any) -> Any:
            weight, bias, gate = (None if place is None else tensors[place] for place in places)
            if gate is not None and gate.shape != tensors[0].shape:
                return leave_to_torch(formula.op, "its gate does not have the shape of its input")
            return norm(tensors[0], weight, bias, gate)

        return in_our_order


NORMS = NormPattern()
