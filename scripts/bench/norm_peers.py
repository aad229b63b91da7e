"""Other people's norms, each as a function of a case's inputs and parameters."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from norm_cases import EPS, Case

Peer = Callable[..., Any] | None  # None if it has no such norm


def _plain_rms(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype) * weight


def _fused_rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def _formulas(rms: Callable[..., Tensor]) -> dict[str, Callable[..., Any]]:
    return {
        "rms": rms,
        "layer": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
        "l2": lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS),
        "add": lambda x, residual, weight: (rms(total := x + residual, weight), total),
        "gated": lambda x, gate, weight: rms(x, weight) * F.silu(gate),
    }


PYTORCH = _formulas(_fused_rms)


def _compiled(case: Case) -> Peer:
    torch.compiler.reset()
    return torch.compile(_formulas(_plain_rms)[case.op], dynamic=False)


def _liger(case: Case) -> Peer:
    from liger_kernel.ops import LigerLayerNormFunction, LigerRMSNormFunction

    return {
        # Not in place: that would overwrite the upstream gradient.
        "rms": lambda x, weight: LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "llama", False, None),
        "layer": lambda x, weight, bias: LigerLayerNormFunction.apply(x, weight, bias, EPS),
    }.get(case.op)


def _fla(case: Case) -> Peer:
    from fla.modules.norm import fused_norm_gate, l2norm, layernorm

    return {
        "rms": lambda x, weight: layernorm.rms_norm(x, weight, None, eps=EPS),
        "layer": lambda x, weight, bias: layernorm.layer_norm(x, weight, bias, eps=EPS),
        "l2": lambda x: l2norm.l2norm(x, EPS),
        "add": lambda x, residual, weight: layernorm.rms_norm(x, weight, None, residual, EPS, prenorm=True),
        "gated": lambda x, gate, weight: fused_norm_gate.rms_norm_gated(x, gate, weight, None, eps=EPS),
    }[case.op]


def _cudnn(case: Case) -> Peer:
    if case.op not in ("rms", "layer"):
        return None
    graphs = _CudnnGraphs(case)

    class CudnnNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
            y, *statistics = graphs.run("forward", x, *parameters, graphs.eps)
            ctx.save_for_backward(x, parameters[0], *statistics)
            return y

        @staticmethod
        def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
            return tuple(graphs.run("backward", grad_y, *ctx.saved_tensors))

    return CudnnNorm.apply


class _CudnnGraphs:
    """cuDNN's graph API, which normalises the second of four dimensions."""

    def __init__(self, case: Case) -> None:
        import cudnn

        self._handle = cudnn.create_handle()
        cudnn.set_stream(handle=self._handle, stream=torch.cuda.current_stream().cuda_stream)
        self.eps = torch.full((1, 1, 1, 1), EPS)
        self._graphs: dict[str, Any] = {}
        rows, vector = (
            torch.empty(shape, dtype=getattr(torch, case.dtype), device="cuda")
            for shape in ((case.rows, case.width), (case.width,))
        )
        statistic = torch.empty((case.rows, 1), device="cuda")
        phase = cudnn.norm_forward_phase.TRAINING
        if case.op == "rms":
            self._build(
                "forward",
                [rows, vector, self.eps],
                [rows, statistic],
                lambda graph, x, scale, eps: graph.rmsnorm(norm_forward_phase=phase, input=x, scale=scale, epsilon=eps),
            )
            self._build(
                "backward",
                [rows, rows, vector, statistic],
                [rows, vector],
                lambda graph, grad, x, scale, inverse: graph.rmsnorm_backward(
                    grad=grad, input=x, scale=scale, inv_variance=inverse, has_dbias=False
                )[:2],
            )
        else:
            self._build(
                "forward",
                [rows, vector, vector, self.eps],
                [rows, statistic, statistic],
                lambda graph, x, scale, bias, eps: graph.layernorm(
                    norm_forward_phase=phase, input=x, scale=scale, bias=bias, epsilon=eps
                ),
            )
            self._build(
                "backward",
                [rows, rows, vector, statistic, statistic],
                [rows, vector, vector],
                lambda graph, grad, x, scale, mean, inverse: graph.layernorm_backward(
                    grad=grad, input=x, scale=scale, mean=mean, inv_variance=inverse
                ),
            )

    def _build(self, name: str, inputs: list[Tensor], outputs: list[Tensor], add_node: Callable[..., Any]) -> None:
        import cudnn

        fp32 = cudnn.data_type.FLOAT
        graph = cudnn.pygraph(intermediate_data_type=fp32, compute_data_type=fp32, handle=self._handle)
        ports = [graph.tensor_like(each.view(-1, each.shape[-1], 1, 1)) for each in inputs]
        for port, like in zip(add_node(graph, *ports), outputs, strict=True):
            ports.append(port.set_output(True).set_data_type(like.dtype))
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device="cuda")
        self._graphs[name] = (graph, ports, outputs, workspace)

    def run(self, name: str, *inputs: Tensor) -> list[Tensor]:
        graph, ports, outputs, workspace = self._graphs[name]
        results = [torch.empty_like(like) for like in outputs]
        graph.execute(
            dict(zip(ports, [*(each.detach() for each in inputs), *results], strict=True)),
            workspace,
            handle=self._handle,
        )
        return results


# Each with the package that it needs.
PEERS: dict[str, tuple[str, Callable[[Case], Peer]]] = {
    "PyTorch": ("torch", lambda case: PYTORCH[case.op]),
    "torch.compile": ("torch", _compiled),
    "Liger": ("liger_kernel", _liger),
    "fla": ("fla", _fla),
    "cuDNN": ("cudnn", _cudnn),
}
