"""What a user asks of an evaluation, and all that can be checked before any work."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from labinstruct.caveats import Caveat
from labinstruct.data.contamination import caveats_of
from labinstruct.data.folder import load_tasks, prepared, require_inputs, spread
from labinstruct.data.leaks import Split
from labinstruct.data.task import Task
from labinstruct.data.trained_on import Seen
from labinstruct.distributed.world import World
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import MANIFEST, SECOND_JUDGE, Evaluation
from labinstruct.eval.generating import resume_info_in, video_caveats
from labinstruct.eval.instructions import with_instructions
from labinstruct.eval.judging import keeping_prompt
from labinstruct.eval.planner import Planner, PlannerSettings
from labinstruct.eval.routine import Survey, survey
from labinstruct.eval.samples import video_path
from labinstruct.eval.stepwise import StepwiseGenerator
from labinstruct.liveness import HANG_TIMEOUT, MAX_HANG_TIMEOUT
from labinstruct.models.base import Generator
from labinstruct.models.choosing import open_generator
from labinstruct.models.frozen_lora import FrozenLora
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.settings import (
    FrameCounts,
    GenerationSettings,
    LoadingSettings,
    StepwiseSettings,
)
from labinstruct.reward.judges import Identity, Judge
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.schema import fold, nest, plain_values, validate

# The other keys of a judge say how to build one, so they cannot apply to an object.
KEYS_FOR_A_JUDGE_OBJECT = ("judge.votes", "judge.concurrency", "judge.cache", "judge.moved")


class GenerateOptions(StepwiseSettings):
    """How videos are made, with the chat models that stepwise generation asks."""

    judge: JudgeSettings | None = None
    planner: PlannerSettings | None = None

    @model_validator(mode="after")
    def _a_planner_has_work(self) -> Self:
        if self.planner and not self.stepwise:
            raise ValueError("a planner has an effect only with --stepwise. Pass both, or neither.")
        return self

    @property
    def judges(self) -> dict[str, JudgeSettings]:
        return {name: table for name, table in self if isinstance(table, JudgeSettings)}

    @property
    def video(self) -> GenerationSettings:
        return GenerationSettings(**self.of_videos())

    def wrap(self, generator: Generator, judge: Identity | None, out: Path) -> Generator:
        """Make the generator stepwise, if that is asked for."""
        if not self.stepwise:
            return generator
        planner = Planner.of(self.planner, self.judge, out)
        return StepwiseGenerator.around(generator, self, planner, judge)


class EvalOptions(GenerateOptions, LoadingSettings):
    """The flags of `labinstruct eval` that are not parameters of `evaluate`."""

    judge: JudgeSettings
    second_judge: JudgeSettings | None = None
    best_of: bool = False
    instructions: Path | None = None
    allow_leaks: bool = False
    limit: int | None = Field(None, ge=1)
    hosted: Hosting = Hosting()
    hang_timeout: float = Field(HANG_TIMEOUT, ge=1, le=MAX_HANG_TIMEOUT)

    @classmethod
    def of(cls, judge: Judge | str, overrides: Mapping[str, Any]) -> Self:
        values = {fold(key): value for key, value in plain_values(overrides).items()}
        if isinstance(judge, str):
            values["judge.model"] = judge
        else:
            _check_judge_object(judge, list(values))
            values["judge.model"] = judge.identity.model
        return validate(cls, nest(FrameCounts.spelt_out(values), "settings"), "settings")

    def keeping_prompts(self, out: Path) -> Self:
        """`out` is an evaluation, or holds one for each of several models."""
        places = {"judge": "verdicts", "second_judge": f"{SECOND_JUDGE}/verdicts"}
        evaluations = [out] if (out / "verdicts").exists() else [*out.glob("*/")]
        kept = {
            name: keeping_prompt(judge, (each / places[name] for each in evaluations))
            for name, judge in self.judges.items()
            if name in places
        }
        if self.second_judge:
            kept["second_judge"] = kept["second_judge"].apart_from(self.judge)
        return self.model_copy(update=kept)

    def with_judges_for(self, data: Path, tasks: Sequence[Task], out: Path) -> Self:
        judges = self.keeping_prompts(out).judges.items()
        return self.model_copy(update={name: each.for_tasks(data, tasks) for name, each in judges})

    @property
    def loading(self) -> LoadingSettings:
        return LoadingSettings(**self.model_dump(include=set(LoadingSettings.model_fields)))


def tasks_to_generate(
    data: Path,
    level: str | None,
    only_prepared: bool,
    instructions: Path | None,
    limit: int | None = None,
) -> list[Task]:
    tasks = load_tasks(data, level)
    if only_prepared:
        tasks = prepared(tasks)
    tasks = spread(tasks, limit)
    if instructions:
        tasks = with_instructions(tasks, instructions)
    require_inputs(tasks)
    return tasks


def prepare(
    model: str,
    lora: Path | None,
    options: EvalOptions,
    judge: Identity,
    evaluation: Evaluation,
    data: Path,
    seed: int,
    world: World,
) -> tuple[Generator, Survey]:
    """Check all that can be checked before any weights load, or any request is paid for."""
    check_evaluation(evaluation, options)
    resume, tasks = resume_info_in(evaluation.videos), evaluation.tasks
    generator = open_generator(
        model, options.video, lora, options.loading, options.hosted, resume, world
    )
    generator = options.wrap(generator, judge, evaluation.folder)
    marks = world.broadcast(lambda: _checked_marks(lora, options, evaluation, data))
    evaluation = replace(evaluation, caveats=marks + video_caveats(generator, tasks))
    return generator, world.broadcast(
        lambda: survey(with_earlier_tasks(evaluation, data), judge, generator, seed, only=tasks)
    )


def adapters_of(lora: Path | None, loading: LoadingSettings) -> list[Path]:
    frozen = FrozenLora.find(loading.frozen_lora)
    return [path for path in (lora, frozen.path if frozen else None) if path]


def seen_by(lora: Path | None, loading: LoadingSettings, tasks: Split) -> tuple[Seen, list[Caveat]]:
    """Return what the adapter and the frozen LoRA know of these tasks, and their videos' marks."""
    seen = Seen.by(adapters_of(lora, loading), tasks)
    return seen, [*dict.fromkeys(caveats_of(lora) + seen.caveats)]


