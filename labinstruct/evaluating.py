"""Evaluate a model or its existing videos, from the checks to the report."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from labinstruct.analysis.leaderboard import require_rankable
from labinstruct.data.folder import load_tasks
from labinstruct.data.trained_on import History, history_of
from labinstruct.distributed.launch import join_world
from labinstruct.distributed.world import World
from labinstruct.eval.evaluation import SECOND_JUDGE, Evaluation
from labinstruct.eval.generating import adopt_videos
from labinstruct.eval.judging import try_judge
from labinstruct.eval.result import EvalResult
from labinstruct.eval.routine import Survey, complete, survey
from labinstruct.eval.run import (
    EvalOptions,
    adapters_of,
    check_evaluation,
    prepare,
    tasks_to_generate,
    with_earlier_tasks,
)
from labinstruct.eval.scores import Scores
from labinstruct.eval.video_sets import VideoSet
from labinstruct.files import locked
from labinstruct.models.base import Generator
from labinstruct.models.choosing import is_hosted
from labinstruct.models.settings import (
    params_per_level,
)
from labinstruct.progress import default_logging
from labinstruct.report.html_report import write_report
from labinstruct.report.pages import REPORT, Owner, refuse_other_page
from labinstruct.reward.judges import Judge
from labinstruct.reward.judges.served import serving
from labinstruct.reward.judges.shared import open_judge


def evaluate(
    *,
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    judge: Judge | str,
    out: str | os.PathLike[str],
    lora: str | os.PathLike[str] | None = None,
    level: str | None = None,
    seed: int = 0,
    samples: int = 1,
    only_prepared: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Scores:
    """Generate, judge, score and write a report. A second call does only what is missing.

    Args:
        model: A folder, a Hub id, or a short name such as wan2.2 or seedance2.0.
        data: A data folder with first frames.
        judge: A judge object, or a name as `--judge.model` takes it.
        out: The folder for videos/, verdicts/, scores.json and report.html.
        lora: A checkpoint, an export or a .safetensors file.
        level: "L1" or "L2", to evaluate only that level.
        seed: The seed of the noise, which also depends on each task's id.
        samples: The number of videos for each task.
        only_prepared: Leave out the tasks that have no first frame yet.
        overrides: Any other flag of `labinstruct eval`, such as {"steps": 20, "judge.votes": 3}.

    Raises:
        InputError: A file or setting is wrong.
        RunStopped: The judge's spending cap was reached.
    """
    options, adapter = EvalOptions.of(judge, overrides or {}), Path(lora) if lora else None
    tasks = tasks_to_generate(Path(data), level, only_prepared, options.instructions, options.limit)
    evaluation = Evaluation(Path(out), tasks, samples=samples, shows_best_of=options.best_of)
    own_judge = None if isinstance(judge, str) else judge
    with (
        default_logging(),
        begin(str(model), adapter, Path(data), evaluation, seed, options, own_judge) as begun,
    ):
        return Scores.of(begun.finish(), evaluation.folder)


@dataclass
class Begun:
    """An evaluation that has passed its checks."""

    model: str
    lora: Path | None
    options: EvalOptions
    judge: Judge | None
    """A caller's own object. Without one, the options name the judge."""
    world: World
    generator: Generator | None
    first: Survey
    second: Survey | None

    def finish(self) -> EvalResult:
        """Do what is missing. The main rank then writes the scores and the report."""
        options, out = self.options, self.first.evaluation.folder
        has_work = self.first.pending or (self.second and self.second.pending)
        needs_gpu = not (options.device == "cpu" or is_hosted(self.model))
        with serving([*options.judges.values()] if has_work else [], out, gpus_to_leave=needs_gpu):
            if self.generator and self.first.pending:
                self._generate_and_judge(self.generator)
            self.world.close()
            self.generator = None
            gc.collect()  # a second judge, or a notebook's next call, needs the GPU's memory
            if not self.world.is_main:
                return self.first.result()
            name = "With the adapter" if self.lora else "Base model"
            title = f"{self.model} with {self.lora}" if self.lora else self.model
            result = _conclude(self.first, self.second, options, out)
        write_report(out / REPORT, title, [replace(result, name=name)])
        return replace(result, name=title)

    def _generate_and_judge(self, generator: Generator) -> None:
        options, world, first = self.options, self.world, self.first
        tasks = list({sample.task.id: sample.task for sample in first.pending}.values())
        for other in filter(None, (options.second_judge, options.planner)):
            world.broadcast(other.check)
        opening = nullcontext(self.judge) if self.judge else open_judge(options.judge, world)
        out = first.evaluation.folder
        with opening as judge, options.judge.evaluator(judge, out, world.size) as evaluator:
            if world.is_main and not first.found.judged:
                try_judge(evaluator, params_per_level(tasks, generator.params))
            complete([first], evaluator, generator, world)


