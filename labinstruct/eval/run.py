"""The public `evaluate` function, and what it returns."""

import gc
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from labinstruct.data.contamination import caveats_of
from labinstruct.data.folder import load_tasks, prepared, require_inputs, spread
from labinstruct.data.task import Task
from labinstruct.distributed.launch import join_world
from labinstruct.distributed.world import World
from labinstruct.errors import InputError
from labinstruct.eval.entries import Entry
from labinstruct.eval.evaluation import MANIFEST, SECOND_JUDGE, Evaluation, generate_and_judge
from labinstruct.eval.generating import count_missing, resume_info_in, video_caveats
from labinstruct.eval.instructions import with_instructions
from labinstruct.eval.judging import (
    judge_videos,
    keeping_prompt,
    refuse_other_judges,
    tie_verdicts,
    try_judge,
)
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.eval.summary import Summary
from labinstruct.eval.video_sets import VideoSet
from labinstruct.files import locked
from labinstruct.liveness import HANG_TIMEOUT, MAX_HANG_TIMEOUT
from labinstruct.models.base import Generator
from labinstruct.models.choosing import is_hosted, open_generator
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.settings import (
    FrameCounts,
    GenerationSettings,
    LoadingSettings,
    params_per_level,
)
from labinstruct.progress import default_logging, printable
from labinstruct.report.html_report import write_report
from labinstruct.report.pages import REPORT, PageKind, PageOrigin, refuse_other_page
from labinstruct.reward.judges import Identity, Judge
from labinstruct.reward.judges.served import serving
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.judges.shared import open_judge
from labinstruct.reward.scoring import Score
from labinstruct.schema import fold, nest, plain_values, validate

logger = logging.getLogger(__name__)

# The other keys of a judge say how to build one, so they cannot apply to an object.
KEYS_FOR_A_JUDGE_OBJECT = ("judge.votes", "judge.concurrency", "judge.cache")


@dataclass(frozen=True)
class MeanScore(Score):
    """The nine metrics as means over tasks, from 0 to 100."""

    intervals: dict[str, tuple[float, float]] | None
    """Each metric's 95 % interval. This is None with fewer than five source videos."""
    judged: int
    total: int


@dataclass(frozen=True)
class Scores:
    """The scores of one evaluation, as in its scores.json. A level with no judged task is None."""

    L1: MeanScore | None
    L2: MeanScore | None
    pooled: MeanScore | None
    tasks: dict[str, Score] = field(repr=False)
    """The metrics of each judged task, from 0 to 100, by its id."""
    unjudged: dict[str, str]
    """Why a video has no verdicts, by its name. Such a video is left out of the means."""
    notes: list[str]
    """What you must know before quoting these scores."""
    contaminated: bool
    folder: Path
    best_of: "Scores | None" = None
    """The scores of each task's best video, if `best_of` was set."""

    @classmethod
    def of(cls, board: Scoreboard, folder: Path, best_of: "Scores | None" = None) -> Self:
        return cls(
            **{view: _mean_score(summary) for view, summary in board.views.items()},
            tasks={task: Score(**metrics) for task, metrics in board.judged.items()},
            unjudged=board.unjudged,
            notes=board.notes,
            contaminated=board.is_contaminated,
            folder=folder,
            best_of=best_of,
        )


