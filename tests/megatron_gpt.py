"""A real GPTModel under Megatron's DDP, optimizer and pipeline schedule, for the ranks of a test to train."""

import functools
import importlib
import traceback
import warnings
import zlib
from dataclasses import dataclass, field

import torch

LENGTHS = (8, 12, 4, 16, 6)
VOCABULARY = 32
_BATCH = 2


@dataclass(frozen=True)
class Job:
    tensor: int = 1
    pipeline: int = 1
    tied: bool = False
    positions: str = "none"
    micro_batches: int = 2
    config: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)
    spec: dict = field(default_factory=dict)


def enter(join):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        import on_cpu

        on_cpu.stand_in_for_cuda()
    join("nccl" if torch.cuda.is_available() else "gloo")


def run_cases(rank, join, module):
    """Call each of a test module's CASES with the plugin on, and give the traceback of each that fails."""
    cases = importlib.import_module(module).CASES
    enter(join)
    import tuned_kernels as tk

    failures = {}
    for name, function in cases.items():
        tk.enable(warmup_steps=100)
        try:
            function(tk)
        except Exception:
            failures[name] = traceback.format_exc()
        tk.disable()
    return failures


def make_config(job):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(job.tensor, job.pipeline)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    options = {
        "num_layers": job.pipeline,
        "hidden_size": 16,
        "ffn_hidden_size": 16,
        "num_attention_heads": 2,
        "normalization": "RMSNorm",
        "qk_layernorm": True,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "transformer_impl": "local",
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": job.tensor,
        "pipeline_model_parallel_size": job.pipeline,
    }
    return TransformerConfig(**options | job.config)


def make_gpt(job):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    config = make_config(job)
    torch.manual_seed(0)
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=config.normalization, qk_layernorm=config.qk_layernorm, **job.spec),
        VOCABULARY,
        max(LENGTHS),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=job.tied,
        position_embedding_type=job.positions,
    )
    for name, parameter in gpt.named_parameters():
        if "norm" in name:  # fresh ones would hide a weight that is ignored
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            parameter.data += torch.randn(parameter.shape, generator=generator) / 4
    return gpt.cuda()


def wrap(gpt, job):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.transformer.module import Float16Module

    config = gpt.config
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # as `megatron.training` does
        ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **job.ddp)
        model = DistributedDataParallel(config, ddp_config, Float16Module(config, gpt) if config.bf16 else gpt)
    torch.cuda.current_stream().wait_stream(side)
    config.finalize_model_grads_func = finalize_model_grads
    config.no_sync_func = model.no_sync if ddp_config.overlap_grad_reduce else None
    return model


def batch(length, seed):
    tokens = torch.randint(VOCABULARY, (_BATCH, length), generator=torch.Generator().manual_seed(seed)).cuda()
    positions = torch.arange(length, device=tokens.device).expand_as(tokens)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=tokens.device).triu(1)
    return tokens, positions, mask


def train(job):
    """For each step, the losses and every gradient; and the parameters at the end."""
    from megatron.core import parallel_state
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func

    gpt = make_gpt(job)
    model = wrap(gpt, job)
    distributed = model.ddp_config.use_distributed_optimizer
    optimizer = get_megatron_optimizer(
        OptimizerConfig(
            lr=0.05,
            adam_eps=0.1,  # a small one would turn the rounding of a gradient near zero into a full step
            clip_grad=0,
            weight_decay=0,
            use_distributed_optimizer=distributed,
            bf16=gpt.config.bf16,
            params_dtype=gpt.config.params_dtype,
        ),
        [model],
    )

    def forward_step(length, seeds, model):
        tokens, positions, mask = batch(length, next(seeds))
        output = model(tokens, positions, mask, labels=tokens.roll(-1, 1))
        return output, lambda losses: (losses.mean(), {"loss": losses.mean().item()})

    steps = []
    for step, length in enumerate(LENGTHS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        first = 100 * step + 10 * parallel_state.get_data_parallel_rank()
        losses = get_forward_backward_func()(
            forward_step_func=functools.partial(forward_step, length),
            data_iterator=iter(range(first, first + job.micro_batches)),
            model=[model],
            num_microbatches=job.micro_batches,
            seq_length=length,
            micro_batch_size=_BATCH,
            forward_only=False,
        )
        gradients = {name: each.main_grad.cpu().clone().numpy() for name, each in gpt.named_parameters()}
        steps.append({"losses": [each["loss"] for each in losses], **gradients})
        optimizer.step()
    return steps, {name: each.detach().float().cpu().numpy() for name, each in gpt.named_parameters()}
