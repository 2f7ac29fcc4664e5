"""The processes of a job, on torch.distributed: collectives, gradient sums and sharding."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass, replace
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from labinstruct.distributed.sharding import shard_blocks
from labinstruct.distributed.watchdog import Watchdog
from labinstruct.distributed.world import Job, Turn, schedule
from labinstruct.errors import InputError, RunStopped
from labinstruct.liveness import MAX_HANG_TIMEOUT, waiting

# The timeout is long, because a rank may wait for a slow judge, or for hours of evaluation. A rank
# that dies closes its sockets, and a rank that hangs is found by the watchdog.
COLLECTIVE_TIMEOUT = timedelta(seconds=MAX_HANG_TIMEOUT)

CPU = torch.device("cpu")

T = TypeVar("T")


class TorchWorld:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        """Create the world of a single process. Under a launcher, use `join` instead."""
        self.device, self.rank, self.size = device, rank, size
        self.is_main = rank == 0
        self.is_sharded = False
        self.shards = 1
        """The number of ranks that together hold one copy of the weights."""
        self._mesh: DeviceMesh | None = None
        self._cpu_group: Any = None
        self._cleanup = ExitStack()

    @classmethod
    def join(cls, hang_timeout: float, on_cpu: bool = False) -> Self:
        if _launched_with("DEEPSPEED") or _launched_with("MEGATRON_LM"):
            raise InputError(
                "accelerate is set up for DeepSpeed or Megatron. Use MULTI_GPU or FSDP."
            )
        gpu = torch.cuda.is_available() and not on_cpu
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

    def assign(self, items: Sequence[T]) -> list[T]:
        """Return this rank's share of items that every rank has, and that need no transformer."""
        return list(items[self.rank :: self.size])

    def distribute(self, own_jobs: Sequence[Job[T]]) -> Iterator[Turn[T]]:
        """Pool the jobs of all ranks, and yield those that this rank must do.

        A job waits in host memory, and its turn has a copy on this rank's device. With sharding,
        the caller must make the passes of a padding turn too.
        """
        described = [
            Job(job.order, job.cost, job.passes, (self.rank, index))
            for index, job in enumerate(own_jobs)
        ]
        jobs = sorted(self.gather(described), key=lambda job: job.order)
        queues = schedule(jobs, self.size, self.is_sharded)

        outgoing: list[dict[int, T]] = [{} for _ in queues]
        for rank, queue in enumerate(queues):
            for position, _ in queue:
                holder, index = jobs[position].item
                if holder == self.rank != rank:
                    outgoing[rank][position] = copied_to(own_jobs[index].item, CPU)
        received = self._exchange(outgoing)

        for position, is_padding in queues[self.rank]:
            if self.is_sharded:
                self.barrier()  # so that the watchdog can tell who waits from who hangs
            holder, index = jobs[position].item
            item = own_jobs[index].item if holder == self.rank else received.pop(position)
            yield Turn(copied_to(item, self.device), is_padding)

    def gather(self, items: Sequence[T]) -> list[T]:
        """Return the items of all ranks, on every rank."""
        if self.size == 1:
            return list(items)
        parts: list[Any] = [None] * self.size
        with _collective(), waiting():
            dist.all_gather_object(parts, list(items), self._cpu_group)
        return [item for part in parts for item in part]

    def broadcast(self, make: Callable[[], T]) -> T:
        """Call `make` on the main rank, and return its result on every rank."""
        [made] = self.gather([make()] if self.is_main else [])
        return made

    def barrier(self) -> None:
        self.gather([])

    def enable_sharding(self, requested: bool) -> None:
        """Shard within each node, and replicate across nodes. All ranks call this together."""
        self.is_sharded = self.size > 1 and (requested or _launched_with("FSDP"))
        if not self.is_sharded:
            return
        sizes = set(self.gather([int(os.environ.get("LOCAL_WORLD_SIZE", self.size))]))
        # Nodes of unequal size, or of one rank each, share a single copy.
        self.shards = self.size if len(sizes) > 1 or sizes == {1} else sizes.pop()
        shape, names = (self.size // self.shards, self.shards), ("replicate", "shard")
        self._mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)

    def shard(self, transformer: Any, block_classes: Sequence[str]) -> None:
        """Shard a transformer if sharding is enabled. Ranks may do this one after another."""
        if self._mesh is not None:
            shard_blocks(transformer, block_classes, self._mesh)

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

    def _exchange(self, outgoing: list[dict[int, T]]) -> dict[int, T]:
        """Send each rank its entry of `outgoing`, and merge what the ranks send to this one."""
        received: dict[int, T] = {}
        for source in range(self.size if self.size > 1 else 0):
            part: list[Any] = [None]
            with _collective(), waiting():
                sent = outgoing if source == self.rank else None
                dist.scatter_object_list(part, sent, source, self._cpu_group)
            received |= part[0]
        return received


def copied_to(item: T, device: torch.device) -> T:
    """Copy each tensor in a job once. A copy of a slice leaves the rest of its storage behind."""
    return cast(T, _copied(item, device, {}))


def _copied(nested: Any, device: torch.device, copies: dict[int, Tensor]) -> Any:
    if isinstance(nested, Tensor):
        if id(nested) not in copies:
            copies[id(nested)] = nested.detach().to(device, copy=True)
        return copies[id(nested)]
    if type(nested) in (list, tuple):
        return type(nested)(_copied(each, device, copies) for each in nested)
    if type(nested) is dict:
        return {key: _copied(each, device, copies) for key, each in nested.items()}
    if is_dataclass(nested) and not isinstance(nested, type):
        values = {field.name: getattr(nested, field.name) for field in fields(nested)}
        return replace(nested, **_copied(values, device, copies))
    return nested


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
