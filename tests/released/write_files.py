"""Write the files in 0.1.0/. Run it with that release and its tests/ on PYTHONPATH, and with TRITON_INTERPRET=1.

Another library's entries hold a hash of its bytecode. So run this once more, with the argument `foreign`, under each
other version of Python.
"""

import sys
from pathlib import Path

import torch
from other_library import run_double
from released_model import build_model, run_model

import tuned_kernels as tk
from helpers import h100, limit_candidates, rig_timings
from processes import run_ranks

FOLDER = Path(__file__).with_name("0.1.0")


def train(rank, join):
    from tuned_kernels.tuning import families, table
    from tuned_kernels.tuning.tuner import current

    join()
    limit_candidates()
    rig_timings(1)
    torch.manual_seed(0)
    tk.enable(table=FOLDER / "table.json", report=FOLDER / "reports")
    model = build_model()
    sum(each.square().sum() for each in run_model(model)).backward()
    model.zero_grad()
    x = torch.randn(3, 16, requires_grad=True)
    (tk.ops.gated_rms_norm(x, x, group_size=8) + tk.ops.add_layer_norm(x, x)[0] + tk.ops.l2_norm(x)).sum().backward()
    run_double(torch.ones(100), [3, 1, 2])
    tk.freeze()
    if rank == 0:
        keys = [slot.key for slot in current().slots.values()]
        table.add(FOLDER / "table.json", h100(), {key: families.candidates(key, h100())[-1] for key in keys})
        torch.save(model, FOLDER / "model.pt")
        torch.save(model.state_dict(), FOLDER / "state_dict.pt")


def pickle_megatron_layers():
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    from tuned_kernels_patches.megatron.embeddings import Embedding

    tk.enable(table="none")
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 1, "layernorm_zero_centered_gamma": True}
    layers = [WrappedTorchNorm(TransformerConfig(normalization=name, **sizes), 16) for name in ("RMSNorm", "LayerNorm")]
    model = torch.nn.Sequential(Embedding(9, 16), *layers)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    torch.save(model, FOLDER / "megatron_layers.pt")


if __name__ == "__main__":
    if sys.argv[1:] == ["foreign"]:
        tk.enable(table=FOLDER / "table.json")
        run_double(torch.ones(100), [3, 1, 2])
        tk.freeze()
    else:
        import write_files  # the ranks find `train` by its module's name

        run_ranks(write_files.train, 2)
        pickle_megatron_layers()
    (FOLDER / "table.json.lock").unlink(missing_ok=True)
