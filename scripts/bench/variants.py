"""The ways to run one model that `steps.py` sets side by side. They share its weights."""

import copy
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

import turns
from tuned_kernels import session

_ROTARY = "apply_rotary_pos_emb"
_FUSED_HEAD = ("transformers.loss.model", "transformers.loss.peft")  # the patches that `fuse_head: always` adds
_FAMILIES = {"norms": "*Norm", "loss": "*loss*", "rotary": "*rotary*", "activations": "*activation*", "Adam": "*adam"}
_LATER_FAMILIES = ("*loss*", "*rotary*", "*activation*", "*experts*", "*lora*", "*adam")  # than those of release 0.1.0


class Variant(NamedTuple):
    swaps: turns.Swaps
    model: Any


def of_ours(model: Any) -> dict[str, Variant]:
    """The plugin must be on, with `fuse_head: always`."""
    return {
        "ours, fused head": Variant(turns.patched(), model),
        "ours": Variant(turns.patched(*_FUSED_HEAD), model),
        "norms and embedding only": Variant(turns.patched(*_LATER_FAMILIES), model),
        "stock": Variant(turns.patched("*"), model),
    }


def without_each_family(model: Any) -> dict[str, Variant]:
    return {f"without {name}": Variant(turns.patched(*_FUSED_HEAD, glob), model) for name, glob in _FAMILIES.items()}


def compiled(model: Any) -> Variant:
    """Each layer and the loss, for any token count."""
    turns.use(stock := turns.patched("*"))
    twin = _twin(model)
    for layer in twin.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.compile(dynamic=True)
    _base(twin).loss_function = torch.compile(_base(twin).loss_function, dynamic=True)
    return Variant(stock, twin)


def and_liger(others: dict[str, Variant], model: Any) -> dict[str, Variant]:
    """Add all that `Trainer`'s `use_liger_kernel` applies. The others must put back the function that it replaces."""
    if not find_spec("liger_kernel"):
        return others
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    turns.use(stock := turns.patched("*"))
    twin, module = _twin(model), sys.modules[type(_base(model)).__module__]
    before = dict(vars(module))
    _apply_liger_kernel_to_instance(_base(twin))
    liger = Variant([*stock, (module, _ROTARY, getattr(module, _ROTARY))], twin)
    vars(module).update(before)
    back = (module, _ROTARY, before[_ROTARY])
    return {name: Variant([back, *swaps], each) for name, (swaps, each) in others.items()} | {"Liger": liger}


def floor(model: Any) -> Variant:
    """Our loss and optimizer, and no norm, rotary or activation at all. Its results are wrong."""
    stand_ins = {
        ("Norm", "forward"): lambda _, x: x,
        ("activation", "forward"): lambda mlp, x: mlp.down_proj(mlp.gate_proj(x).add_(mlp.up_proj(x))),
        ("activation", "_apply_gate"): lambda _, packed: packed.chunk(2, -1)[0],
        (_ROTARY, ""): lambda q, k, *_, **__: (q, k),
    }
    swaps = [
        (owner, name, stand_in)
        for patch in session.patches.applied()
        for owner, name, _ in patch.changed
        for (ending, attribute), stand_in in stand_ins.items()
        if patch.name.endswith(ending) and attribute in ("", name)
    ]
    return Variant([*turns.patched(*_FUSED_HEAD), *swaps], model)


def _twin(model: Any) -> Any:
    """Other layers around the same weights."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def _base(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model
