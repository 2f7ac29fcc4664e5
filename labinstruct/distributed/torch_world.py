"""The processes of a job, on torch.distributed: collectives, gradient sums and sharding."""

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

# The timeout is long, because a rank may wait for a slow judge, or for hours of evaluation. A rank
# that dies closes its sockets, and a rank that hangs is found by the watchdog.
COLLECTIVE_TIMEOUT = timedelta(seconds=MAX_HANG_TIMEOUT)

T = TypeVar("T")


class TorchWorld:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        """Create the world of a single process. Under a launcher, use `join` instead."""
        self.device, self.rank, self.size = device, rank, size
        self.is_main = rank == 0
        self._cpu_group: Any = None
        self._cleanup = ExitStack()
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
        world._cleanup.callback(state.destroy_process_group)
        if world.size > 1:
            # Ranks wait in this CPU group, so an NCCL collective starts only when all are ready.
            world._cpu_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
            watchdog = Watchdog(world.rank, world.size, hang_timeout)
            world._cleanup.callback(watchdog.stop)
            atexit.register(watchdog.stop)  # it must also stop after an error
        return world

    def assign(self, items: Sequence[T], cost: Callable[[T], float], phases: int = 1) -> list[T]:
        """Return the items that this rank works on."""
        owners = balance(list(map(cost, items)), self.size, phases)
        return [item for n, item in enumerate(items) if owners[n] == self.rank]

    def gather(self, items: Sequence[T]) -> list[T]:
        """Return the items of all ranks, on every rank."""
        if self.size == 1:
            return list(items)
        self.barrier()
        parts: list[Any] = [None] * self.size
        with _collective(), waiting():
            dist.all_gather_object(parts, list(items), self._cpu_group)
        return [item for part in parts for item in part]

    def broadcast(self, make: Callable[[], T]) -> T:
        """Call `make` on the main rank, and return its result on every rank."""
        [made] = self.gather([make()] if self.is_main else [])
        return made

    def barrier(self) -> None:
        """Wait for all ranks. Meanwhile, serve this rank's shards to those that are working."""
        if self.size > 1:
            self._shards.serve()

    def shards(self, requested: bool) -> bool:
        """Say whether weights are sharded, because the recipe or the launcher asks for it."""
        return self.size > 1 and (requested or _launched_with("FSDP"))

    def mesh(self) -> DeviceMesh:
        """Create the device mesh. All ranks must call this together."""
        self.barrier()
        return init_device_mesh(self.device.type, (self.size,))

    def shard(self, transformer: Any, block_classes: Sequence[str], mesh: DeviceMesh) -> None:
        """Shard a transformer. This runs no collective, so ranks may do it one after another."""
        self._shards.add(transformer, block_classes, mesh)

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """All-reduce once per update, and not per pass as DDP does, so ranks may do unequal work.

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
        self._cleanup.close()

    def _exchange(self, number: int) -> list[int]:
        numbers = [torch.tensor([0]) for _ in range(self.size)]
        with _collective(), waiting():
            dist.all_gather(numbers, torch.tensor([number]), self._cpu_group)
        return list(map(int, numbers))


def _launched_with(plugin: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true"


@contextmanager
def _collective() -> Iterator[None]:
    """Turn a failed collective into one line, so that tracebacks do not hide the real error."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RunStopped(
            "Another process of this job has ended (see its error), or the exchange with it "
            f"failed. The collective says: {error}"
        ) from None
