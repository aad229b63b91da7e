"""What scripts do with a layer. Each feature takes a layer and its inputs, and returns all that a script could see."""

import copy
import functools
import io
import pickle
import pkgutil
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint as checkpointing
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tuned_kernels as tk
from helpers import DEVICE

FEATURES = {}
EDIT = "an edit in place, before the freeze and after it"
# Where stock refuses one of these, ours may allow it. It must then give what stock gives for the other feature.
MAY_SUCCEED = {
    "a saved-tensor hook that unpacks to another dtype": "a plain call",
    "other inputs, made in inference mode": "other inputs, detached",
    **{f"{EDIT}, of {what}": f"{EDIT}, of nothing" for what in ("the inputs", "strided inputs", "the weights")},
}


def feature(name, **variants):
    """Each keyword gives the values of one argument, by the words that tell them apart."""

    def add(function):
        if not variants:
            FEATURES[name] = function
        for argument, values in variants.items():
            FEATURES.update(
                {f"{name}, {words}": functools.partial(function, **{argument: each}) for words, each in values.items()}
            )
        return function

    return add


def loss_of(result):
    return sum(
        (y.float() * torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape)).sum() for y in tree_leaves(result)
    )


def gradients(layer, inputs):
    return [each.grad for each in (*inputs, *layer.parameters()) if each.is_leaf]


def finish(result, layer, inputs):
    if any(each.requires_grad for each in tree_leaves(result)):
        loss_of(result).backward()
    return result, gradients(layer, inputs)


def each_float(change, inputs):
    return [change(each) if each.is_floating_point() else each for each in inputs]


@feature("a plain call")
def plain(layer, inputs):
    return finish(layer(*inputs), layer, inputs)


class DropsGradient(torch.autograd.Function):
    """As DDP's sink does for an output that is not in the loss."""

    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


@feature("an output that is not in the loss")
def unused(layer, inputs):
    return finish([DropsGradient.apply(each) for each in tree_leaves(layer(*inputs))], layer, inputs)


@feature(
    "a context",
    context={
        "no_grad": torch.no_grad,
        "inference_mode": torch.inference_mode,
        "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
        "a default device": lambda: torch.device(DEVICE),
        "save_on_cpu": torch.autograd.graph.save_on_cpu,
    },
)
def in_context(layer, inputs, context):
    with context():
        result = layer(*inputs)
    return finish(result, layer, inputs)


@feature("frozen weights")
def frozen_weights(layer, inputs):
    return plain(layer.requires_grad_(False), inputs)


@feature(
    "other inputs",
    change={
        "detached": torch.Tensor.detach,
        "negated lazily": lambda x: (-x)._neg_view(),
        "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
        "made in inference mode": lambda x: torch.inference_mode()(x.clone)(),
    },
)
def other_inputs(layer, inputs, change):
    return finish(layer(*each_float(change, inputs)), layer, inputs)


@feature("an empty batch")
def empty(layer, inputs):
    return finish(layer(*(each[:0] for each in inputs)), layer, inputs)


@feature("weights that are negated lazily")
def negated_weights(layer, inputs):
    weights = {name: (-each)._neg_view() for name, each in layer.named_parameters()}
    return finish(torch.func.functional_call(layer, weights, tuple(inputs)), layer, inputs)


@feature("a gradient that is negated lazily")
def negated_gradient(layer, inputs):
    results = tree_leaves(layer(*inputs))
    torch.autograd.backward(results, [torch.ones_like(each)._neg_view() for each in results])
    return gradients(layer, inputs)


@feature("an eps that is a tensor equal to the last one")
def tensor_eps(layer, inputs):
    tensors = {
        name: torch.tensor(value, device=DEVICE, requires_grad=True)
        for name, value in vars(layer).items()
        if "eps" in name
    }
    vars(layer).update(tensors)
    return plain(layer, inputs), [each.grad for each in tensors.values()]


@feature("hooks of each kind")
def hooks(layer, inputs):
    seen = []
    layer.register_forward_pre_hook(lambda _, given: tuple(each_float(lambda x: x * 2, given)))
    layer.register_forward_hook(lambda _, given, result: seen.append(result))
    layer.register_full_backward_pre_hook(lambda _, upstream: seen.append(upstream))
    layer.register_full_backward_hook(lambda _, grads, upstream: seen.append(grads))
    for parameter in layer.parameters():
        parameter.register_hook(lambda grad: grad * 3)
        parameter.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    return plain(layer, inputs), seen


@feature("a saved-tensor hook that unpacks to another dtype")
def lossy_hook(layer, inputs):
    def pack(saved):
        return (
            saved.to(torch.float64 if saved.dtype == torch.float32 else torch.float32)
            if saved.is_floating_point()
            else saved.long()
        )

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
        result = layer(*inputs)
    return finish(result, layer, inputs)


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


MODES = {"of functions": Functions, "of operators": Operators}


