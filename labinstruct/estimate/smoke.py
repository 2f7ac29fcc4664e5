"""A smoke run measures one group on each GPU and one video of each evaluation, on real weights."""

import math
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count, cycle, islice
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch

from labinstruct.data.task import Task
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import RunStopped
from labinstruct.estimate import Printout
from labinstruct.estimate.compute_cost import GB, ComputeCost
from labinstruct.estimate.contact_sheet import write_contact_sheet
from labinstruct.estimate.schedule import GroupPieces, Piece, Schedule
from labinstruct.estimate.workload import briefs_of_run
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.generating import VideoFolder, generate_videos
from labinstruct.eval.judging import try_judge
from labinstruct.eval.routine import complete, survey
from labinstruct.eval.stepwise import planned_segments
from labinstruct.files import locked
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import Judge
from labinstruct.reward.judges.served import serving
from labinstruct.reward.judges.settings import CACHE
from labinstruct.reward.judges.shared import open_judge
from labinstruct.runs.folder import TEST_JUDGE, RunFolder
from labinstruct.train.branching import Branching, prefix_length
from labinstruct.train.config import Recipe
from labinstruct.train.plan import EvaluationPlan, Plan
from labinstruct.train.policy import Policy
from labinstruct.train.preflight import preflight
from labinstruct.train.references import References
from labinstruct.train.rollout import Rollouts
from labinstruct.train.run import checked_plan
from labinstruct.train.update import Advantages, Updater, has_signal

BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
CONTACT_SHEET = "contact-sheet.png"


class GroupTimes(NamedTuple):
    """The seconds that each part of a step took on the slowest GPU, and why any video failed."""

    rollouts: float
    judge: float
    update: float
    unjudged: dict[str, str]
    prefix: float = 0
    """One segment of a prefix."""


class VideoTimes(NamedTuple):
    """The seconds that one evaluation video took, and the reason if it is unjudged."""

    making: float
    judging: float
    unjudged: dict[str, str]


def smoke(recipe: Recipe, out: Path, allow_leaks: bool) -> Printout | None:
    """Return the measurements on the main process, and None on the others."""
    plan = checked_plan(recipe, out, allow_leaks)
    recipe, on_cpu = plan.recipe, recipe.model.device == "cpu"
    world = TorchWorld.join(recipe.train.hang_timeout, on_cpu)
    with (
        locked(plan.folder.path) if world.is_main else nullcontext(),
        serving(recipe.judges, plan.folder.path, gpus_to_leave=not on_cpu),
    ):
        # A local second judge takes memory, so it is loaded although nothing is asked of it.
        second = recipe.second_judge.open() if recipe.second_judge and world.is_main else None
        with open_judge(recipe.judge, world) as judge, _tried_test_judge(plan, world):
            measured = _measure(plan, judge, world)
    del second
    world.close()
    return measured if world.is_main else None


@contextmanager
def _tried_test_judge(plan: Plan, world: TorchWorld) -> Iterator[None]:
    """A local one stays loaded, because it takes memory."""
    if (settings := plan.recipe.test_judge) is None:
        yield
        return
    with open_judge(settings, world) as judge:
        with settings.evaluator(judge, plan.folder.path / TEST_JUDGE, world.size) as evaluator:
            world.broadcast(lambda: try_judge(evaluator, plan.example_videos(settings)))
        yield


def _measure(plan: Plan, judge: Judge, world: TorchWorld) -> Printout:
    """Requests count towards the run's cap. The cache is new, so that the judge is really timed."""
    recipe, run = plan.recipe, plan.folder.path
    folders = (run / f"smoke-{number}" for number in count(1))
    folder = world.broadcast(lambda: next(path for path in folders if not path.exists()))
    plan, cache = replace(plan, folder=RunFolder(folder)), {"cache": str(folder / CACHE)}
    if planner := plan.planner:
        planner = replace(planner, settings=planner.settings.model_copy(update=cache))
        plan = replace(plan, planner=planner)
    with recipe.judge.model_copy(update=cache).evaluator(judge, run, world.size) as evaluator:
        world.broadcast(lambda: try_judge(evaluator, plan.example_videos(recipe.judge)))
        planning = _planning_seconds(plan, evaluator, world)
        policy = Policy.load(plan, world)
        preflight(plan, policy, world)
        measure_step = _one_clip_each if recipe.is_supervised else _one_group_each
        group = measure_step(plan, policy, evaluator, world)
        videos = {
            each.table: _longest_video(plan, each, policy, evaluator, world)
            for each in plan.evaluation_plans
        }
    if world.is_main:
        write_contact_sheet(folder / CONTACT_SHEET, folder)
    return _describe(plan, group, videos, _project(plan, group, videos, world), planning / 3600)


