"""A dry run estimates the judge's cost and rehearses the GPUs' work, without weights or data."""

import logging
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from labinstruct.caveats import printed
from labinstruct.data.folder import of_level, spread
from labinstruct.distributed.world import ALONE
from labinstruct.errors import InputError
from labinstruct.estimate import Printout
from labinstruct.estimate.assumptions import assuming
from labinstruct.estimate.compute_cost import ComputeCost, Hardware, describe_rehearsal
from labinstruct.estimate.judge_cost import (
    LEFT_OUT,
    JudgeCost,
    add_plans,
    briefs_of,
    describe_judging,
)
from labinstruct.estimate.served_judge import describe_hours
from labinstruct.estimate.workload import briefs_of_run, describe_workload, judge_costs
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.generating import resume_info_in
from labinstruct.eval.run import EvalOptions, prepare, tasks_to_generate
from labinstruct.eval.samples import video_path
from labinstruct.eval.stepwise import StepwiseGenerator
from labinstruct.models.choosing import is_hosted
from labinstruct.progress import printable
from labinstruct.reward.judges.served import command_of
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.train.base_evaluation import check_reusable
from labinstruct.train.config import Recipe

if TYPE_CHECKING:
    from labinstruct.models.pipeline_generator import PipelineGenerator

logger = logging.getLogger(__name__)


def dry_run_training(
    recipe: Recipe, out: Path | None, allow_leaks: bool, hardware: Hardware
) -> Printout:
    from labinstruct.estimate.projection import project_training  # needs torch
    from labinstruct.train.resuming import check_resumable
    from labinstruct.train.stopping import check_settings

    with assuming() as assumptions:
        logger.info("Checking the recipe, the data and the model's configuration.")
        plan = assumptions.plan(recipe, out or assumptions.folder, allow_leaks)
        check_resumable(plan)
        overruled = [finding.reason for finding in check_settings(plan)]
        if not assumptions.notes:
            check_reusable(plan)
        elif recipe.eval.reuse_base:
            assumptions.notes.append("With these assumptions, eval.reuse_base cannot be checked.")
        on_servers = _notes_on_servers(recipe.judges)

        costs, notes = judge_costs(plan), [*assumptions.notes, LEFT_OUT]
        stepwise, planning = add_plans(costs["judge"], plan.planner, briefs_of_run(plan))
        for table, cost in costs.items():
            notes += cost.notes_on_cap(table, is_whole_job=True)
        if plan.folder.latest.exists():
            notes.append("These numbers include the steps that the run has already taken.")
        if recipe.eval.reuse_base:
            notes.append("The videos that eval.reuse_base provides are not included.")

        compute, on_rehearsal = _rehearse(lambda: project_training(plan, hardware))
        notes += plan.clips.describe() if plan.clips else []
        notes += [*plan.notes, *overruled, *on_rehearsal, *on_servers]
        figures = describe_workload(plan, costs) + stepwise + describe_rehearsal(compute, hardware)
        figures += Printout({"notes": notes}, notes)
        return figures + describe_hours(costs | planning, compute, hardware)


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
) -> Printout:
    with assuming() as assumptions:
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
        evaluation = Evaluation(out, tasks, samples=samples, shows_best_of=options.best_of)
        generator, found = prepare(
            model, lora, options, judge.identity(), evaluation, data, seed, ALONE
        )
        if not assumed:
            generator.require_whole(tasks)
        evaluation = replace(found.evaluation, tasks=tasks)
        cost, second = JudgeCost(judge, evaluation.folder), None
        cost.add_evaluation(evaluation, generator.params)
        if options.second_judge:
            second = JudgeCost(options.second_judge, evaluation.second.folder)
            second.add_evaluation(evaluation.second, generator.params)

        inner, planner, briefs = generator, None, []
        if isinstance(generator, StepwiseGenerator):
            inner, planner, settings = generator.inner, generator.planner, generator.settings
            folders = [videos for videos, _ in evaluation.by_sample.values()]
            missing = [t for each in folders for t in tasks if not video_path(each, t).exists()]
            for task in missing:
                cost.add_picks(task, generator.params(task), settings)
            briefs = briefs_of((task, settings) for task in missing)
        stepwise, planning = add_plans(cost, planner, briefs)

        compute = None
        notes = [*assumptions.notes, *printed(evaluation.caveats)]
        if not is_hosted(model):
            from labinstruct.estimate.projection import project_evaluation  # needs torch

            local = cast("PipelineGenerator", inner)
            compute, on_rehearsal = _rehearse(
                lambda: project_evaluation(local, options, lora, tasks, samples, judge, hardware)
            )
            notes += on_rehearsal
        notes += _notes_on_servers(options.judges.values(), reach=False)
        figures = describe_judging(cost, second) + stepwise + describe_rehearsal(compute, hardware)
        figures += Printout({"notes": notes}, notes)
        costs = {"judge": cost} | ({"second_judge": second} if second else {})
        return figures + describe_hours(costs | planning, compute, hardware)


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


def _rehearse(project: Callable[[], ComputeCost]) -> tuple[ComputeCost | None, list[str]]:
    """Return the figures and their notes, or a note on why there are none."""
    try:
        logger.info("Rehearsing the model without its weights. At real size, this takes minutes.")
        with warnings.catch_warnings(action="ignore"):
            cost = project()
    except Exception as error:  # a library may raise anything, and the judge's cost is still useful
        logger.debug("The rehearsal failed.", exc_info=True)
        reason = printable(f"{type(error).__name__}: {error}")[:400].rstrip(".")
        return None, [
            f"This model could not be rehearsed ({reason}). Its memory and hours are "
            "unconfirmed: measure them with train --smoke."
        ]
    return cost, list(cost.notes)
