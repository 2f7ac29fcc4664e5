"""The processes of a job, and how work is divided among them. This file needs no torch."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from labinstruct.errors import require_within
from labinstruct.extras import require_extra
from labinstruct.liveness import MAX_HANG_TIMEOUT

T = TypeVar("T")


class World(Protocol):
    """The operations that generation and evaluation need. Training needs all of `TorchWorld`."""

    size: int
    is_main: bool

    def assign(self, items: Sequence[T], cost: Callable[[T], float]) -> list[T]:
        """Return the items that this rank works on."""

    def gather(self, items: Sequence[T]) -> list[T]:
        """Return the items of all ranks, on every rank."""

    def broadcast(self, make: Callable[[], T]) -> T:
        """Call `make` on the main rank, and return its result on every rank."""

    def close(self) -> None:
        """Wait for all ranks, and leave the job."""


class SingleProcess:
    size = 1
    is_main = True

    def assign(self, items: Sequence[T], cost: Callable[[T], float]) -> list[T]:
        return list(items)

    def gather(self, items: Sequence[T]) -> list[T]:
        return list(items)

    def broadcast(self, make: Callable[[], T]) -> T:
        return make()

    def close(self) -> None:
        pass


def join_world(hang_timeout: float) -> World:
    """Join the processes that a launcher such as torchrun has started, if there are any."""
    require_within("--hang-timeout", hang_timeout, 1, MAX_HANG_TIMEOUT)
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return SingleProcess()
    require_extra("train", "A job of several processes")
    from labinstruct.distributed.torch_world import TorchWorld

    return TorchWorld.join(hang_timeout)


def is_main_process() -> bool:
    """Say whether this process is the one that prints results, in a job that `join_world` joins."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def balance(costs: Sequence[float], ranks: int, phases: int = 1) -> list[int]:
    """Return each item's rank. The costliest items go first, each to the least loaded rank.

    Item n is needed again in phase n % `phases`, and all ranks wait for each phase to end. So
    among equally loaded ranks, an item goes to the one with the fewest items in its phase.
    """
    owners = [0] * len(costs)
    totals, by_phase = [0.0] * ranks, Counter[tuple[int, int]]()
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        phase = item % phases
        *_, owner = min((total, by_phase[n, phase], n) for n, total in enumerate(totals))
        owners[item] = owner
        totals[owner] += costs[item]
        by_phase[owner, phase] += 1
    return owners
