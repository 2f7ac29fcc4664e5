"""The processes of a job, and how work is divided among them. This file needs no torch."""

import heapq
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Job(Generic[T]):
    """A piece of work that runs the transformer, and that any rank can do."""

    order: tuple[int, ...]
    """Its place among the jobs of all ranks."""
    cost: float
    passes: Hashable
    """Jobs with equal values make the same sequence of passes, though not at the same size."""
    item: T


class Turn(NamedTuple, Generic[T]):
    item: T
    is_padding: bool = False
    """Another rank does this job too, and only that rank's result counts."""


class World(Protocol):
    """What generation and evaluation need. Training needs all of `TorchWorld`."""

    size: int
    is_main: bool
    is_sharded: bool

    def assign(self, items: Sequence[T]) -> list[T]:
        """Return this rank's share of items that every rank has, and that need no transformer."""

    def distribute(self, own_jobs: Sequence[Job[T]]) -> Iterator[Turn[T]]:
        """Pool the jobs of all ranks, and yield those that this rank must do."""

    def gather(self, items: Sequence[T]) -> list[T]:
        """Return the items of all ranks, on every rank."""

    def broadcast(self, make: Callable[[], T]) -> T:
        """Call `make` on the main rank, and return its result on every rank."""

    def enable_sharding(self, requested: bool) -> None:
        """All ranks call this together, before they load the model."""

    def shard(self, transformer: Any, block_classes: Sequence[str]) -> None:
        """Shard a transformer if sharding is enabled. Ranks may do this one after another."""

    def close(self) -> None:
        """Wait for all ranks, and leave the job."""


class SingleProcess:
    size = 1
    is_main = True
    is_sharded = False

    def assign(self, items: Sequence[T]) -> list[T]:
        return list(items)

    def distribute(self, own_jobs: Sequence[Job[T]]) -> Iterator[Turn[T]]:
        return (Turn(job.item) for job in own_jobs)

    def gather(self, items: Sequence[T]) -> list[T]:
        return list(items)

    def broadcast(self, make: Callable[[], T]) -> T:
        return make()

    def enable_sharding(self, requested: bool) -> None:
        pass

    def shard(self, transformer: Any, block_classes: Sequence[str]) -> None:
        pass

    def close(self) -> None:
        pass


ALONE = SingleProcess()


def is_main_process() -> bool:
    """Say whether this process is the one that prints results, in a job that `join_world` joins."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def video_cost(frames: int) -> float:
    """At real size, attention makes three times the frames cost about four times as much."""
    return float(frames**1.25)


def schedule(jobs: Sequence[Job[Any]], ranks: int, sharded: bool) -> list[list[Turn[int]]]:
    """Return each rank's turns, in which an item is a position in `jobs`."""
    longest_first = sorted(range(len(jobs)), key=lambda n: -jobs[n].cost)
    if sharded:
        return _in_lockstep(jobs, longest_first, ranks)

    queues: list[list[Turn[int]]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for n in longest_first:
        load, rank = loads[0]
        queues[rank].append(Turn(n))
        heapq.heapreplace(loads, (load + jobs[n].cost, rank))
    return [sorted(queue) for queue in queues]


def _in_lockstep(
    jobs: Sequence[Job[Any]], longest_first: Sequence[int], ranks: int
) -> list[list[Turn[int]]]:
    """FSDP needs every rank in every pass, so a turn has jobs of the same passes and like cost.

    A rank for which a turn has no job repeats the turn's cheapest one.
    """
    by_passes = defaultdict(list)
    for n in longest_first:
        by_passes[jobs[n].passes].append(n)
    queues: list[list[Turn[int]]] = [[] for _ in range(ranks)]
    for alike in by_passes.values():
        for start in range(0, len(alike), ranks):
            turn = alike[start : start + ranks]
            for rank, queue in enumerate(queues):
                queue.append(Turn(turn[rank]) if rank < len(turn) else Turn(turn[-1], True))
    return queues