def _checked_marks(
    lora: Path | None, options: EvalOptions, evaluation: Evaluation, data: Path
) -> list[Caveat]:
    seen, marks = seen_by(lora, options.loading, Split(evaluation.tasks, data))
    # A folder that has videos of such a task was begun with the flag, or before the rule.
    known = (task for task in evaluation.tasks if task.id in seen.trained or task.id in seen.chose)
    is_begun = any(video_path(evaluation.videos, task).exists() for task in known)
    if not (options.allow_leaks or is_begun):
        which = f"the adapter {lora or options.frozen_lora}"
        seen.refuse(which, "Evaluate it on other tasks, such as its run's data.test.")
    return marks


def check_evaluation(evaluation: Evaluation, options: EvalOptions) -> None:
    if options.best_of and evaluation.samples < 2:
        raise InputError("--best-of chooses among a task's videos. Pass --samples 2 or more.")
    if options.best_of and not options.second_judge:
        raise InputError(
            "--best-of needs --second-judge.model, because verdicts that choose a video cannot "
            "also score it. It may name the same model, which is then asked afresh."
        )
    if options.second_judge and not options.best_of:
        raise InputError("A second judge scores the videos that --best-of chooses. Pass both.")


def with_earlier_tasks(evaluation: Evaluation, data: Path) -> Evaluation:
    """Add the tasks that the folder has scored before, so that a level does not drop the other."""
    out = evaluation.folder
    if not (out / MANIFEST).exists():
        return evaluation
    earlier, now = Evaluation.saved_in(out), {task.id: task for task in evaluation.tasks}
    scored = {task.id: task.instruction for task in earlier.tasks}
    if scored.keys() <= now.keys():
        return evaluation
    tasks = [
        now.get(task.id) or replace(task, instruction=scored[task.id])
        for task in load_tasks(data)
        if task.id in now or task.id in scored
    ]
    if not any(task.id in scored for task in tasks):
        raise InputError(f"{out} holds scores on other tasks than {data}. Choose another --out.")
    return replace(
        evaluation, tasks=tasks, caveats=[*dict.fromkeys([*evaluation.caveats, *earlier.caveats])]
    )


def _check_judge_object(judge: Judge, keys: Sequence[str]) -> None:
    if isinstance(judge, type) or not isinstance(getattr(judge, "identity", None), Identity):
        raise InputError(
            f"judge is {judge!r}, which is not a judge. Pass an object with an `identity` and an "
            "`answer` method, such as ApiJudge(...), or the name of a judge."
        )
    for key in keys:
        if key.startswith("judge.") and key not in KEYS_FOR_A_JUDGE_OBJECT:
            raise InputError(
                f"overrides has {key}, which cannot apply to a judge object. Pass the judge's "
                "name as `judge` instead, or remove that key."
            )