@feature("a mode", mode=MODES)
def in_mode(layer, inputs, mode):
    with mode() as watching:
        result = layer(*inputs)
    return finish(result, layer, inputs), watching.seen


@feature("a mode around a checkpoint's forward alone", mode=MODES)
def checkpoint_in_mode(layer, inputs, mode):
    with mode():
        first = checkpointing.checkpoint(layer, *inputs, use_reentrant=False)
    return finish([first, checkpointing.checkpoint(layer, *inputs, use_reentrant=False)], layer, inputs)


def with_replaced(path, layer, inputs):
    with mock.patch(path, wraps=pkgutil.resolve_name(path)) as replaced:
        return plain(layer, inputs), replaced.call_count


def with_replaced_in_forward(path, layer, inputs):
    with mock.patch(path, wraps=pkgutil.resolve_name(path)):
        result = checkpointing.checkpoint(layer, *inputs, use_reentrant=False)
    return finish(result, layer, inputs)


@feature("a mode inside a checkpoint, around a call that saves nothing")
def mode_inside_checkpoint(layer, inputs):
    def block(*given):
        with Functions(), torch.no_grad():
            layer(*given)
        return layer(*given)

    return finish(checkpointing.checkpoint(block, *inputs, use_reentrant=False), layer, inputs)


def save_products(_, operator, *args, **kwargs):
    return operator is torch.ops.aten.mm.default


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(checkpointing.create_selective_checkpoint_contexts, save_products),
    },
}


@feature("checkpointing", options=CHECKPOINTS)
def checkpointed(layer, inputs, options):
    return finish(checkpointing.checkpoint(layer, *inputs, **options), layer, inputs)


class Doubled(torch.nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return 2 * weight


@feature("a parametrized weight", run={"trained": plain, "in no_grad": torch.no_grad()(plain), "on no rows": empty})
def parametrized(layer, inputs, run):
    doubled = Doubled()
    for owner in [each for each in layer.modules() if isinstance(getattr(each, "weight", None), torch.Tensor)]:
        parametrize.register_parametrization(owner, "weight", doubled)
    return run(layer, inputs), doubled.calls


def edit_inputs(layer, *inputs):
    given = [each.clone() for each in inputs]
    result = layer(*given)
    for each in given:
        each += 1
    return result


def edit_weights(layer, *inputs):
    result = layer(*inputs)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 1
    return result


def edit_strided_inputs(layer, *inputs):
    given = each_float(lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]], inputs)
    result = layer(*given)
    each_float(lambda x: x.add_(1), given)
    return result


EDITS = {
    "of nothing": lambda layer, *inputs: layer(*inputs),
    "of the inputs": edit_inputs,
    "of strided inputs": edit_strided_inputs,
    "of the weights": edit_weights,
    "of the result": lambda layer, *inputs: [each.mul_(2) for each in tree_leaves(layer(*inputs))],
}


@feature(EDIT, edit=EDITS)
def edited(layer, inputs, edit):
    weights = copy.deepcopy(layer.state_dict())
    before = copy.deepcopy(finish(edit(layer, *inputs), layer, inputs)[1])
    layer.load_state_dict(weights)
    tk.freeze()
    return before, finish(edit(layer, *inputs), layer, inputs)


@feature("a second backward")
def twice(layer, inputs):
    loss_of(result := layer(*inputs)).backward(retain_graph=True)
    return finish(result, layer, inputs)


@feature("a double backward")
def double_backward(layer, inputs):
    leaves = [each for each in (*inputs, *layer.parameters()) if each.requires_grad]
    grads = torch.autograd.grad(loss_of(layer(*inputs)) ** 2 / 100, leaves, create_graph=True)
    return finish(grads, layer, inputs)


@feature("torch.func")
def transformed(layer, inputs):
    def loss(weights):
        return loss_of(torch.func.functional_call(layer, weights, tuple(inputs)))

    return torch.func.grad(loss)(dict(layer.named_parameters()))


@feature(
    "a conversion",
    convert={
        "deepcopy": lambda layer, _: copy.deepcopy(layer),
        "pickle": lambda layer, _: pickle.loads(pickle.dumps(layer)),
        "jit.script": lambda layer, _: torch.jit.script(layer),
        "jit.trace": lambda layer, inputs: torch.jit.load(io.BytesIO(torch.jit.trace(layer, inputs).save_to_buffer())),
        "make_fx": lambda layer, inputs: make_fx(layer)(*inputs),
        "make_fx before dispatch": lambda layer, inputs: make_fx(layer, pre_dispatch=True)(*inputs),
        "export": lambda layer, inputs: torch.export.export(layer, inputs).module(),
        "compile": lambda layer, _: torch._dynamo.reset() or torch.compile(layer, backend="eager", fullgraph=True),
    },
)
def converted(layer, inputs, convert):
    return convert(layer, tuple(each.detach().flip(0) for each in inputs))(*inputs)
