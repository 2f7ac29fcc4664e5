"""Run the command line on the fake accelerator, and count the FLOPs of work on a real CPU."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from diffusers import ModelMixin
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.estimate.accelerator import DEVICE, FakeAccelerator
from labinstruct.train.evaluation import HeldOutEvaluator
from labinstruct.train.references import References
from labinstruct.train.rollout import Rollouts
from labinstruct.train.update import Updater

aten = torch.ops.aten
# torch's table has only the GPUs' attention kernels, which take the same first arguments.
CPU_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        aten._scaled_dot_product_flash_attention_backward
    ),
}


@contextmanager
def on_fake_accelerator():
    """Weights are loaded onto the CPU as ever, and it is up to the product to move them."""
    move = ModelMixin.to

    def move_in_place(network, *arguments, **options):
        """A weight that moves to a GPU stays the same object. To meta, it does only if swapped."""
        torch.__future__.set_swap_module_params_on_conversion(hasattr(network, "peft_config"))
        try:
            return move(network, *arguments, **options)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)

    with (
        patch.object(ModelMixin, "to", move_in_place),
        patch.object(TorchWorld, "join", lambda *_: TorchWorld(DEVICE)),
        FakeAccelerator() as accelerator,
    ):
        yield accelerator


class FlopCount(TorchDispatchMode):
    """It shares no code with the rehearsal, but for torch's formulas."""

    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if formula := flop_registry.get(CPU_ATTENTION.get(op.overloadpacket, op.overloadpacket)):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


@contextmanager
def counting_a_run():
    """Gives a count for each phase. That of the rollouts includes their decoding."""
    methods = {
        "rollouts": (Rollouts, "sample"),
        "updates": (Updater, "update"),
        "evaluation": (HeldOutEvaluator, "_evaluate"),
    }
    counts = {phase: FlopCount() for phase in methods}

    def counted(work, count):
        def method(*arguments, **options):
            with count:
                return work(*arguments, **options)

        return method

    with ExitStack() as patches:
        encoding = counted(References.encode, counts["rollouts"])
        patches.enter_context(patch.object(References, "encode", encoding))
        for phase, (owner, name) in methods.items():
            method = counted(getattr(owner, name), counts[phase])
            patches.enter_context(patch.object(owner, name, method))
        yield counts
