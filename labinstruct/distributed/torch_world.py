"""The one file that knows about processes."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from labinstruct.distributed.sharding import ShardedBlocks
from labinstruct.distributed.watchdog import Watchdog
from labinstruct.distributed.world import balance
from labinstruct.errors import InputError, RunStopped
from labinstruct.liveness import MAX_HANG_TIMEOUT, waiting

# A rank that has done its share may wait for a slow judge, or for hours of evaluation. One that
# dies closes its sockets, and one that hangs is named by the watchdog.
COLLECTIVE_TIMEOUT = timedelta(seconds=MAX_HANG_TIMEOUT)

T = TypeVar("T")


class TorchWorld:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        """A process on its own. `join` gives those of a launcher."""
        self.device, self.rank, self.size = device, rank, size
        self.is_main = rank == 0
        self._talk: Any = None
        self._leaving = ExitStack()
        self._shards = ShardedBlocks(self._exchange)

    @classmethod
    def join(cls, hang_timeout: float) -> Self:
        if _launched_with("DEEPSPEED") or _launched_with("MEGATRON_LM"):
            raise InputError(
                "accelerate is set up for DeepSpeed or Megatron. Use MULTI_GPU or FSDP."
            )
        gpu = torch.cuda.is_available()
        state = PartialState(cpu=not gpu, timeout=COLLECTIVE_TIMEOUT)
        device = state.device if gpu else torch.device("cpu")
        world = cls(device, state.process_index, state.num_processes)
        world._leaving.callback(state.destroy_process_group)
        if world.size > 1:
            # All waiting is done on the CPU, so NCCL sees only exchanges that all have reached.
            world._talk = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
            watchdog = Watchdog(world.rank, world.size, hang_timeout)
            world._leaving.callback(watchdog.stop)
            atexit.register(watchdog.stop)  # after an error too
        return world

    def assign(self, items: Sequence[T], cost: Callable[[T], float], phases: int = 1) -> list[T]:
        """This rank's items."""
        owners = balance(list(map(cost, items)), self.size, phases)
        return [item for n, item in enumerate(items) if owners[n] == self.rank]

    def gather(self, items: Sequence[T]) -> list[T]:
        """The items of all ranks, on every rank."""
        if self.size == 1:
            return list(items)
        self.barrier()
        parts: list[Any] = [None] * self.size
        with _collective(), waiting():
            dist.all_gather_object(parts, list(items), self._talk)
        return [item for part in parts for item in part]

    def broadcast(self, make: Callable[[], T]) -> T:
        [made] = self.gather([make()] if self.is_main else [])
        return made

    def barrier(self) -> None:
        """For all ranks to get here. Meanwhile, those still at work get this one's shards."""
        if self.size > 1:
            self._shards.serve()

    def shards(self, asked_to: bool) -> bool:
        return self.size > 1 and (asked_to or _launched_with("FSDP"))

    def mesh(self) -> DeviceMesh:
        """All ranks must ask for it together."""
        self.barrier()
        return init_device_mesh(self.device.type, (self.size,))

    def shard(self, transformer: Any, block_classes: Sequence[str], mesh: DeviceMesh) -> None:
        """Exchanges nothing, so ranks may do it one after another."""
        self._shards.add(transformer, block_classes, mesh)

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """One exchange per update, rather than DDP's per pass: ranks may do unequal work.

        A weight that no rank used, such as an idle expert's, gets a gradient of 0.
        """
        own = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        total = torch.cat([grad.flatten() for grad in own])
        if self.size > 1:
            self.barrier()
            with _collective():
                dist.all_reduce(total)
        for weight, grad in zip(weights, total.split([w.numel() for w in weights]), strict=True):
            weight.grad = grad.view_as(weight)

    def close(self) -> None:
        self.barrier()
        self._leaving.close()

    def _exchange(self, number: int) -> list[int]:
        numbers = [torch.tensor([0]) for _ in range(self.size)]
        with _collective(), waiting():
            dist.all_gather(numbers, torch.tensor([number]), self._talk)
        return list(map(int, numbers))


def _launched_with(plugin: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true"


@contextmanager
def _collective() -> Iterator[None]:
    """One line from each rank, so that the error that matters is not buried under tracebacks."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RunStopped(
            "Another process of this job has ended (see its error), or the exchange with it "
            f"failed. The collective says: {error}"
        ) from None
