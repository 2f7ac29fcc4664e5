"""Check that an update sees the model that made the rollouts. Otherwise its gradient is wrong."""

import math

import torch
from torch import Tensor

from labinstruct.errors import RunStopped

# Of one pass, as a share of the velocity. Rounding in bfloat16 alone moves it by about 0.003.
TOLERANCE = {torch.bfloat16: 0.01, torch.float32: 0.001}


def default_tolerance(dtype: torch.dtype, guidance: float) -> float:
    """Guidance weighs two passes, and their independent errors with them."""
    return TOLERANCE[dtype] * max(1, math.hypot(guidance, guidance - 1))


@torch.no_grad()
def velocity_error(replayed: Tensor, sampled: Tensor, free: Tensor, tolerance: float) -> Tensor:
    """Each video's root mean square error, as a share of its velocity. Raises past `tolerance`."""
    size = sampled[:, free].norm(dim=1).clamp(min=1e-12)
    error: Tensor = (replayed - sampled)[:, free].norm(dim=1) / size
    if not (worst := error.max().item()) <= tolerance:
        raise RunStopped(
            f"Before any update, the model's velocity differs from that of its own rollouts by "
            f"{worst:.2g} of its size, past train.velocity_tolerance ({tolerance:.2g}). The "
            "gradient would be wrong. Look for dropout or kernels that are not deterministic, or "
            "try model.dtype = 'float32'."
        )
    return error
