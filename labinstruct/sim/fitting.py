"""Fit a tiny network in few steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from labinstruct.progress import track


def fit(
    model: torch.nn.Module,
    loss: Callable[[int], Tensor],
    steps: int,
    description: str,
    adam_rate: float,
    muon_rate: float = 0,
) -> None:
    """With `muon_rate`, kernels go to Muon, which fits the VAE in a third of Adam's steps."""
    weights = dict(model.named_parameters())
    names = [n for n, w in weights.items() if muon_rate and n.endswith("weight") and w.ndim > 1]
    kernels = [weights.pop(name) for name in names]
    matrices = [kernel.detach().flatten(1) for kernel in kernels]  # views: Muon takes only 2-D

    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(weights.values(), adam_rate, (0.9, 0.99), weight_decay=0, fused=True)
    ]
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, muon_rate, weight_decay=0, momentum=0.9))

    def up_then_down(step: int) -> float:
        return min(10 * (step + 1) / steps, 1 - step / steps)

    schedules = [torch.optim.lr_scheduler.LambdaLR(each, up_then_down) for each in optimizers]
    for step in track(range(steps), description):
        model.zero_grad()
        loss(step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for matrix, kernel in zip(matrices, kernels, strict=True):
            matrix.grad = None if kernel.grad is None else kernel.grad.flatten(1)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
    model.requires_grad_(False)