def _planning_seconds(plan: Plan, evaluator: Evaluator, world: TorchWorld) -> float:
    """Make the plans that the smoke run needs, and project the time of all the run's plans."""
    if not (planner := plan.planner):
        return 0
    needed, slowest = [([_longest_task(p)], p.settings) for p in plan.evaluation_plans], 0.0
    for tasks, settings in [*needed, (_longest_tasks(plan, world), plan.recipe.rollout)]:
        started = perf_counter()
        planned_segments(tasks, plan.model, settings, planner, evaluator, world)
        slowest = max(slowest, perf_counter() - started)
    at_once = world.size * planner.settings.concurrency
    return slowest * math.ceil(len(briefs_of_run(plan)) / at_once)


def _project(
    plan: Plan, group: GroupTimes, videos: dict[str, VideoTimes], world: TorchWorld
) -> ComputeCost:
    """`videos` has the times by the recipe's table."""
    schedule, by_table = Schedule(world.size, world.is_sharded), {}
    step_seconds = schedule.step(plan, _pieces(plan, group)) + group.judge
    for each in plan.evaluation_plans:
        # Judging overlaps generation, so the slower of the two sets the pace.
        video = videos[each.table]
        pace = max(video.making, video.judging / plan.recipe.judge.concurrency)
        by_table[each.table] = _by_frames(pace / 3600, each.tasks, each.settings.frames_of)
    evaluations = schedule.evaluations(plan, lambda table, task: by_table[table](task))
    evaluation_hours = sum(each.hours for each in evaluations.values())
    gpu, host = map(max, zip(*world.gather([_peak_gb(world.device)]), strict=True))
    return ComputeCost(plan.steps * step_seconds / 3600, evaluation_hours, {"all": gpu}, host)


def _describe(
    plan: Plan, group: GroupTimes, videos: dict[str, VideoTimes], cost: ComputeCost, planning: float
) -> Printout:
    folder, group_seconds = plan.folder.path, group.rollouts + group.judge + group.update
    step_seconds, hours = cost.training_hours * 3600 / plan.steps, cost.wall_hours + planning
    video, final = videos["eval"].making, videos["final_eval"].making if plan.final else None
    unjudged = dict(group.unjudged)
    for times in videos.values():
        unjudged |= times.unjudged
    document = {
        "folder": str(folder),
        "contact_sheet": str(folder / CONTACT_SHEET),
        "group_seconds": group_seconds,
        "step_seconds": step_seconds,
        "video_seconds": video,
        "final_video_seconds": final,
        "training_hours": cost.training_hours,
        "evaluation_hours": cost.evaluation_hours,
        "planning_hours": planning,
        "projected_hours": hours,
        "peak_gpu_gb": cost.peak_gb or None,
        "peak_host_gb": cost.host_gb,
        "unjudged": unjudged,
    }
    of_final = f" A video of the final evaluation took {final:,.1f} s." if final else ""
    on_gpu = f"{cost.peak_gb:.1f} GB on the GPU, " if cost.peak_gb else ""
    lines = [
        f"One group took {group_seconds:,.1f} s, and one evaluation video {video:,.1f} s."
        + of_final,
        f"Peak memory of a process: {on_gpu}{cost.host_gb:.1f} GB on the host.",
        f"Projected: {step_seconds:,.1f} s a step, and {hours:,.2f} hours in all, "
        f"of which {cost.evaluation_hours:,.2f} are evaluation.",
        f"Look at {folder / CONTACT_SHEET}: the rollouts must show a bench as clearly as the "
        "evaluation video does. No weights were saved.",
    ]
    return Printout(document, lines, unjudged)


