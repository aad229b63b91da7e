"""What the tests share: the device, float64 formulas that owe nothing to the product, and a record of launches."""

import os

import torch
import torch.nn.functional as F

ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = "cuda" if ON_GPU else "cpu"
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def randn(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def exact_norm(
    op,
    x,
    *operands,
    eps=None,
    zero_centered=False,
    out_dtype=None,
    activation="silu",
    gate_first=False,
    group_size=None,
    total_dtype=None,
):
    """`ops.<op>` of float64 tensors."""
    eps = eps if eps is not None else 1e-5 if "layer" in op else 1e-6
    if op == "l2_norm":
        return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()
    other, operands = (operands[0], operands[1:]) if op.startswith(("add", "gated")) else (None, operands)
    weight, bias = (*operands, None, None)[:2]
    if op.startswith("add"):
        x = x + other
        total = x = x + (x.to(total_dtype).double() - x).detach()  # the sum is rounded before it is normalised
    if op.startswith("gated"):
        gate = F.silu(other) if activation == "silu" else other.sigmoid()
        x = x * gate if gate_first else x
    groups = x.unflatten(-1, (-1, group_size or x.shape[-1]))
    y = (F.layer_norm if "layer" in op else F.rms_norm)(groups, groups.shape[-1:], eps=eps).flatten(-2)
    y = y if weight is None else y * (weight + zero_centered)
    y = y if bias is None else y + bias
    y = y * gate if op.startswith("gated") and not gate_first else y
    return (y, total) if op.startswith("add") else y


def assert_rounded(result, exact, slack=2e-5, either_way=False):
    """`result` is `exact` rounded once, give or take fp32 arithmetic on the terms of a typical entry."""
    assert result.shape == exact.shape
    typical = max(exact.abs().mean().item(), 1.0) if exact.numel() else 1.0
    rounding = torch.finfo(result.dtype).eps / (1 if either_way else 2)
    torch.testing.assert_close(result.double(), exact, rtol=rounding + slack, atol=slack * typical)


def check_norm(op, *operands, upstream=None, slack=2e-5, **options):
    """Run `ops.<op>` forward and backward, prove that Triton ran it, and compare all results with float64."""
    import tuned_kernels as tk

    before = tk.report().calls[op]
    outputs = getattr(tk.ops, op)(*operands, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = [torch.randn_like(each) for each in outputs] if upstream is None else [upstream]
    wanted = [index for index, each in enumerate(operands) if each is not None and each.requires_grad]
    grads = torch.autograd.grad(outputs, [operands[index] for index in wanted], upstream)
    assert tk.report().calls[op] == {"triton": before["triton"] + 1, "torch": before["torch"]}

    wide = [None if each is None else each.detach().double().requires_grad_() for each in operands]
    exact = exact_norm(op, *wide, total_dtype=outputs[-1].dtype, **options)
    exact = exact if isinstance(exact, tuple) else (exact,)
    exact_grads = torch.autograd.grad(exact, [wide[index] for index in wanted], [each.double() for each in upstream])
    assert outputs[0].dtype == options.get("out_dtype", operands[0].dtype)
    for result, reference in zip((*outputs, *grads), (*exact, *exact_grads), strict=True):
        assert_rounded(result.detach(), reference.detach(), slack)
    return outputs[0], grads


def exact_embedding_grad(ids, grad, rows, padding_idx=None, vocab_start=0):
    ids, grad = ids.reshape(-1).long(), grad.reshape(ids.numel(), -1).double()
    held = (ids >= vocab_start) & (ids < vocab_start + rows) & (ids != (-1 if padding_idx is None else padding_idx))
    return grad.new_zeros(rows, grad.shape[1]).index_add_(0, ids[held] - vocab_start, grad[held])


def draw_bags(rows, lengths, dtype=torch.int64):
    """Skewed ids, and the offsets of bags of these lengths."""
    starts = torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
    return (torch.rand(sum(lengths), device=DEVICE) ** 2 * rows).to(dtype), starts[:-1].to(dtype)


def exact_bags(ids, weight, offsets, mode="sum", per_sample_weights=None, padding_idx=None, include_last_offset=False):
    """`ops.embedding_bag` of float64 tensors, as a matrix of bags by ids times their rows."""
    starts = [bag * ids.shape[1] for bag in range(len(ids))] if offsets is None else offsets.tolist()
    ids = ids.reshape(-1).long()
    bounds = ids.new_tensor(starts if include_last_offset else [*starts, len(ids)])[:, None]
    positions = torch.arange(len(ids), device=ids.device)
    counted = ids != (-1 if padding_idx is None else padding_idx % len(weight))
    factors = ((bounds[:-1] <= positions) & (positions < bounds[1:]) & counted).double()
    if mode == "mean":
        factors = factors / factors.sum(1, keepdim=True).clamp(min=1)
    return (factors if per_sample_weights is None else factors * per_sample_weights.reshape(-1)) @ weight[ids]


def widened(layer):
    """Copies in float64 of an `EmbeddingTables`' tables and states."""
    wide = [table.detach().double().clone().requires_grad_() for table in layer.weights]
    return wide, [state.double().clone() for state in layer.buffers()]


def check_tables(layer, batches, kernels=True):
    """One step of an `EmbeddingTables`: its outputs, and its gradients or its update, against float64."""
    import tuned_kernels as tk

    before = tk.report().calls["embedding_tables"]
    wide, states = widened(layer)
    exact = [exact_bags(ids, table, offsets, layer.mode) for table, (ids, offsets) in zip(wide, batches, strict=True)]
    outputs = layer(*zip(*batches, strict=True))
    upstream = [torch.randn_like(each) for each in outputs]
    layer.zero_grad()
    torch.autograd.backward(outputs, upstream)
    grads = torch.autograd.grad(exact, wide, [each.double() for each in upstream])
    assert tk.report().calls["embedding_tables"] == {
        "triton": before["triton"] + kernels,
        "torch": before["torch"] + (not kernels),
    }
    for index, (table, grad) in enumerate(zip(layer.weights, grads, strict=True)):
        assert outputs[index].dtype == table.dtype
        assert_rounded(outputs[index].detach(), exact[index].detach())
        if layer.optimizer is None:
            assert_rounded(table.grad, grad)
            continue
        if layer.optimizer == "rowwise_adagrad":
            grad = exact_adagrad_(states[index], grad, layer.eps)
            assert_rounded(layer.state[index], states[index])
        assert table.grad is None
        # A 16-bit row is rounded to either neighbour, and not always to the nearer one.
        assert_rounded(table.detach(), wide[index].detach() - layer.lr * grad, either_way=table.itemsize == 2)


def exact_adagrad_(state, grad, eps):
    """Add to row-wise Adagrad's state, and return what the learning rate multiplies."""
    return grad / (state.add_(grad.square().mean(1)).sqrt() + eps)[:, None]


def record_launches(set_attribute=setattr):
    from tuned_kernels.runtime import build

    launched, real = [], build.build

    def recording(variant, device):
        launch = real(variant, device)
        return lambda *arguments: (launched.append(variant), launch(*arguments))[1]

    set_attribute(build, "build", recording)
    return launched


def refuse_to_build(kernel, set_attribute=setattr):
    from tuned_kernels.runtime import build

    real = build.build

    def refusing(variant, device):
        if variant.kernel.__name__ == kernel:
            raise RuntimeError("Failed to find C compiler")
        return real(variant, device)

    set_attribute(build, "build", refusing)


def route_small_calls(**limits):
    """Send small calls to PyTorch, as a GPU does by default. A limit's name has underscores for its spaces."""
    import msgspec

    from tuned_kernels.state import Routing, current

    routing = Routing({name.replace("_", " "): size for name, size in limits.items()}, in_interpreter=True)
    current().configure(msgspec.structs.replace(current().settings, route="auto"), routing)


def kernel_names(launches):
    return [variant.kernel.__name__ for variant in launches]


def limit_candidates(set_attribute=setattr):
    from tuned_kernels.tuning import families

    candidates = families.candidates
    set_attribute(families, "candidates", lambda key, device: candidates(key, device)[:3])


def rig_timings(favourite, set_attribute=setattr):
    """Make candidate number `favourite` of every key, or its last, look the fastest."""
    from tuned_kernels.tuning import timing

    fastest = timing.fastest

    def rigged(runs, device):
        set_attribute(timing, "measure", lambda run, device: 1.0 if run is runs[min(favourite, len(runs) - 1)] else 2.0)
        return fastest(runs, device)

    set_attribute(timing, "fastest", rigged)


def h100():
    from triton.backends.compiler import GPUTarget

    from tuned_kernels.runtime.device import Device

    return Device(torch.device("cuda", 0), "H100", 132, 233472, 65536, GPUTarget("cuda", 90, 32))


def tiny_qwen3():
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
    }
    return Qwen3ForCausalLM(Qwen3Config(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)).to(DEVICE)
