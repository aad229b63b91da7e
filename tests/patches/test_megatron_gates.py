"""Megatron's rotary and gated activations, each against the stock function and in a model on real ranks."""

import inspect
import itertools
import traceback

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import megatron_gpt
from megatron_gpt import LENGTHS, Job
from processes import run_ranks

pytestmark = pytest.mark.xdist_group("megatron_gates")
CASES = {}
FUSED = {"gated_linear_unit": True, "bias_activation_fusion": True}
SWIGLU = FUSED | {"activation_func": F.silu}
JOBS = {
    "SwiGLU, tensor parallel": Job(tensor=2, positions="rope", config=SWIGLU | {"add_bias_linear": False}),
    "SwiGLU with a bias, interleaved": Job(positions="rope", config=SWIGLU | {"rotary_interleaved": True}),
    "GeGLU with a bias, pipeline parallel": Job(pipeline=2, positions="rope", config=FUSED),
}


def case(function):
    CASES[function.__name__] = function
    return function


def check_rotary(tk, t, freqs, kernel=True, **options):
    """The patched function against the stock one in float64, and in the dtype and the layout of the stock result."""
    from megatron.core.models.common.embeddings import rope_utils

    def results(t):
        y = rope_utils._apply_rotary_pos_emb_bshd(t, freqs, **options)
        upstream = torch.arange(y.numel(), device=y.device).sin().bfloat16().view(y.shape)
        return y.detach(), *torch.autograd.grad(y, t, upstream.to(y.dtype))

    before = tk.report().calls["rotary"]
    ours = results(t)
    assert tk.report().calls["rotary"] == {"triton": before["triton"] + kernel, "torch": before["torch"] + (not kernel)}
    tk.disable()
    stock, exact = results(t), results(t.double())
    tk.enable(warmup_steps=100)
    assert (ours[0].dtype, ours[0].stride()) == (stock[0].dtype, stock[0].stride())
    for result, of_stock, wanted in zip(ours, stock, exact, strict=True):
        assert (result - wanted).norm() <= (of_stock - wanted).norm() + 1e-6 * wanted.norm()


@case
def every_option_of_rotary_gives_the_stock_result(tk):
    from megatron.core.models.common.embeddings import rope_utils

    from helpers import randn

    known = inspect.signature(rope_utils._apply_rotary_pos_emb_bshd).parameters
    latent = "mla_rotary_interleaved" if "mla_rotary_interleaved" in known else "multi_latent_attention"
    forms = [{}, {"rotary_interleaved": True}, {latent: True, "mscale": 1.3}]
    if "inverse" in known:
        forms += [{"inverse": True}, {latent: True, "mla_output_remove_interleaving": True, "inverse": True}]
    for options, (dtype, turned, samples) in itertools.product(forms, [(torch.float32, 8, 1), (torch.bfloat16, 16, 2)]):
        keys = randn(5, 2, 3, 48, dtype=dtype)[..., 16:32]  # a slice of the fused projection
        check_rotary(tk, keys, randn(5, samples, 1, turned, grad=False), **options)
    both = {latent: True, "rotary_interleaved": True}
    check_rotary(tk, randn(5, 2, 3, 16), randn(5, 1, 1, 16, grad=False), kernel=False, **both)
    check_rotary(tk, randn(5, 2, 3, 16), randn(5, 1, 1, 16), kernel=False)  # learned frequencies


@case
def a_call_that_megatron_refuses_is_still_refused(tk):
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd as apply

    from helpers import randn

    t, freqs = randn(5, 2, 3, 16), randn(5, 1, 1, 16, grad=False)
    for args, kwargs in (((), {"scale": 2}), ((False,), {"rotary_interleaved": True}), ((False,) * 9, {})):
        with pytest.raises(TypeError):
            apply(t, freqs, *args, **kwargs)
    with pytest.raises(RuntimeError):
        apply(t, freqs[:4])


@case
def frequencies_made_under_inference_mode_serve_a_later_training_step(tk):
    from megatron.core.models.common.embeddings import rope_utils

    from helpers import randn

    with torch.inference_mode():
        freqs = randn(5, 1, 1, 16, grad=False)
        rope_utils._apply_rotary_pos_emb_bshd(randn(5, 2, 3, 16, grad=False), freqs)
    check_rotary(tk, randn(5, 2, 3, 16), freqs)


