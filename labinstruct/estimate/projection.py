"""Project a whole command's FLOPs, hours and memory from a rehearsal of one task of each level."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from labinstruct.data.task import Level, Task
from labinstruct.estimate.compute_cost import GB, ComputeCost, Hardware, Overlap
from labinstruct.estimate.judge_cost import EVALUATION, TRAINING
from labinstruct.estimate.rehearsal import Rehearsal, rehearsing_evaluation, rehearsing_training
from labinstruct.estimate.schedule import Schedule
from labinstruct.estimate.weightless import weight_bytes, weightless_judge
from labinstruct.estimate.workload import evaluations_of
from labinstruct.models.adapter_files import largest_rank
from labinstruct.models.host_memory import HostMemory
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.models.placement import networks
from labinstruct.models.settings import GenerationParams, StepwiseSettings, largest
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.train.branching import prefix_length
from labinstruct.train.curriculum import tasks_of_run
from labinstruct.train.plan import Plan

GPUS_PER_NODE = 8
# While a sharded block runs, a GPU holds its weights, its all-gather buffer and the next block's.
GATHERED_BLOCKS = 3
# While a block is sharded, a GPU holds all of it, beside the shards so far.
BLOCKS_IN_LOADING = 1

T = TypeVar("T")


def project_training(plan: Plan, hardware: Hardware) -> ComputeCost:
    recipe = plan.recipe
    with rehearsing_training(plan.model, recipe) as (rehearsal, step):
        optimizer_step = step.optimizer_step()
        groups = _by_level(step.group, plan.training_tasks, plan.rollout_params)
        videos = {
            each.table: _by_level(rehearsal.video, each.tasks, each.clip_params)
            for each in plan.evaluation_plans
        }

    def video_flops(table: str, task: Task) -> float:
        return videos[table][task.level].flops * int(getattr(recipe, table).clips_of(task))

    drawn, rollout, count = tasks_of_run(plan), recipe.rollout, recipe.rollout.tasks_per_step
    kept = {t.id: t for t in rollout.given_whole(drawn)} if rollout.keep_encodings else {}
    encoded = [*kept.values(), *(task for task in drawn if task.id not in kept)]
    encoding = sum(groups[task.level].encoding.flops for task in encoded)
    prefixes = sum(
        prefix_length(recipe, task, n // count + 1, n % count)
        * groups[task.level].pieces.prefix.duration
        for n, task in enumerate(drawn)
    )
    counted = [(n, groups[level]) for level, n in Counter(task.level for task in drawn).items()]
    sampling = sum(n * group.sampling.flops for n, group in counted)
    flops = {
        "rollouts": encoding + prefixes + sampling,
        "updates": sum(n * group.update.flops for n, group in counted),
        "decoding": sum(n * group.decoding.flops for n, group in counted),
        "evaluation": sum(
            n * video_flops(each.table, task)
            for each, n in evaluations_of(plan)
            for task in each.tasks
        ),
    }

    schedule = Schedule(hardware.gpus, sharded=recipe.model.shard and hardware.gpus > 1)
    steps = plan.steps * schedule.step(plan, lambda task: groups[task.level].pieces)
    training_hours = hardware.hours(steps + encoding / hardware.gpus)
    evaluations = schedule.evaluations(plan, lambda *video: hardware.hours(video_flops(*video)))
    evaluation_hours = sum(each.hours for each in evaluations.values())
    making = Overlap(hardware.hours(sampling + flops["decoding"]) / hardware.gpus, plan.steps)
    # With a judge of its own, test is generated only after dev's last verdict.
    overlaps = {TRAINING: making} | ({} if recipe.test_judge else evaluations)

    works = {
        "rollouts": [work for g in groups.values() for work in (g.encoding, g.sampling)],
        "updates": [optimizer_step, *(group.update for group in groups.values())],
        "decoding": [group.decoding for group in groups.values()],
        "evaluation": [work for of_table in videos.values() for work in of_table.values()],
    }
    turn_bytes = max(group.turn_bytes for group in groups.values())
    peaks = {}
    for phase, of_phase in works.items():
        held = step.state_bytes + (0 if phase == "evaluation" else turn_bytes)
        peaks[phase] = held + max(work.peak_bytes for work in of_phase)
    sizes = [groups[task.level].host_bytes for task in drawn]
    waiting = max(sum(sizes[first : first + count]) for first in range(0, len(sizes), count))
    memory, host, notes = _memory(rehearsal, peaks, recipe.judges, hardware, waiting)
    return ComputeCost(training_hours, evaluation_hours, memory, host, flops, notes, overlaps)


def project_evaluation(
    generator: PipelineGenerator,
    chosen: StepwiseSettings,
    lora: Path | None,
    tasks: Sequence[Task],
    samples: int,
    judge: JudgeSettings,
    hardware: Hardware,
) -> ComputeCost:
    loading, rank = generator.loading, largest_rank(lora) if lora else None
    settings = chosen.model_copy(update={"frames": generator.settings.frames})
    with rehearsing_evaluation(generator.model, loading, rank) as rehearsal:
        videos = _by_level(
            rehearsal.video, tasks, lambda t: settings.of_a_clip(generator.params(t))
        )

    def video_flops(task: Task) -> float:
        return videos[task.level].flops * settings.clips_of(task)

    flops = {"evaluation": samples * sum(map(video_flops, tasks))}
    schedule = Schedule(hardware.gpus, sharded=loading.shard and hardware.gpus > 1)
    hours = hardware.hours(schedule.videos([*tasks] * samples, settings, video_flops))
    peaks = {"evaluation": max(work.peak_bytes for work in videos.values())}
    memory, host, notes = _memory(rehearsal, peaks, [judge], hardware)
    return ComputeCost(0, hours, memory, host, flops, notes, {EVALUATION: Overlap(hours, 1)})


def _by_level(
    rehearse: Callable[[Task, GenerationParams], T],
    tasks: Sequence[Task],
    params: Callable[[Task], GenerationParams],
) -> dict[Level, T]:
    """One task can represent its level, because photos of any shape get about the same area."""
    by_level = {level: [task for task in tasks if task.level is level] for level in Level}
    return {level: rehearse(*largest(some, params)) for level, some in by_level.items() if some}


def _memory(
    rehearsal: Rehearsal,
    peaks: Mapping[str, int],
    judges: Sequence[JudgeSettings],
    hardware: Hardware,
    rollout_bytes: int = 0,
) -> tuple[dict[str, float], float, list[str]]:
    """Add the weights to each phase's peak. Return a GPU's GB by phase, a node's GB, and notes."""
    loading, judge_bytes, notes = rehearsal.loading, 0, []
    for judge in judges:
        if judge.is_local and not judge.has_own_device:
            judge_bytes += (size := weight_bytes(weightless_judge(judge.model)))
            notes.append(
                f"The peak includes {size / GB:.1f} GB for the weights of the local judge "
                f"{judge.model}, but not its activations."
            )
    if rehearsal.model.is_checked(loading):
        notes.append("The peak leaves out the safety checker, which uses the GPU between passes.")

    # Weights are sharded within a node, and a dry run assumes as few nodes as possible.
    nodes = math.ceil(hardware.gpus / GPUS_PER_NODE)
    shards = hardware.gpus // nodes if loading.shard else 1
    weights = rehearsal.weight_bytes(shards, GATHERED_BLOCKS)
    by_phase = {"loading": rehearsal.weight_bytes(shards, BLOCKS_IN_LOADING)}
    by_phase |= {phase: weights + peak for phase, peak in peaks.items()}
    sizes = {name: weight_bytes(part) for name, part in networks(rehearsal.family).items()}
    host = HostMemory.of(rehearsal.model, sizes, loading)
    # The rollouts come after loading, which frees the weights that have moved to a GPU.
    host = replace(host, converted=max(host.converted, host.staying + rollout_bytes // nodes))
    host_gb = host.needed(min(hardware.gpus, GPUS_PER_NODE)) / GB
    return {phase: (judge_bytes + size) / GB for phase, size in by_phase.items()}, host_gb, notes