def _one_group_each(
    plan: Plan, policy: Policy, evaluator: Evaluator, world: TorchWorld
) -> GroupTimes:
    """Time a group of the longest videos, which need the most memory."""
    tasks, updater = _longest_tasks(plan, world), _in_one_update(plan, policy, world)
    # In this step, the first group branches at its last segment, where any drift shows most.
    depth = plan.recipe.rollout.segments_of(tasks[0]) - 1
    step = next(n for n in count(1) if prefix_length(plan.recipe, tasks[0], n, 0) == depth)

    begun = perf_counter()
    branches, lost = Branching(plan, policy, world, evaluator).branch(step, tasks)
    rollouts = Rollouts(plan, policy, world, 1, branches, evaluator, round=1, lost=lost)
    started = perf_counter()
    rollouts.sample()
    world.barrier()
    sampled = perf_counter()
    rewards = rollouts.rewards()
    if all(total is None for group in rewards for total in group.totals):
        raise RunStopped(f"No rollout got a reward. The first reason: {rewards[0].failures[0]}.")
    rewarded = perf_counter()
    updater.update(1, rollouts, [_with_signal(group.advantages) for group in rewards])
    failed = {f"{len(g.failures)} of group {g.slot}": g.failures[0] for g in rewards if g.failures}
    updating, prefix = perf_counter() - rewarded, (started - begun) / max(1, depth)
    return GroupTimes(sampled - started, rewarded - sampled, updating, failed, prefix)


def _one_clip_each(
    plan: Plan, policy: Policy, evaluator: Evaluator, world: TorchWorld
) -> GroupTimes:
    clips = References(plan, policy, world, 1, _longest_tasks(plan, world))
    started = perf_counter()
    weights = clips.encode()
    encoded = perf_counter()
    _in_one_update(plan, policy, world).update(1, clips, weights)
    return GroupTimes(encoded - started, 0, perf_counter() - encoded, {})


def _longest_tasks(plan: Plan, world: TorchWorld) -> list[Task]:
    frames = plan.recipe.rollout.frames_of
    most = max(map(frames, plan.training_tasks))
    longest = [task for task in plan.training_tasks if frames(task) == most]
    return list(islice(cycle(longest), world.size))


def _longest_task(planned: EvaluationPlan) -> Task:
    return max(planned.tasks, key=planned.settings.frames_of)


def _in_one_update(plan: Plan, policy: Policy, world: TorchWorld) -> Updater:
    settings = plan.recipe.train.model_copy(update={"updates_per_step": 1})
    return Updater(policy.lora, policy.objective, settings, world)


def _pieces(plan: Plan, longest: GroupTimes) -> Callable[[Task], GroupPieces]:
    """Divide the measured times evenly among a group's batches."""
    settings = plan.recipe.rollout
    count = 1 if plan.recipe.is_supervised else math.ceil(settings.group_size / settings.batch_size)
    sampling = _by_frames(longest.rollouts / count, plan.training_tasks, settings.clip_frames)
    update = _by_frames(longest.update / count, plan.training_tasks, settings.clip_frames)

    def pieces(task: Task) -> GroupPieces:
        batches, examples = [Piece(sampling(task))] * count, [Piece(update(task))] * count
        return GroupPieces(Piece(0), batches, examples, Piece(longest.prefix))

    return pieces


def _by_frames(
    of_longest: float, tasks: Sequence[Task], frames: Callable[[Task], int]
) -> Callable[[Task], float]:
    """Scale a time by the frames. Attention is quadratic, so this overestimates shorter videos."""
    most = max(map(frames, tasks))
    return lambda task: of_longest * frames(task) / most


def _with_signal(advantages: Advantages) -> Advantages:
    """A group that ties would skip the backward pass, and with it most of the memory."""
    if has_signal(advantages):
        return advantages
    return [None if advantage is None else 1.0 for advantage in advantages]


def _longest_video(
    plan: Plan, planned: EvaluationPlan, policy: Policy, evaluator: Evaluator, world: TorchWorld
) -> VideoTimes:
    task = _longest_task(planned)
    evaluation = Evaluation(plan.folder.path / planned.table, [task])
    generator = PipelineGenerator(
        plan.model, planned.settings, "smoke", lambda: policy.family, plan.loading
    )
    started = perf_counter()
    folder = VideoFolder(evaluation.videos, [task], planned.settings.seed, lambda _: None)
    generate_videos(plan.wrap(generator, planned), [folder], world, evaluator)
    world.barrier()
    made = perf_counter()
    world.broadcast(lambda: complete([survey(evaluation, evaluator.identity)], evaluator))
    return VideoTimes(made - started, perf_counter() - made, evaluation.read().unjudged)


def _peak_gb(device: torch.device) -> tuple[float, float]:
    gpu = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_PER_RSS_UNIT
    return gpu / GB, host / GB
