"""Shard the frozen weights with FSDP2.

The adapter is replicated on every rank, so FSDP's only collective is the all-gather of a block's
weights before the block runs. Every rank must join it, which `world.schedule` ensures.
"""

import warnings
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from labinstruct.liveness import note_progress


def weights_to_shard(transformer: Any, block_classes: Sequence[str]) -> dict[Any, list[Tensor]]:
    """Return the weights by block. Others are small, or have a dtype that FSDP cannot mix in."""
    blocks = [m for m in transformer.modules() if type(m).__name__ in block_classes]
    frozen = {
        block: [weight for name, weight in block.named_parameters() if "lora_" not in name]
        for block in blocks
    }
    dtype = max(chain(*frozen.values()), key=Tensor.numel).dtype
    return {
        block: [weight for weight in weights if weight.ndim > 1 and weight.dtype == dtype]
        for block, weights in frozen.items()
    }


def shard_blocks(transformer: Any, block_classes: Sequence[str], mesh: DeviceMesh) -> None:
    """Move and shard the blocks one by one, so that the whole model never has to fit."""
    weights = weights_to_shard(transformer, block_classes)
    blocks, whole = list(weights), set(transformer.parameters()).difference(*weights.values())
    del weights  # FSDP moves each weight to the GPU in place, where a reference would keep it whole
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        note_progress()  # mapped weights are first read here
    fully_shard(transformer, mesh=mesh, ignored_params=whole)
    # FSDP warns against changing the output in place, but the root has no weights to gather.
    warnings.filterwarnings("ignore", rf".*\({type(transformer).__name__}\) returned a view tensor")
    for block, following in pairwise(blocks):
        block.set_modules_to_forward_prefetch([following])
        following.set_modules_to_backward_prefetch([block])
