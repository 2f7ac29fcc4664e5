"""Shard the frozen weights with FSDP2, over ranks that may be doing different work.

The adapter is replicated on every rank, so FSDP's only collective is the all-gather of a block's
weights before the block runs. Every rank must join each all-gather, which usually forces all ranks
to make the same passes. Here, the ranks first tell each other which block they need, if any, and
then gather all of those blocks. So a rank may be running another expert than the others, or be in
its backward pass, or have no work left.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

NO_BLOCK = -1


def weights_to_shard(transformer: Any, block_classes: Sequence[str]) -> dict[Any, list[Tensor]]:
    """Return the weights by block. Others are small, or have a dtype that FSDP cannot mix in."""
    blocks = [m for m in transformer.modules() if type(m).__name__ in block_classes]
    frozen = {block: [w for w in block.parameters() if not w.requires_grad] for block in blocks}
    dtype = max(chain(*frozen.values()), key=Tensor.numel).dtype
    return {
        block: [weight for weight in weights if weight.ndim > 1 and weight.dtype == dtype]
        for block, weights in frozen.items()
    }


class ShardedBlocks:
    def __init__(self, exchange: Callable[[int], list[int]]) -> None:
        """`exchange` takes a number from this rank, and returns every rank's."""
        self._exchange = exchange
        self._blocks: list[Any] = []
        self._held = NO_BLOCK

    def add(self, transformer: Any, block_classes: Sequence[str], mesh: DeviceMesh) -> None:
        """Move and shard the blocks one by one, so that the whole model never has to fit."""
        blocks = weights_to_shard(transformer, block_classes)
        whole = set(transformer.parameters()).difference(*blocks.values())
        for block in blocks:
            number = len(self._blocks)
            self._blocks.append(block)
            fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
            # Naming the block itself turns off prefetching, which the other ranks would not join.
            block.set_modules_to_backward_prefetch([block])
            # These hooks run before FSDP's own, which then find the block already gathered.
            block.register_forward_pre_hook(partial(self._need, number), prepend=True)
            block.register_forward_hook(partial(self._need_in_backward, number), prepend=True)
        fully_shard(transformer, mesh=mesh, ignored_params=whole)

    def serve(self) -> None:
        """Join the other ranks' all-gathers, until no rank needs a block."""
        while self._gather(NO_BLOCK):
            pass

    def _need(self, number: int, *_: object) -> None:
        if _is_sharded(self._blocks[number]):
            self._gather(number)

    def _need_in_backward(self, number: int, block: nn.Module, inputs: Any, outputs: Any) -> None:
        for output in outputs if isinstance(outputs, tuple) else [outputs]:
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(partial(self._need, number))

    def _gather(self, own: int) -> bool:
        """Gather each block that a rank needs, and say whether there was any."""
        # FSDP skips the all-gather of a block that is still gathered, and other ranks would hang.
        if self._held != NO_BLOCK:
            self._blocks[self._held].reshard()
        self._held = own
        needed = sorted(set(self._exchange(own)) - {NO_BLOCK})
        for number in needed:
            self._blocks[number].unshard()
            if number != own:
                self._blocks[number].reshard()
        return bool(needed)


def _is_sharded(block: nn.Module) -> bool:
    return any(isinstance(weight, DTensor) for weight in block.parameters())