def gating_forms():
    """Each of Megatron's entry points, as a function of an input, a bias and the weights, with its activation."""
    from megatron.core.fusions.fused_bias_geglu import bias_geglu_impl
    from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl, weighted_bias_swiglu_impl

    return [
        (lambda x: bias_swiglu_impl(x, None), "silu", None),
        (bias_swiglu_impl, "silu", "bias"),
        (lambda x, weights: weighted_bias_swiglu_impl(x, None, weights), "silu", "weights"),
        (lambda x: bias_geglu_impl(x, None), "gelu_tanh", None),
        (bias_geglu_impl, "gelu_tanh", "bias"),
    ]


def check_gating(form, rows, width, dtype=torch.float32):
    from gates import check_call, exact_gated
    from helpers import randn

    function, activation, extra = form
    # Megatron's own autograd function sums a bias's gradient from the input's, once that is rounded.
    bias, weights = randn(2 * width, dtype=dtype, grad=dtype is torch.float32), randn(rows, 1)
    operands = [randn(rows, 2 * width, dtype=dtype), *{"bias": [bias], "weights": [weights], None: []}[extra]]

    def exact(x, other=None):
        y = exact_gated(x + other if extra == "bias" else x, None, activation)
        return y * other if extra == "weights" else y

    (y,), _ = check_call("gated_activation", function, exact, *operands)
    assert y.dtype == dtype


@case
def each_gated_activation_matches_float64(tk):
    shapes = [(5, 24, torch.float32), (3, 7, torch.float32), (2, 17000, torch.bfloat16)]
    for form, shape in itertools.product(gating_forms(), shapes):
        check_gating(form, *shape)