def _mean_score(summary: Summary) -> MeanScore | None:
    if summary.metrics is None:
        return None
    return MeanScore(
        **summary.metrics, intervals=summary.intervals, judged=summary.judged, total=summary.total
    )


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
    data, out, adapter = Path(data), Path(out), Path(lora) if lora else None
    refuse_other_page(out / REPORT, PageOrigin(kind=PageKind.EVALUATION))
    options = EvalOptions.of(judge, overrides or {})
    tasks = tasks_to_generate(data, level, only_prepared, options.instructions, options.limit)
    options = options.with_judges_for(data, tasks, out)
    identity = options.judge.identity() if isinstance(judge, str) else _identity(judge, options)
    on_cpu = options.device == "cpu"
    with default_logging(), ExitStack() as stack:
        # The world comes first, so that a local judge finds its GPU.
        world = join_world(options.hang_timeout, on_cpu)
        if world.is_main:
            _lock(out, stack)
        generator, evaluation = prepare(
            str(model), adapter, options, identity, tasks, samples, seed, out, world
        )
        whole = world.broadcast(partial(_with_earlier_tasks, evaluation, data, identity))
        count_missing(generator, evaluation.video_folders, tasks)
        needs_gpu = not (on_cpu or is_hosted(str(model)))
        stack.enter_context(serving([*options.judges.values()], out, gpus_to_leave=needs_gpu))
        world.broadcast(partial(tie_verdicts, tasks, [*evaluation.by_sample.values()]))
        if options.second_judge:
            world.broadcast(options.second_judge.check)
        if world.is_main:
            for warning in generator.warnings(tasks):
                logger.warning(printable(warning))
        opening = open_judge(options.judge, world) if isinstance(judge, str) else nullcontext(judge)
        with opening as opened, options.judge.evaluator(opened, out, world.size) as evaluator:
            if world.is_main and not evaluation.scoreboard().judged:
                try_judge(evaluator, params_per_level(tasks, generator.params))
            generate_and_judge([evaluation], generator, evaluator, world, seed)
        world.close()
        del generator, opened, opening, evaluator
        gc.collect()  # a second judge, or a notebook's next call, needs the GPU's memory
        if not world.is_main:
            return Scores.of(whole.scoreboard(), out)
        name, title = "With the adapter" if lora else "Base model", title_of(str(model), adapter)
        entry = _conclude(whole, options, out, name, title)
    best = Scores.of(entry.best_of.board, out) if entry.best_of else None
    return Scores.of(entry.board, out, best)


def evaluate_videos(
    videos: Mapping[str, tuple[VideoSet, Evaluation]], data: Path, out: Path, options: "EvalOptions"
) -> list[Entry]:
    """Judge, score and report videos that exist, by their model's name. All share one cap."""
    identity, all_tasks, wholes = options.judge.identity(), load_tasks(data), {}
    are_nested = any(found.name for found, _ in videos.values())
    kind = PageKind.REPORT if are_nested else PageKind.EVALUATION
    refuse_other_page(out / REPORT, PageOrigin(kind=kind))
    with ExitStack() as stack:
        if are_nested:
            stack.enter_context(locked(out))
        for name, (found, evaluation) in videos.items():
            _lock(evaluation.folder, stack)
            _check_evaluation(evaluation, options)
            found.refuse_others_in(evaluation, all_tasks)
            for _, verdicts in evaluation.by_sample.values():
                refuse_other_judges(identity, evaluation.tasks, verdicts)
            wholes[name] = _with_earlier_tasks(evaluation, data, identity)
        for found, evaluation in videos.values():
            found.copy_to(evaluation)
            tie_verdicts(evaluation.tasks, [*evaluation.by_sample.values()])
        stack.enter_context(serving([*options.judges.values()], out))
        with options.judge.evaluator(options.judge.open(), out) as evaluator:
            for _, evaluation in videos.values():
                for folders in evaluation.by_sample.values():
                    judge_videos(evaluator, evaluation.tasks, *folders)
        entries = [_conclude(whole, options, out, name, name) for name, whole in wholes.items()]
        if are_nested:
            write_report(out / REPORT, ", ".join(wholes), entries)
    return entries


def _lock(out: Path, stack: ExitStack) -> None:
    for folder in (out, out / "videos", out / "verdicts"):  # against `generate` and `judge` too
        stack.enter_context(locked(folder))


