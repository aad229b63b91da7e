"""A model of every layer that `tk.nn` had in release 0.1.0, and a batch for it."""

import torch

import tuned_kernels as tk

IDS, OFFSETS = [1, 4, 4, 0, 2, 4], [0, 2, 2]


def build_model():
    stack = torch.nn.Sequential(tk.nn.Embedding(9, 16, padding_idx=0), tk.nn.LayerNorm(16), tk.nn.RMSNorm(16, eps=1e-3))
    for parameter in stack[1:].parameters():
        torch.nn.init.normal_(parameter)
    shapes = [(5, 8), (7, 4)]
    return torch.nn.ModuleDict(
        {
            "stack": stack,
            "plain": tk.nn.EmbeddingTables(shapes, mode="mean"),
            "sgd": tk.nn.EmbeddingTables(shapes, optimizer="sgd", lr=0.125),
            "adagrad": tk.nn.EmbeddingTables(shapes, optimizer="rowwise_adagrad", lr=0.25, eps=1e-4),
        }
    )


def run_model(model):
    ids, offsets = torch.tensor(IDS), torch.tensor(OFFSETS)
    pooled = [each for name in ("plain", "sgd", "adagrad") for each in model[name]([ids] * 2, [offsets] * 2)]
    return [model["stack"](ids), *pooled]
