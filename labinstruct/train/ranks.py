"""The one file that knows about processes. Each holds the whole model."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import gather_object
from torch import Tensor

from labinstruct.errors import InputError

# A rank that has done its share of an evaluation may wait hours for the others.
PATIENCE = timedelta(hours=12)
SUPPORTED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        gpu = torch.cuda.is_available()
        group = InitProcessGroupKwargs(timeout=PATIENCE)
        # No autocast: the weights have their dtype, and the step's mathematics needs fp32.
        self._accelerator = Accelerator(cpu=not gpu, mixed_precision="no", kwargs_handlers=[group])
        if self._accelerator.distributed_type not in SUPPORTED:
            raise InputError(
                f"accelerate is set up for {self._accelerator.distributed_type.value}, which is "
                "not supported. Use plain multi-GPU."
            )
        self.device: torch.device = self._accelerator.device if gpu else torch.device("cpu")
        self.count: int = self._accelerator.num_processes
        self.is_main: bool = self._accelerator.is_main_process

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self._accelerator.process_index :: self._accelerator.num_processes]

    def gather(self, items: Sequence[T]) -> list[T]:
        """The items of all ranks, on every rank."""
        return list(gather_object(list(items)))

    def wait(self) -> None:
        self._accelerator.wait_for_everyone()

    def backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """One exchange per update, rather than DDP's per pass: ranks may do unequal work.

        A weight that no rank used, such as an idle expert's, gets a gradient of 0.
        """
        own = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        total = self._accelerator.reduce(torch.cat([grad.flatten() for grad in own]), "sum")
        for weight, grad in zip(weights, total.split([w.numel() for w in weights]), strict=True):
            weight.grad = grad.view_as(weight)

    def close(self) -> None:
        self._accelerator.end_training()
