"""The hours and memory that a command's GPUs need, and the GPUs that a dry run plans for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import Field

from labinstruct.estimate import Printout
from labinstruct.schema import Settings

GB = 1e9
PHASES = ("rollouts", "updates", "decoding", "evaluation")
# Kernel workspaces and fragmentation are not counted, so a run needs this share of memory free.
HEADROOM = 0.1
TRAINING_ADVICE = (
    'To save memory in every phase, set model.offload = "encoders", leave model.dtype below '
    "float32, and set model.shard = true on several GPUs. In a step, lower rollout.batch_size. "
    "In updates, set model.gradient_checkpointing = true. In decoding and evaluation, set "
    "model.vae_tiling = true. If that is not enough, use more GPUs or smaller videos."
)
EVALUATION_ADVICE = (
    "To save memory, pass --offload encoders and --vae-tiling true. Then add --shard true on "
    "several GPUs, or the slower --offload all. If that is not enough, make smaller videos."
)


class Hardware(Settings):
    gpus: int = Field(1, ge=1, le=4096)
    """For a dry run: the number of GPUs that train or generate, without a served judge's. If
    GPUs are visible, the default is the number that the run would use."""
    gpu_memory: float = Field(80, gt=0)
    """For a dry run: the memory of one GPU, in GB."""
    tflops: float = Field(316, gt=0)
    """For a dry run: the TFLOP/s that one GPU achieves. The default is 40 % of an H100's peak."""

    def hours(self, flops: float) -> float:
        return flops / (self.tflops * 1e12) / 3600


class Overlap(NamedTuple):
    """The GPUs make videos for these hours, and then wait for the last verdict, so many times."""

    hours: float
    waits: int


@dataclass(frozen=True)
class ComputeCost:
    """The hours are wall-clock time, which includes waiting for other GPUs."""

    training_hours: float
    evaluation_hours: float
    peak_gb_by_phase: Mapping[str, float]
    """The most memory that one GPU holds."""
    host_gb: float
    flops: Mapping[str, float] = field(default_factory=dict)
    """The FLOPs of each phase, over all GPUs. Only a rehearsal counts them."""
    notes: Sequence[str] = ()
    overlaps: Mapping[str, Overlap] = field(default_factory=dict)
    """By the part of the judge's usage."""

    @property
    def wall_hours(self) -> float:
        return self.training_hours + self.evaluation_hours

    @property
    def peak_gb(self) -> float:
        return max(self.peak_gb_by_phase.values())

    def gpu_hours(self, hardware: Hardware) -> float:
        return hardware.hours(sum(self.flops.values()))

    def waiting_share(self, hardware: Hardware) -> float:
        return max(0, 1 - self.gpu_hours(hardware) / hardware.gpus / self.wall_hours)


def describe_rehearsal(cost: ComputeCost | None, hardware: Hardware) -> Printout:
    if not cost:
        return Printout({"rehearsal": None})
    fits, advice = cost.peak_gb <= hardware.gpu_memory, None
    if not fits:
        advice = TRAINING_ADVICE if cost.training_hours else EVALUATION_ADVICE
    elif cost.peak_gb > hardware.gpu_memory * (1 - HEADROOM):
        advice = "Less than a tenth of the memory stays free, so a real run may not fit."
    figures = {
        "pflop": {phase: cost.flops.get(phase, 0) / 1e15 for phase in PHASES},
        "peak_gb": cost.peak_gb,
        "fits": fits,
        "gpu_hours": cost.gpu_hours(hardware),
        "wall_hours": cost.wall_hours,
        "peak_gb_by_phase": cost.peak_gb_by_phase,
        "host_gb": cost.host_gb,
        "advice": advice,
    }
    gpus = f"{hardware.gpus} GPU{'s' if hardware.gpus > 1 else ''}"
    lines = [
        f"Rehearsed without weights, for {gpus} at {hardware.tflops:g} TFLOP/s:",
        f"  {'phase':<12}{'PFLOP':>14}{'GPU hours':>12}{'peak GB':>10}",
        *(
            f"  {phase:<12}{flops / 1e15:>14,.1f}{hardware.hours(flops):>12,.1f}"
            f"{cost.peak_gb_by_phase[phase]:>10.1f}"
            for phase, flops in {"loading": 0, **cost.flops}.items()
        ),
        f"Time: {cost.gpu_hours(hardware):,.1f} GPU hours, which take {cost.wall_hours:,.1f} hours "
        f"({cost.wall_hours / 24:,.1f} days) on {gpus}. Waiting for other GPUs is "
        f"{cost.waiting_share(hardware):.0%} of that.",
        f"Memory: the peak of {cost.peak_gb:.1f} GB on each GPU "
        f"{'fits' if fits else 'does NOT fit'} in {hardware.gpu_memory:g} GB. "
        f"A node needs at least {cost.host_gb:.0f} GB of host memory.",
    ]
    return Printout({"rehearsal": figures}, [*lines, advice] if advice else lines)
