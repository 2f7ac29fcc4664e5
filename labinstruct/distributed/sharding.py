"""FSDP2 for the frozen weights, on ranks that need not be doing the same thing.

Adapters stay whole on every rank, so all that FSDP exchanges is a block's weights before it runs.
Every rank must join each such exchange, which usually forces all to make the same passes. Here
they first tell each other which block they need, if any, and then gather all of those. So one may
be in another expert than the rest, in its backward pass, or out of work.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

NOTHING = -1


def weights_to_shard(transformer: Any, block_classes: Sequence[str]) -> dict[Any, list[Tensor]]:
    """By block. The rest is small, or in a precision that FSDP cannot gather with these."""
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
        self._held = NOTHING

    def add(self, transformer: Any, block_classes: Sequence[str], mesh: DeviceMesh) -> None:
        """Moves each block to the device and shards it there, so the whole never has to fit."""
        blocks = weights_to_shard(transformer, block_classes)
        whole = set(transformer.parameters()).difference(*blocks.values())
        for block in blocks:
            number = len(self._blocks)
            self._blocks.append(block)
            fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
            block.set_modules_to_backward_prefetch([block])  # that is, none: it would go unasked
            # Before FSDP's own hooks, which then find the block gathered.
            block.register_forward_pre_hook(partial(self._need, number), prepend=True)
            block.register_forward_hook(partial(self._need_in_backward, number), prepend=True)
        fully_shard(transformer, mesh=mesh, ignored_params=whole)

    def serve(self) -> None:
        """Until no rank needs a block."""
        while self._gather(NOTHING):
            pass

    def _need(self, number: int, *_: object) -> None:
        if _is_sharded(self._blocks[number]):
            self._gather(number)

    def _need_in_backward(self, number: int, block: nn.Module, inputs: Any, outputs: Any) -> None:
        for output in outputs if isinstance(outputs, tuple) else [outputs]:
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(partial(self._need, number))

    def _gather(self, own: int) -> bool:
        """Whether any rank needed a block."""
        if self._held != NOTHING:  # left gathered, it would be missing from another's exchange
            self._blocks[self._held].reshard()
        self._held = own
        needed = sorted(set(self._exchange(own)) - {NOTHING})
        for number in needed:
            self._blocks[number].unshard()
            if number != own:
                self._blocks[number].reshard()
        return bool(needed)


def _is_sharded(block: nn.Module) -> bool:
    return any(isinstance(weight, DTensor) for weight in block.parameters())
