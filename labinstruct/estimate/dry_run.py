"""A dry run estimates the judge's cost and rehearses the GPUs' work, without weights or data."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, cast

from labinstruct.caveats import texts
from labinstruct.data.folder import load_tasks, of_level, spread
from labinstruct.distributed.world import ALONE
from labinstruct.errors import InputError
from labinstruct.estimate.assumptions import Assumptions
from labinstruct.estimate.hardware import Hardware
from labinstruct.estimate.judge_load import JudgeLoad, Phase
from labinstruct.estimate.workload import Workload
from labinstruct.eval.forecast import Forecast
from labinstruct.eval.generating import resume_info_in
from labinstruct.eval.run import EvalOptions, prepare, tasks_to_generate
from labinstruct.models.choosing import is_hosted
from labinstruct.progress import printable
from labinstruct.reward.judges.served import command_of
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.runs.folder import RunFolder
from labinstruct.train.base_evaluation import check_reusable
from labinstruct.train.begun import as_begun
from labinstruct.train.config import Recipe
from labinstruct.train.plan import Plan
from labinstruct.train.recipe_file import VIDEO_TABLES

if TYPE_CHECKING:
    from labinstruct.estimate.projection import Projection
    from labinstruct.models.pipeline_generator import PipelineGenerator

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DryRun:
    document: dict[str, Any]
    """What --json prints."""
    text: str
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """Why a video that already exists cannot be judged, by its name."""


def dry_run_training(
    recipe: Recipe, out: Path | None, allow_leaks: bool, hardware: Hardware
) -> DryRun:
    from labinstruct.train.resuming import check_resumable  # it needs torch, unlike this file

    with _assuming() as assumptions:
        logger.info("Checking the recipe, the data and the model's configuration.")
        plan = plan_with(assumptions, recipe, out or assumptions.folder, allow_leaks)
        check_resumable(plan)
        if not assumptions.notes:
            check_reusable(plan)
        elif recipe.eval.reuse_base:
            assumptions.notes.append("With these assumptions, eval.reuse_base cannot be checked.")
        workload = Workload.of(plan)

        from labinstruct.estimate.projection import project_training  # slow to import

        projection, notes = _attempt(lambda: project_training(plan, hardware))
        phases = [
            Phase(workload.training.usage, _flops(projection, "rollouts", "decoding")),
            Phase(workload.evaluation.usage, _flops(projection, "evaluation")),
        ]
        load = JudgeLoad.of(plan.recipe.judge, phases, hardware)
        notes = assumptions.notes + workload.notes + notes + _notes_on_servers(recipe.judges)
        return DryRun(*_describe(workload, projection, load, notes))


def dry_run_evaluation(
    *,
    model: str,
    data: Path | None,
    out: Path | None,
    lora: Path | None,
    level: str | None,
    samples: int,
    seed: int,
    only_prepared: bool,
    options: EvalOptions,
    hardware: Hardware,
) -> DryRun:
    with _assuming() as assumptions:
        if assumed := assumptions.benchmark(data, "--data"):
            tasks = spread(of_level(assumed, level, "the benchmark"), options.limit)
        else:
            tasks = tasks_to_generate(
                data or Path(), level, only_prepared, options.instructions, options.limit
            )
        data, out = data or assumptions.folder, out or assumptions.folder
        if not is_hosted(model):
            is_begun = resume_info_in(out / "videos") is not None
            options = assumptions.negative_prompt(options, model, options, is_begun)
        options = assumptions.frozen_lora(options).keeping_prompts(out)
        judges = {name: assumptions.judge(j, data, tasks) for name, j in options.judges.items()}
        options = options.model_copy(update=judges).with_judges_for(data, tasks, out)
        judge = options.judge
        generator, evaluation = prepare(
            model, lora, options, judge.identity(), tasks, samples, seed, out, ALONE
        )
        forecast = Forecast(judge, judge.identity(), evaluation.folder)
        forecast.add_evaluation(evaluation, generator.params)

        projection = None
        notes = [*assumptions.notes, *texts(evaluation.caveats), *generator.warnings(tasks)]
        if not is_hosted(model):
            from labinstruct.estimate.projection import project_evaluation  # needs torch

            local = cast("PipelineGenerator", generator)
            projection, more = _attempt(
                lambda: project_evaluation(local, lora, evaluation, judge, hardware)
            )
            notes += more
        notes += _notes_on_servers(options.judges.values(), reach=False)
        unjudged = 1 - forecast.already_judged / forecast.videos  # the usage is only of these
        phase = Phase(forecast.usage, unjudged * _flops(projection, "evaluation"))
        load = JudgeLoad.of(judge, [phase], hardware)
        document, text = _describe(forecast, projection, load, notes)
        if second := options.second_judge:
            again = Forecast(second, second.identity(), evaluation.second.folder)
            again.add_evaluation(evaluation.second, generator.params)
            document["second_judge"], text = again.to_json(), f"{text}\nThe second judge: {again}"
        return DryRun(document, text, forecast.unreadable)


def plan_with(assumptions: Assumptions, recipe: Recipe, out: Path, allow_leaks: bool) -> Plan:
    record, loading = RunFolder(out).record(), recipe.model
    recipe, assumed = as_begun(recipe, record), assumptions.splits(recipe)
    test = assumed.get("test") or load_tasks(recipe.data.test)
    filled: dict[str, Any] = {
        table: assumptions.negative_prompt(settings, loading.path, loading, record is not None)
        for table in VIDEO_TABLES
        if (settings := getattr(recipe, table))
    }
    for table, judge in recipe.judges_by_table.items():
        filled[table] = assumptions.judge(judge, Path(recipe.data.test), test)
    recipe = recipe.model_copy(update=filled | {"model": assumptions.frozen_lora(loading)})
    return Plan.of(recipe, out, allow_leaks, assumed)


def _notes_on_servers(judges: Iterable[JudgeSettings], reach: bool = True) -> list[str]:
    """A server need not be up yet. One that is up and refuses the key is a mistake."""
    from labinstruct.llm.chat import Unreachable  # openai is slow to import

    notes = []
    for judge in judges:
        try:
            if judge.is_served:
                command_of(judge)
            elif reach:
                judge.check()
        except InputError as error:
            if not (judge.is_served or isinstance(error, Unreachable)):
                raise
            notes.append(f"Before the run: {error}")
    return notes


@contextmanager
def _assuming() -> Iterator[Assumptions]:
    with TemporaryDirectory() as scratch:
        yield Assumptions(Path(scratch))


def _attempt(project: Callable[[], "Projection"]) -> "tuple[Projection | None, list[str]]":
    """Return the projection and its notes, or a note on why there is none."""
    try:
        logger.info("Rehearsing the model without its weights. At real size, this takes minutes.")
        with warnings.catch_warnings(action="ignore"):
            projection = project()
    except Exception as error:  # a library may raise anything, and the judge's cost is still useful
        logger.debug("The rehearsal failed.", exc_info=True)
        reason = printable(f"{type(error).__name__}: {error}")[:400].rstrip(".")
        return None, [
            f"This model could not be rehearsed ({reason}). Its memory and hours are "
            "unconfirmed: measure them with train --smoke."
        ]
    return projection, list(projection.notes)


def _flops(projection: "Projection | None", *phases: str) -> float:
    return sum(projection.flops[phase] for phase in phases) if projection else 0


def _describe(
    cost: Workload | Forecast,
    projection: "Projection | None",
    load: JudgeLoad | None,
    notes: list[str],
) -> tuple[dict[str, Any], str]:
    rehearsal = projection.to_json() if projection else None
    lines = [str(part) for part in (cost, projection, load) if part]
    served = load.to_json() if load else None
    document = cost.to_json() | {"rehearsal": rehearsal, "served_judge": served, "notes": notes}
    return document, "\n".join([*lines, *map(printable, notes)])
