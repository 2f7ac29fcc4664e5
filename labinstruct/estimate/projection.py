"""Project a whole run's FLOPs, hours and memory from a rehearsal of one task of each level."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labinstruct.data.task import Level, Task
from labinstruct.estimate.hardware import GPUS_PER_NODE, Hardware
from labinstruct.estimate.memory import (
    GB,
    HEADROOM,
    Memory,
    Remedy,
    evaluation_remedy,
    training_remedy,
)
from labinstruct.estimate.rehearsal import (
    ParamsByLevel,
    Rehearsal,
    Work,
    rehearse_evaluation,
    rehearse_training,
)
from labinstruct.estimate.schedule import Schedule
from labinstruct.estimate.workload import evaluations_of
from labinstruct.eval.evaluation import Evaluation
from labinstruct.models.adapter_files import largest_rank
from labinstruct.models.host_memory import HostMemory
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.models.settings import GenerationParams, LoadingSettings, largest
from labinstruct.models.weightless import local_judge_bytes
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.train.config import Recipe
from labinstruct.train.curriculum import tasks_of_run
from labinstruct.train.plan import Plan

PHASES = ("rollouts", "updates", "decoding", "evaluation")


@dataclass(frozen=True)
class Projection:
    hardware: Hardware
    flops: Mapping[str, float]
    """The FLOPs of each phase, over all GPUs."""
    critical_flops: float
    """The FLOPs on the critical path, which decide the wall-clock time."""
    memory: Memory
    remedy: Remedy | None
    host_gb: float
    notes: Sequence[str]

    @property
    def fits(self) -> bool:
        return self.memory.peak_gb <= self.hardware.gpu_memory

    @property
    def gpu_hours(self) -> float:
        return self.hardware.hours(sum(self.flops.values()))

    @property
    def wall_hours(self) -> float:
        return self.hardware.hours(self.critical_flops)

    def to_json(self) -> dict[str, Any]:
        return {
            "pflop": {phase: self.flops.get(phase, 0) / 1e15 for phase in PHASES},
            "peak_gb": self.memory.peak_gb,
            "fits": self.fits,
            "gpu_hours": self.gpu_hours,
            "wall_hours": self.wall_hours,
            "peak_gb_by_phase": self.memory.by_phase,
            "host_gb": self.host_gb,
            "advice": self.advice,
        }

    @property
    def advice(self) -> str | None:
        memory = self.hardware.gpu_memory
        if self.fits:
            if self.memory.peak_gb > memory * (1 - HEADROOM):
                return "Less than a tenth of the memory stays free, so a real run may not fit."
            return None
        if self.remedy is None:
            return "No key makes it fit. Lower the videos' height and width, or use larger GPUs."
        changes = [f"{key} = {json.dumps(value)}" for key, value in self.remedy.keys.items()]
        if self.remedy.gpus != self.hardware.gpus:
            changes.append(f"at least {self.remedy.gpus} GPUs")
        return f"It would fit, in {self.remedy.peak_gb:.0f} GB, with {' and '.join(changes)}."

    def __str__(self) -> str:
        hardware, peaks = self.hardware, self.memory.by_phase
        gpus = f"{hardware.gpus} GPU{'s' if hardware.gpus > 1 else ''}"
        waiting = max(0, 1 - self.gpu_hours / hardware.gpus / self.wall_hours)
        lines = [
            f"Rehearsed without weights, for {gpus} at {hardware.tflops:g} TFLOP/s:",
            f"  {'phase':<12}{'PFLOP':>14}{'GPU hours':>12}{'peak GB':>10}",
            *(
                f"  {phase:<12}{flops / 1e15:>14,.1f}{hardware.hours(flops):>12,.1f}"
                f"{peaks[phase]:>10.1f}"
                for phase, flops in {"loading": 0, **self.flops}.items()
            ),
            f"Time: {self.gpu_hours:,.1f} GPU hours, which take {self.wall_hours:,.1f} hours "
            f"({self.wall_hours / 24:,.1f} days) on {gpus}. Waiting for other GPUs is "
            f"{waiting:.0%} of that.",
            f"Memory: the peak of {self.memory.peak_gb:.1f} GB on each GPU "
            f"{'fits' if self.fits else 'does NOT fit'} in {hardware.gpu_memory:g} GB. "
            f"A node needs at least {self.host_gb:.0f} GB of host memory.",
        ]
        if self.advice:
            lines.append(self.advice)
        return "\n".join(lines)


def project_training(plan: Plan, hardware: Hardware) -> Projection:
    recipe = plan.recipe
    rollout_params = _largest_by_level(plan.training_tasks, plan.rollout_params)
    video_params = _largest_by_level(plan.held_out_tasks, plan.evaluation_params)
    final_params = _largest_by_level(plan.final.tasks, plan.final.params) if plan.final else {}

    def rehearse(recipe: Recipe) -> Rehearsal:
        return rehearse_training(plan.model, recipe, rollout_params, video_params, final_params)

    rehearsal = rehearse(recipe)
    groups, drawn = rehearsal.groups, tasks_of_run(plan)
    by_level = Counter(task.level for task in drawn)
    encoded = {task.id: task for task in drawn}.values() if recipe.rollout.keep_encodings else drawn
    encoding = sum(groups[task.level].encoding.flops for task in encoded)
    works = {"eval": rehearsal.videos, "final_eval": rehearsal.final_videos}
    evaluations = [
        (planned, times * planned.settings.samples, works[planned.table])
        for planned, times in evaluations_of(plan)
    ]
    flops = {
        "rollouts": sum(n * groups[level].sampling.flops for level, n in by_level.items())
        + encoding,
        "updates": sum(n * groups[level].update.flops for level, n in by_level.items()),
        "decoding": sum(n * groups[level].decoding.flops for level, n in by_level.items()),
        "evaluation": sum(n * _evaluation_flops(work, each.tasks) for each, n, work in evaluations),
    }

    schedule = Schedule(hardware.gpus, sharded=recipe.model.shard and hardware.gpus > 1)
    step = schedule.step(plan, lambda task: groups[task.level].pieces)
    evaluation = sum(
        n * schedule.evaluation(each.tasks, each.settings, _video(work))
        for each, n, work in evaluations
    )
    critical = plan.steps * sum(step) + evaluation + encoding / hardware.gpus

    judges, notes = _local_judges_memory(rehearsal, recipe.model, recipe.judges)
    memory, remedy = Memory.of_training(rehearsal, recipe, hardware.gpus, judges), None
    if memory.peak_gb > hardware.gpu_memory:
        remedy = training_remedy(rehearsal, recipe, hardware, judges, rehearse)
    host = _host_gb(rehearsal, recipe.model, hardware)
    return Projection(hardware, flops, critical, memory, remedy, host, notes)


def project_evaluation(
    generator: PipelineGenerator,
    lora: Path | None,
    evaluation: Evaluation,
    judge: JudgeSettings,
    hardware: Hardware,
) -> Projection:
    tasks, samples = evaluation.tasks, evaluation.samples
    video_params, loading = _largest_by_level(tasks, generator.params), generator.loading
    rank = largest_rank(lora) if lora else None

    def rehearse(loading: LoadingSettings) -> Rehearsal:
        return rehearse_evaluation(generator.model, loading, rank, video_params)

    rehearsal = rehearse(loading)
    flops = {"evaluation": samples * _evaluation_flops(rehearsal.videos, tasks)}
    schedule = Schedule(hardware.gpus, sharded=loading.shard and hardware.gpus > 1)
    critical = schedule.evaluation([*tasks] * samples, generator.settings, _video(rehearsal.videos))

    judges, notes = _local_judges_memory(rehearsal, loading, [judge])
    memory, remedy = Memory.of_evaluation(rehearsal, loading, hardware.gpus, judges), None
    if memory.peak_gb > hardware.gpu_memory:
        remedy = evaluation_remedy(rehearsal, loading, hardware, judges, rehearse)
    host = _host_gb(rehearsal, loading, hardware)
    return Projection(hardware, flops, critical, memory, remedy, host, notes)


def _largest_by_level(
    tasks: Sequence[Task], params: Callable[[Task], GenerationParams]
) -> ParamsByLevel:
    """One task can represent its level, because photos of any shape get about the same area."""
    by_level = {level: [task for task in tasks if task.level is level] for level in Level}
    return {level: largest(some, params) for level, some in by_level.items() if some}


def _video(videos: Mapping[Level, Work]) -> Callable[[Task], float]:
    return lambda task: videos[task.level].flops


def _evaluation_flops(videos: Mapping[Level, Work], tasks: Sequence[Task]) -> float:
    return float(sum(videos[task.level].flops for task in tasks))


def _local_judges_memory(
    rehearsal: Rehearsal, loading: LoadingSettings, judges: Sequence[JudgeSettings]
) -> tuple[int, list[str]]:
    """Return the bytes that local judges take on the same GPU, and notes on what is not counted."""
    total, notes = 0, []
    for judge in judges:
        if judge.is_local and not judge.has_own_device:
            total += (size := local_judge_bytes(judge.model))
            notes.append(
                f"The peak includes {size / GB:.1f} GB for the weights of the local judge "
                f"{judge.model}, but not its activations."
            )
    if rehearsal.model.is_checked(loading):
        notes.append("The peak leaves out the safety checker, which uses the GPU between passes.")
    return total, notes


def _host_gb(rehearsal: Rehearsal, loading: LoadingSettings, hardware: Hardware) -> float:
    host = HostMemory.of(rehearsal.model, rehearsal.family, loading)
    return host.needed(min(hardware.gpus, GPUS_PER_NODE)) / GB
