"""A GPT on Megatron's own `pretrain`, as of megatron-core 0.21, that learns to count. It does not name the plugin."""

from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config


class Counting(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, samples: int) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> torch.Tensor:
        return (7 * index + torch.arange(get_args().seq_length + 1)) % get_args().vocab_size


def datasets(samples: list[int], vp_stage: int | None = None) -> tuple[Counting, None, None]:
    return Counting(samples[0]), None, None


def mean_loss(losses: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    loss = losses.float().mean()
    return loss, {"lm loss": loss.detach().clone().view(1)}


def forward_step(batches: Any, model: torch.nn.Module) -> Any:
    text = next(batches).cuda()
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return model(tokens, positions, None, labels=labels), mean_loss


if __name__ == "__main__":
    datasets.is_distributed = True  # every rank makes its own batches
    arguments = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(arguments, gpt_config_from_args(arguments))
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