def _conclude(
    evaluation: Evaluation, options: "EvalOptions", out: Path, name: str, title: str
) -> Entry:
    """Ask the second judge, if there is one, and write the scores and the report."""
    if settings := options.second_judge:
        second = evaluation.second
        with settings.evaluator(settings.open(), out / SECOND_JUDGE) as evaluator:
            for videos, verdicts in second.by_sample.values():
                judge_videos(evaluator, second.tasks, videos, verdicts)
        second.save(second.scoreboard())
    entry = Entry.of(name, evaluation)
    evaluation.save(entry.board)
    write_report(evaluation.folder / REPORT, title, [entry])
    return entry


class EvalOptions(GenerationSettings, LoadingSettings):
    """The flags of `labinstruct eval` that are not parameters of `evaluate`."""

    judge: JudgeSettings
    second_judge: JudgeSettings | None = None
    best_of: bool = False
    instructions: Path | None = None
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
        }
        return self.model_copy(update=kept)

    def with_judges_for(self, data: Path, tasks: Sequence[Task], out: Path) -> Self:
        judges = self.keeping_prompts(out).judges.items()
        return self.model_copy(update={name: each.for_tasks(data, tasks) for name, each in judges})

    @property
    def judges(self) -> dict[str, JudgeSettings]:
        return {name: table for name, table in self if isinstance(table, JudgeSettings)}

    @property
    def video(self) -> GenerationSettings:
        return GenerationSettings(**self.of_videos())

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
    tasks: Sequence[Task],
    samples: int,
    seed: int,
    out: Path,
    world: World,
) -> tuple[Generator, Evaluation]:
    """Check all that can be checked before any weights load, or any request is paid for."""
    evaluation = Evaluation(out, tasks, samples=samples, shows_best_of=options.best_of)
    _check_evaluation(evaluation, options)
    resume = resume_info_in(evaluation.videos)
    generator = open_generator(
        model, options.video, lora, options.loading, options.hosted, resume, world
    )
    evaluation.refuse_other_origins(generator, judge, seed)
    caveats = caveats_of(lora) + video_caveats(generator, tasks)
    return generator, replace(evaluation, caveats=caveats)


def _check_evaluation(evaluation: Evaluation, options: EvalOptions) -> None:
    if (evaluation.folder / "run.json").exists():
        raise InputError(f"{evaluation.folder} is a training run. Choose another --out.")
    if options.best_of and evaluation.samples < 2:
        raise InputError("--best-of chooses among a task's videos. Pass --samples 2 or more.")
    if options.second_judge:
        if not options.best_of:
            raise InputError("A second judge scores the videos that --best-of chooses. Pass both.")
        second_judge = options.second_judge.identity()
        for _, verdicts in evaluation.second.by_sample.values():
            refuse_other_judges(second_judge, evaluation.tasks, verdicts)


def _with_earlier_tasks(evaluation: Evaluation, data: Path, judge: Identity) -> Evaluation:
    """Add the tasks that the folder has scored before, so that a level does not drop the other."""
    out = evaluation.folder
    if not (out / MANIFEST).exists():
        return evaluation
    earlier, now = Evaluation.saved_in(out), {task.id for task in evaluation.tasks}
    scored = {task.id for task in earlier.tasks}
    given = {task.id: task.instruction for task in (*earlier.tasks, *evaluation.tasks)}
    tasks = [replace(t, instruction=given[t.id]) for t in load_tasks(data) if t.id in given]
    if not any(task.id in scored for task in tasks):
        raise InputError(f"{out} holds scores on other tasks than {data}. Choose another --out.")
    if len(tasks) == len(now):
        return evaluation
    for _, verdicts in evaluation.by_sample.values():
        refuse_other_judges(judge, tasks, verdicts)
    return replace(
        evaluation, tasks=tasks, caveats=[*dict.fromkeys([*evaluation.caveats, *earlier.caveats])]
    )


def title_of(model: str, lora: Path | None) -> str:
    return f"{model} with {lora}" if lora else model


def _identity(judge: Judge, options: EvalOptions) -> Identity:
    return judge.identity.model_copy(update={"votes": options.judge.votes})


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
