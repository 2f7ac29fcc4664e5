import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from labinstruct.cli.flags import flags_for, given
from labinstruct.cli.model_flags import HardwareFlags, hardware_of
from labinstruct.cli.printing import Output, list_unjudged, print_either, print_usage
from labinstruct.errors import InputError
from labinstruct.eval.analysis.comparison import Comparison, can_be_paired
from labinstruct.eval.entries import Reader
from labinstruct.eval.report.document import Document
from labinstruct.eval.report.score_tables import scores_document
from labinstruct.extras import require_extra
from labinstruct.reward.judges import Judge
from labinstruct.runs.folder import RunFolder
from labinstruct.runs.report import before_and_after
from labinstruct.train.config import Recipe
from labinstruct.train.plan import Plan
from labinstruct.train.planning.assumptions import Assumptions
from labinstruct.train.planning.dry_run import plan_with, rehearsed_training
from labinstruct.train.planning.hardware import Hardware
from labinstruct.train.planning.workload import Workload
from labinstruct.train.recipe_file import load_recipe
from labinstruct.train.second_opinion import SECOND, SECOND_DEV, second_evaluation

logger = logging.getLogger(__name__)

RecipeFlags: Any = flags_for(Recipe)


def run(
    recipe: Path,
    /,
    *,
    out: Path | None = None,
    dry_run: bool = False,
    smoke: bool = False,
    allow_leaks: bool = False,
    json: bool = False,
    hardware: HardwareFlags,
    keys: RecipeFlags,
) -> int:
    """Fine-tune a LoRA adapter. Run again, it resumes. Any key of the recipe is also a flag.

    Args:
        recipe: A TOML file.
        out: The run's folder. Only a dry run does without.
        dry_run: Check everything, estimate the judge's bill, and rehearse the GPUs' memory and
            hours. Loads no weights, and needs no data yet.
        smoke: Run one group on each GPU and one evaluation video. Prints peak memory and projected
            hours, and leaves a contact sheet.
        allow_leaks: Train although held-out tasks leak into the training set. Every result of the
            run is then marked as contaminated.
        json: Print the last round's test scores, or those figures, as one JSON document.
    """
    if dry_run and smoke:
        raise InputError("--dry-run loads no weights, and --smoke does. Give one of them.")
    gpus = hardware_of(hardware, dry_run)
    require_extra("train", "Training")
    settings = load_recipe(recipe, given(keys))
    if dry_run:
        with TemporaryDirectory() as scratch:
            assumptions = Assumptions(Path(scratch))
            plan = plan_with(assumptions, settings, out or Path(scratch), allow_leaks)
            return _dry_run(plan, gpus, assumptions.notes, json)
    if out is None:
        raise InputError("--out is missing. Name the run's folder.")
    plan = Plan.of(settings, out, allow_leaks)
    return _smoke(plan, json) if smoke else train_and_print(plan, json)


def train_and_print(plan: Plan, as_json: bool) -> int:
    from labinstruct.distributed.torch_world import TorchWorld
    from labinstruct.train.launch import train

    recipe = plan.recipe
    world = TorchWorld.join(recipe.train.hang_timeout)  # first, so that a local judge finds its GPU
    train(plan, recipe.judge.open(), world, _second_judge(recipe, world.is_main))
    world.close()
    if not world.is_main:
        return 0

    Output(json=as_json).show(_outcome(plan.folder))
    print_usage(recipe.judge, plan.folder.path)
    if recipe.second_judge:
        print_usage(recipe.second_judge, plan.folder.path / SECOND, "The second judge")
    logger.info(f"Report: {plan.folder.report}")
    return list_unjudged(_unjudged(plan))


def _second_judge(recipe: Recipe, is_main: bool) -> Judge | None:
    return recipe.second_judge.open() if recipe.second_judge and is_main else None


def _unjudged(plan: Plan) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for round_ in range(plan.recipe.train.rounds + 1):
        evaluations = {split: plan.evaluation(round_, split) for split in plan.held_out}
        if plan.recipe.second_judge:
            evaluations[SECOND_DEV] = second_evaluation(plan, round_)
        for split, evaluation in evaluations.items():
            unjudged = evaluation.scoreboard().unjudged
            reasons |= {f"round {round_}, {split}, {task}": why for task, why in unjudged.items()}
    return reasons


def _dry_run(plan: Plan, gpus: Hardware, assumed: list[str], as_json: bool) -> int:
    judge, second = plan.recipe.judge.identity(), plan.recipe.second_judge
    plan.folder.check(plan.recipe, plan.inputs_with(judge))
    workload = Workload.of(plan, judge, second.identity() if second else None)
    rehearsed, notes = rehearsed_training(plan, gpus), assumed + workload.notes
    print_either(as_json, *rehearsed.beside(workload, notes))
    # Last, so that the figures come even before a judge is started.
    for settings in filter(None, (plan.recipe.judge, second)):
        settings.check()
    return 0


def _smoke(plan: Plan, as_json: bool) -> int:
    from labinstruct.distributed.torch_world import TorchWorld
    from labinstruct.train.planning.smoke import smoke

    world = TorchWorld.join(plan.recipe.train.hang_timeout)
    second = _second_judge(plan.recipe, world.is_main)  # a local one takes memory
    measured = smoke(plan, plan.recipe.judge.open(), world)
    del second
    world.close()
    if not world.is_main:
        return 0
    print_either(as_json, measured.to_json(), str(measured))
    print_usage(plan.recipe.judge, plan.folder.path)
    return list_unjudged(measured.unjudged)


def _outcome(run: RunFolder) -> Document:
    before, after = before_and_after(run, Reader())
    scores = scores_document(after.board, f"The test set: {after.name}")
    if not can_be_paired(before, after):
        return scores
    change = Comparison(before, after)
    return replace(scores, tables=[scores.tables[0], change.overall_table()], notes=change.notes)
