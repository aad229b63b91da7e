import torch
from subject import Subject

from helpers import DEVICE, randn

WIDTH, EXPERTS, TOP_K, TOKENS = 16, 3, 2, 3


def qwen3_experts():
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": 8, "num_experts": EXPERTS}
    return Qwen3MoeExperts(Qwen3MoeConfig(experts_implementation="grouped_mm", **sizes))


def routed_tokens():
    return randn(TOKENS, WIDTH), torch.rand(TOKENS, EXPERTS, device=DEVICE).topk(TOP_K).indices, randn(TOKENS, TOP_K)


HELPER = "transformers.integrations.moe._grouped_linear"
SUBJECTS = {"Qwen3's experts": Subject("experts", qwen3_experts, routed_tokens, functions=(HELPER,), is_routed=False)}
