"""A few steps of a small model, for the workers of any launcher. It does not mention the plugin until they are done."""

import torch

STEPS = 4
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": 1, "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(32, 16), torch.nn.RMSNorm(16), torch.nn.Linear(16, 32))


def loss_of(model, ids):
    return torch.nn.CrossEntropyLoss()(model(ids), ids.flip(0))


def batch(rank):
    return torch.randint(32, (8,), generator=torch.Generator().manual_seed(rank))


def train(rank=0):
    model, losses = make_model(), []
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(model, batch(rank))).backward()
        optimizer.step()
        losses.append(loss.item())
    return outcome(losses)


def outcome(losses):
    import tuned_kernels

    report = tuned_kernels.report()
    launches = [report.calls[op]["triton"] for op in ("rms_norm", "cross_entropy")]
    return {"losses": losses, "on": report.enabled, "launches": launches, "frozen_at_step": report.frozen_at_step}


def check(tuned, stock, warmup_steps):
    """Each argument has an outcome for each rank."""
    assert len(tuned) == len(stock) > 0
    for ours, theirs in zip(tuned, stock, strict=True):
        assert (theirs["on"], theirs["launches"]) == (False, [0, 0]), theirs
        assert (ours["launches"], ours["frozen_at_step"]) == ([STEPS, STEPS], warmup_steps), ours
        torch.testing.assert_close(ours["losses"], theirs["losses"], rtol=1e-5, atol=0)
        assert ours["losses"][-1] < ours["losses"][0] - 0.1