@contextmanager
def begin(
    model: str,
    lora: Path | None,
    data: Path,
    evaluation: Evaluation,
    seed: int,
    options: EvalOptions,
    judge: Judge | None = None,
    locks: bool = True,
) -> Iterator[Begun]:
    """Lock the folder, and make all checks. No weights load, and no request is paid for."""
    out = evaluation.folder
    refuse_other_page(out / REPORT, Owner.EVALUATION)
    options = options.with_judges_for(data, evaluation.tasks, out)
    identity = options.judge.identity(judge)
    # The world comes first, so that a local judge finds its GPU.
    world = join_world(options.hang_timeout, options.device == "cpu")
    with _locked(out) if locks and world.is_main else nullcontext():
        generator, first = prepare(model, lora, options, identity, evaluation, data, seed, world)
        generator.require_whole(evaluation.tasks)
        if locks and world.is_main:
            for videos, _ in evaluation.by_sample.values():
                adopt_videos(generator, evaluation.tasks[0], videos)
            if adapters := adapters_of(lora, options.loading):  # `train --data.clips` reads it
                History.joined([*map(history_of, adapters)]).save_in(out)
        if first.missing_videos:
            generator.require_room()
        second = world.broadcast(partial(_survey_second, first.evaluation, first.found, options))
        begun = Begun(model, lora, options, judge, world, generator, first, second)
        del generator  # `finish` frees the model
        yield begun


def evaluate_videos(
    videos: Mapping[str, tuple[VideoSet, Evaluation]], data: Path, out: Path, options: EvalOptions
) -> list[EvalResult]:
    """Judge, score and report videos that exist, by their model's name. All share one cap."""
    identity, all_tasks = options.judge.identity(), load_tasks(data)
    are_nested = any(found.name for found, _ in videos.values())
    refuse_other_page(out / REPORT, None if are_nested else Owner.EVALUATION)
    with ExitStack() as stack:
        if are_nested:
            stack.enter_context(locked(out))
        firsts, seconds = {}, {}
        for name, (found, evaluation) in videos.items():
            stack.enter_context(_locked(evaluation.folder))
            check_evaluation(evaluation, options)
            found.refuse_others_in(evaluation, all_tasks)
            first = survey(with_earlier_tasks(evaluation, data), identity, only=evaluation.tasks)
            firsts[name] = first
            seconds[name] = _survey_second(first.evaluation, first.found, options)
        for name, (found, evaluation) in videos.items():
            if found.copy_to(evaluation):
                firsts[name] = survey(firsts[name].evaluation, identity, only=evaluation.tasks)
        require_rankable([replace(each.found, name=n, judges=[]) for n, each in firsts.items()])

        if any(each and each.pending for each in (*firsts.values(), *seconds.values())):
            stack.enter_context(serving([*options.judges.values()], out))
        if any(first.pending for first in firsts.values()):
            with options.judge.evaluator(options.judge.open(), out) as evaluator:
                complete([*firsts.values()], evaluator)
        results = []
        for name, first in firsts.items():
            results.append(replace(_conclude(first, seconds[name], options, out), name=name))
            write_report(first.evaluation.folder / REPORT, name, results[-1:])
        if are_nested:
            write_report(out / REPORT, ", ".join(firsts), results)
    return results


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    with locked(out), locked(out / "videos"), locked(out / "verdicts"):  # against `judge` too
        yield


def _survey_second(
    evaluation: Evaluation, first: EvalResult, options: EvalOptions
) -> Survey | None:
    settings = options.second_judge
    return survey(evaluation.second, settings.identity(), beside=first) if settings else None


def _conclude(first: Survey, second: Survey | None, options: EvalOptions, out: Path) -> EvalResult:
    """Ask the second judge, if there is one, and write the scores."""
    evaluation, result, scorer = first.evaluation, first.result(), None
    if first.pending:
        second = _survey_second(evaluation, result, options)
    if second and (settings := options.second_judge):
        if second.pending:
            with settings.evaluator(settings.open(), out / SECOND_JUDGE) as evaluator:
                complete([second], evaluator)
        second.evaluation.save(scorer := second.result())
    if evaluation.shows_best_of:
        result = evaluation.with_best_of(result, scorer)
    evaluation.save(result)
    return result