@case
def a_second_token_count_compiles_nothing(tk):
    from helpers import randn
    from tuned_kernels.runtime import build

    for form in gating_forms():
        check_gating(form, 5, 24)
    check_rotary(tk, randn(5, 2, 3, 16), randn(5, 1, 1, 16, grad=False))
    compiled = len(build._compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for form, rows in itertools.product(gating_forms(), (1, 16)):
            check_gating(form, rows, 24)
        check_rotary(tk, randn(16, 1, 3, 16), randn(16, 1, 1, 16, grad=False))
        assert len(build._compiled) == compiled
        with pytest.raises(RuntimeError, match="recompile"):  # as the stock function would
            tk.disable()
            gating_forms()[1][0](randn(7, 48), randn(48))


@case
def an_expert_with_no_tokens_gets_empty_results_and_compiles_nothing(tk):
    from helpers import randn

    x, weights = randn(0, 48), randn(0, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        y = gating_forms()[2][0](x, weights)
        grads = torch.autograd.grad(y, (x, weights), torch.empty_like(y))
    assert [each.shape for each in (y, *grads)] == [(0, 24), (0, 48), (0, 1)]


@case
def the_input_is_still_stored_in_fp8_when_asked(tk):
    from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl

    from gates import exact_gated
    from helpers import assert_rounded, randn

    x, bias = randn(5, 48), randn(48)
    y = bias_swiglu_impl(x, bias, True)
    assert y.grad_fn.saved_tensors[0].dtype == torch.float8_e4m3fn
    stored = x.detach().to(torch.float8_e4m3fn).double().requires_grad_()
    exact_gated(stored + bias.double()).sum().backward()
    assert_rounded(torch.autograd.grad(y.sum(), x)[0], stored.grad)
    assert tk.report().calls["gated_activation"] == {"triton": 1, "torch": 0}


@case
def a_direct_call_that_autograd_follows_is_left_to_megatron(tk):
    from megatron.core.fusions import fused_bias_swiglu

    from gates import check_call, exact_gated
    from helpers import randn

    with torch.compiler.set_stance("force_eager"):
        check_call("gated_activation", fused_bias_swiglu.swiglu, exact_gated, randn(5, 48), kernel=False)


@case
def code_that_is_compiled_still_traces_the_stock_functions_in_one_graph(tk):
    from megatron.core.fusions import fused_bias_swiglu
    from megatron.core.models.common.embeddings import rope_utils

    from helpers import randn

    def layer(x, freqs):
        return fused_bias_swiglu.swiglu(rope_utils._apply_rotary_pos_emb_bshd(x, freqs, False, mscale=1.5))

    operands = randn(5, 2, 3, 16, grad=False), randn(5, 1, 1, 16, grad=False)
    with torch.compiler.set_stance("default"):
        y = torch.compile(layer, fullgraph=True, backend="eager")(*operands)
    torch.testing.assert_close(y, layer(*operands))
    assert [tk.report().calls[op] for op in ("rotary", "gated_activation")] == [{"triton": 1, "torch": 1}] * 2


@case
def megatrons_own_kernels_keep_only_what_ours_do_not_do(tk):
    from gates import exact_gated
    from helpers import randn

    try:
        from megatron.core.fusions.fused_swiglu_triton import TritonSwiGLUFunction, TritonWeightedSwiGLUFunction
    except ImportError:
        assert "megatron.activation.triton" not in [each["name"] for each in tk.report().patches]
        return

    def clamped(x):
        gate, up = x.chunk(2, -1)
        return exact_gated(gate.clamp(max=0.5), up.clamp(-0.5, 0.5))

    x = randn(5, 48)
    check_gating((lambda x: TritonSwiGLUFunction.apply(x, False, False, None), "silu", None), 5, 24)
    check_gating((lambda x, w: TritonWeightedSwiGLUFunction.apply(x, w, False, None), "silu", "weights"), 5, 24)
    y, exact = TritonSwiGLUFunction.apply(x, False, False, 0.5), clamped(x)
    torch.testing.assert_close((y, torch.autograd.grad(y.sum(), x)), (exact, torch.autograd.grad(exact.sum(), x)))
    assert tk.report().calls["gated_activation"] == {"triton": 2, "torch": 2}


@pytest.fixture(scope="module")
def failures():
    """Megatron's stand-ins for CUDA change torch, so the cases run in a process of their own."""
    return run_ranks(megatron_gpt.run_cases, 1, __name__)[0]


@pytest.mark.parametrize("name", CASES)
def test_megatrons_functions(failures, name):
    assert name not in failures, failures[name]


def turn_packed_sequences(tk, rank):
    """Each of two context-parallel ranks holds the first and last, or the two middle, quarters of every sequence."""
    from megatron.core.models.common.embeddings import rope_utils

    from gates import check_call, exact_turn
    from helpers import randn

    torch.manual_seed(0)
    lengths, freqs = (8, 4, 12), randn(12, 1, 1, 8, grad=False)
    quarters = [torch.arange(length).chunk(4) for length in lengths]
    own = freqs[torch.cat([each[index] for each in quarters for index in (rank, 3 - rank)]), 0].double()
    starts, group = torch.tensor([0, 8, 12, 24], dtype=torch.int32), torch.distributed.group.WORLD
    tk.enable()
    check_call(
        "rotary",
        lambda t: rope_utils._apply_rotary_pos_emb_thd(t, starts, freqs, cp_group=group),
        lambda t: exact_turn(t, own.cos(), own.sin()),
        randn(12, 3, 16),
    )
    tk.disable()


def on_two_ranks(rank, join):
    megatron_gpt.enter(join)
    import tuned_kernels as tk

    results = {"packed": None}
    try:
        turn_packed_sequences(tk, rank)
    except Exception:
        results["packed"] = traceback.format_exc()
    for name, job in JOBS.items():
        stock, _ = megatron_gpt.train(job)
        tk.enable(table="none", include=("*rotary*", "*activation*"))
        results[name] = stock, megatron_gpt.train(job)[0], tk.report().to_dict()
        tk.disable()
    return results


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(on_two_ranks, 2, on_cpu=True)


@pytest.mark.integration
def test_packed_sequences_on_two_context_parallel_ranks_get_their_own_positions(ranks):
    assert [each["packed"] for each in ranks] == [None, None]


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.integration
def test_losses_and_gradients_are_the_stock_models_at_every_token_count(ranks, name):
    calls = JOBS[name].micro_batches * len(LENGTHS)
    for stock, ours, report in (each[name] for each in ranks):
        for stock_step, our_step in zip(stock, ours, strict=True):
            for part in stock_step:
                np.testing.assert_allclose(our_step[part], stock_step[part], rtol=1e-3, atol=1e-5, err_msg=part)
        assert report["calls"]["rotary"] == {"triton": 2 * calls, "torch": 0}
        assert report["calls"]["gated_activation"] == {"triton": calls, "torch": 0}
        assert (report["frozen_at_step"], report["misses"], report["fallbacks"]) == (3, 0, [])
