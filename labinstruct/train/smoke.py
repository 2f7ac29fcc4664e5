"""One step and one evaluation video on the real weights, to measure a run before paying for it."""

import resource
import sys
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from labinstruct.errors import RunStopped
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.generating import generate_videos
from labinstruct.eval.judging import try_out
from labinstruct.models.stock import StockGenerator
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import Judge
from labinstruct.reward.judges.settings import CACHE
from labinstruct.train.curriculum import Curriculum
from labinstruct.train.learner import Learner
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.ranks import Ranks
from labinstruct.train.rollout import GroupResult, Rollouts
from labinstruct.train.run_folder import RunFolder

BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Smoke:
    folder: Path
    step_seconds: float
    video_seconds: float
    training_hours: float
    evaluation_hours: float
    peak_gpu_gb: float | None
    peak_host_gb: float
    unjudged: dict[str, str]
    """The reason, by video or group."""

    @property
    def hours(self) -> float:
        return self.training_hours + self.evaluation_hours

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"folder": str(self.folder), "projected_hours": self.hours}

    def __str__(self) -> str:
        gpu = f"{self.peak_gpu_gb:.1f} GB on the GPU, " if self.peak_gpu_gb else ""
        lines = [
            f"One step took {self.step_seconds:,.1f} s, and one evaluation video "
            f"{self.video_seconds:,.1f} s.",
            f"Peak memory of a process: {gpu}{self.peak_host_gb:.1f} GB on the host.",
            f"Projected: {self.hours:,.2f} hours, of which {self.evaluation_hours:,.2f} are "
            "evaluation.",
            f"The videos are in {self.folder}. No weights were saved.",
        ]
        return "\n".join(lines)


def smoke(plan: Plan, judge: Judge, ranks: Ranks) -> Smoke:
    """It spends from the run's cap, but has its own folder and cache, so each is timed afresh."""
    run = plan.folder.path
    folders = (run / f"smoke-{number}" for number in count(1))
    folder = ranks.from_main(lambda: next(path for path in folders if not path.exists()))
    plan = replace(plan, folder=RunFolder(folder))
    settings = plan.recipe.judge.model_copy(update={"cache": str(folder / CACHE)})
    with settings.evaluator(judge, run, ranks.count) as evaluator:
        ranks.from_main(lambda: try_out(evaluator, plan.shots()))
        policy = Policy.load(plan, ranks)
        step_seconds, unjudged = _step(plan, policy, evaluator, ranks)
        making, judging, failures = ranks.from_main(lambda: _longest_video(plan, policy, evaluator))

    frames = list(map(plan.recipe.eval.frames_of, plan.held_out_tasks))
    videos = sum(frames) / max(frames) * plan.recipe.eval.samples  # of the longest's length
    # Judging overlaps generation, so the slower of the two sets the pace.
    round_seconds = videos / ranks.count * max(making, judging / settings.concurrency)
    gpu, host = map(max, zip(*ranks.gather([_peak_gb(ranks.device)]), strict=True))
    return Smoke(
        folder=folder,
        step_seconds=step_seconds,
        video_seconds=making,
        training_hours=plan.steps * step_seconds / 3600,
        evaluation_hours=(plan.recipe.train.rounds + 1) * round_seconds / 3600,
        peak_gpu_gb=gpu or None,
        peak_host_gb=host,
        unjudged=unjudged | failures,
    )


def _step(
    plan: Plan, policy: Policy, evaluator: Evaluator, ranks: Ranks
) -> tuple[float, dict[str, str]]:
    """Its seconds, and why any rollout went unjudged."""
    rollouts = Rollouts(plan, policy, ranks, evaluator)
    learner = Learner(policy.lora, policy.objective, plan.recipe.train, ranks)
    tasks = Curriculum(plan).draw(1)
    longest = max(plan.training_tasks, key=plan.recipe.rollout.frames_of)
    if longest.level not in {task.level for task in tasks}:
        tasks[0] = longest  # it sets the peak of memory

    ranks.wait()
    started = perf_counter()
    groups = rollouts.of_step(1, 1, tasks)
    results = rollouts.results(groups)
    if not any(result.rewards for result in results):
        raise RunStopped(f"No rollout has verdicts. The first reason: {results[0].failures[0]}.")
    learner.learn(groups, [_with_signal(result) for result in results])
    return perf_counter() - started, {
        f"{len(r.failures)} of group {r.slot}": r.failures[0] for r in results if r.failures
    }


def _with_signal(result: GroupResult) -> GroupResult:
    """A group that ties would skip the backward pass, and with it most of the memory."""
    if result.has_signal:
        return result
    return replace(result, advantages=[None if a is None else 1.0 for a in result.advantages])


def _longest_video(
    plan: Plan, policy: Policy, evaluator: Evaluator
) -> tuple[float, float, dict[str, str]]:
    """The seconds to make it and to judge it, and why it went unjudged, if it did."""
    recipe = plan.recipe
    task = max(plan.held_out_tasks, key=recipe.eval.frames_of)
    evaluation = Evaluation(plan.folder.path / "eval", [task])
    generator = StockGenerator(
        plan.model, recipe.eval, "smoke", lambda: policy.family, recipe.model
    )
    started = perf_counter()
    list(generate_videos(generator, [task], evaluation.videos, recipe.eval.seed))
    made = perf_counter()
    evaluation.judge_the_unjudged(evaluator)
    return made - started, perf_counter() - made, evaluation.scoreboard().unjudged


def _peak_gb(device: torch.device) -> tuple[float, float]:
    gpu = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_PER_RSS_UNIT
    return gpu / 1e9, host / 1e9
