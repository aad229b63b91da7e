"""A Transformers model at its full size, whose weight matrices take no memory.

Nothing in its config is shrunk, so every kind of layer is there, with the job's widths and dtypes.
"""

import copy
import functools
import importlib.util
import inspect
import os
import re
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.cli.errors import CommandError

_TOKENS = 8


def read_config(path: Path) -> Any:
    """Read a config.json, or the one in a folder, as the job's `from_pretrained` does."""
    file = path / "config.json" if os.path.isdir(path) else path
    if not os.path.isfile(file):
        raise CommandError(f"there is no file {file}: give a model's config.json or its folder; nothing is downloaded")
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("a config.json needs Transformers: pip install transformers, or give --width")
    os.environ["HF_HUB_OFFLINE"] = "1"  # before the import: some models fetch kernels or a backbone as they are built
    import transformers

    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(file)
        if "model_type" not in fields:
            raise ValueError("it has no model_type")
        if fields["model_type"] not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"Transformers {transformers.__version__} has no model_type {fields['model_type']!r}, and remote code "
                "is never run; give the widths of the model's layers with --width"
            )
        return transformers.AutoConfig.from_pretrained(file, trust_remote_code=False)
    except Exception as error:  # each config's class has checks of its own
        cause = " ".join(str(error.__context__ if isinstance(error, OSError) and error.__context__ else error).split())
        raise CommandError(f"{file} cannot be read as a model's config: {cause}") from None


def build(config: Any, dtype: torch.dtype, place: torch.device) -> torch.nn.Module:
    """Build the model with the dtypes that `from_pretrained(dtype=dtype)` gives."""
    with torch.device("meta"):
        # Eager attention and the default experts, whatever the file names: others need packages or remote code.
        model: Any = _model_class(config)._from_config(
            copy.deepcopy(config), dtype=dtype, attn_implementation="eager", experts_implementation=None
        )
    kept_wide = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    shared_zeros = functools.cache(lambda shape, dtype: torch.zeros(shape, dtype=dtype, device=place))
    for prefix, layer in model.named_modules():
        for name, weight in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            is_wide = any(re.search(pattern, f"{prefix}.{name}") for pattern in kept_wide)
            stored = () if weight.ndim > 1 else weight.shape
            if weight.ndim == 3 and hasattr(layer, "is_transposed"):  # grouped products need one dense expert
                stored = weight.shape[1:]
            zeros = shared_zeros(stored, torch.float32 if is_wide else weight.dtype)
            setattr(layer, name, torch.nn.Parameter(zeros.expand(weight.shape), weight.requires_grad))
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(layer, name, torch.zeros_like(buffer, device=place))
    hollow: torch.nn.Module = model.train()
    return hollow


def run_forward(model: Any, place: torch.device) -> None:
    ids = torch.ones(1, _TOKENS, dtype=torch.int64, device=place)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    # With labels, a language model computes its loss, as it does in the job.
    labels = {"labels": ids} if model.can_generate() and "labels" in inspect.signature(model.forward).parameters else {}
    # Nothing is saved for a backward, so a matrix that an operator makes dense is freed at once.
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
        model(input_ids=ids, use_cache=False, **decoder, **labels)


def _model_class(config: Any) -> Any:
    """Prefer the class that the config names, since its head may have layers that the base model lacks."""
    import transformers

    for name in config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (causal if type(config) in causal and not config.is_encoder_decoder else transformers.MODEL_MAPPING)[
        type(config)
    ]
