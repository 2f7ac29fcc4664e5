"""The one file that knows about processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from labinstruct.errors import InputError, RunStopped
from labinstruct.train.dealing import deal
from labinstruct.train.shards import Shards

# A rank that has done its share may wait for a slow judge, or for hours of evaluation. One that
# dies needs no time-out to be noticed: its sockets close.
PATIENCE = timedelta(days=7)

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        if _launched_with("DEEPSPEED") or _launched_with("MEGATRON_LM"):
            raise InputError(
                "accelerate is set up for DeepSpeed or Megatron. Use MULTI_GPU or FSDP."
            )
        gpu = torch.cuda.is_available()
        self._state = PartialState(cpu=not gpu, timeout=PATIENCE)
        self.device: torch.device = self._state.device if gpu else torch.device("cpu")
        self.count: int = self._state.num_processes
        self.is_main: bool = self._state.is_main_process
        # All waiting is done here, on the CPU, so NCCL sees only exchanges that all have reached.
        self._talk: Any = self.count > 1 and dist.new_group(backend="gloo", timeout=PATIENCE)
        self._shards = Shards(self._exchange)

    def share(self, items: Sequence[T], cost: Callable[[T], float], phases: int = 1) -> list[T]:
        """This rank's items."""
        owners = deal(list(map(cost, items)), self.count, phases)
        return [item for n, item in enumerate(items) if owners[n] == self._state.process_index]

    def gather(self, items: Sequence[T]) -> list[T]:
        """The items of all ranks, on every rank."""
        if self.count == 1:
            return list(items)
        self.wait()
        parts: list[Any] = [None] * self.count
        with _peers_may_have_ended():
            dist.all_gather_object(parts, list(items), self._talk)
        return [item for part in parts for item in part]

    def from_main(self, make: Callable[[], T]) -> T:
        [made] = self.gather([make()] if self.is_main else [])
        return made

    def wait(self) -> None:
        """For all ranks to get here. Meanwhile, those still at work get this one's shards."""
        if self.count > 1:
            self._shards.serve()

    def shards(self, asked_to: bool) -> bool:
        return self.count > 1 and (asked_to or _launched_with("FSDP"))

    def shard(self, transformer: Any, block_classes: Sequence[str]) -> None:
        self.wait()
        self._shards.add(transformer, block_classes, self.device)

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """One exchange per update, rather than DDP's per pass: ranks may do unequal work.

        A weight that no rank used, such as an idle expert's, gets a gradient of 0.
        """
        own = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        total = torch.cat([grad.flatten() for grad in own])
        if self.count > 1:
            self.wait()
            dist.all_reduce(total)
        for weight, grad in zip(weights, total.split([w.numel() for w in weights]), strict=True):
            weight.grad = grad.view_as(weight)

    def close(self) -> None:
        self.wait()
        self._state.destroy_process_group()

    def _exchange(self, number: int) -> list[int]:
        numbers = [torch.tensor([0]) for _ in range(self.count)]
        with _peers_may_have_ended():
            dist.all_gather(numbers, torch.tensor([number]), self._talk)
        return list(map(int, numbers))


def _launched_with(plugin: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true"


@contextmanager
def _peers_may_have_ended() -> Iterator[None]:
    """Keeps the error that matters from being buried under a traceback from every other rank."""
    try:
        yield
    except RuntimeError:
        raise RunStopped("Another process of this job has ended: see its error.") from None
