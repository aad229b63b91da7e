import pytest

from processes import run_python

PROGRAM = """
    import sys, torch
    from triton.backends.compiler import GPUTarget
    from tuned_kernels.runtime.build import compile_variant
    from tuned_kernels.runtime.device import Device
    from tuned_kernels.ops.bags.keys import *
    from tuned_kernels.ops.embeddings.keys import *
    from tuned_kernels.ops.norms.keys import *
    from tuned_kernels.tuning import families

    nvidia = sys.argv[1] == "sm_90"
    target = GPUTarget("cuda", 90, 32) if nvidia else GPUTarget("hip", "gfx942", 64)
    device = Device(torch.device("cuda", 0), "any", 132, 233472 if nvidia else 65536, 65536, target)
    half, full = "bfloat16", "float32"
    norms = [
        Norm("rms", 5120, half, half, half, zero_centered=True),
        Norm("layer", 12288, half, half, half, half),
        Norm("layer", 2047, full, full, full, full),
        Norm("layer", 40000, half, half, full, full, fusion="add", other=full, total=full),
        Norm("rms", 64, half, half, half, groups=2, fusion="gate_before", other=half),
        Norm("l2", 1, "float16", "float16"),
    ]
    keys = [NormForwardKey(norm) for norm in norms]
    keys += [NormBackwardKey(norm, bool(norm.weight), bool(norm.bias)) for norm in norms]
    keys += [EmbeddingKey(768, "int64", half, full, 4, True)]
    keys += [BagForwardKey((15, 128), full, "mean", "int32"), BagBackwardKey((15, 128), full, "sum", "rowwise_adagrad")]
    keys += [BagForwardKey((512,), half, "weighted", "int64"), BagBackwardKey((512,), half, "weighted", "gradient")]
    for key in keys:
        for variant in families.variants(key, families.candidates(key, device)[0], device):
            compiled = compile_variant(variant, device)
            print(variant.kernel.__name__)
            assert compiled.metadata.shared <= device.shared_memory
            if nvidia and variant.kernel.__name__.startswith("norm") and key.norm.width > 1:
                assert ".v4.b32" in compiled.asm["ptx"], f"{key} has lost its 16-byte accesses"
                assert "atom." not in compiled.asm["ptx"]
            if nvidia and variant.kernel.__name__ in ("pool_bags", "sum_table_runs") and key.table == full:
                assert ".v4.b32" in compiled.asm["ptx"], f"{key} has lost its 16-byte accesses"
                assert "atom." not in compiled.asm["ptx"]
"""


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_kernel_compiles_with_no_gpu(target):
    compiled = set(run_python(PROGRAM, target, TRITON_INTERPRET=None).stdout.split())
    norms = {"norm_forward", "norm_forward_moments", "norm_backward", "norm_backward_sums", "sum_partials"}
    bags = {"list_ids", "pool_bags", "line_up", "sum_table_runs", "dot_rows"}
    assert compiled == norms | bags | {"sort_blocks", "merge_blocks", "sum_runs"}
