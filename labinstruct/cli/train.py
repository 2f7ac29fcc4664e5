import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from labinstruct.analysis.comparison import paired
from labinstruct.cli.flags import HardwareFlags, flags_for, given, hardware_of
from labinstruct.cli.job import Job
from labinstruct.cli.own_keys import spread_own_keys
from labinstruct.cli.printing import Output, list_unjudged, print_either, print_usage
from labinstruct.errors import InputError
from labinstruct.estimate.dry_run import dry_run_training
from labinstruct.eval.evaluation import SavedScores
from labinstruct.eval.planner import PLANNER
from labinstruct.eval.reader import Reader
from labinstruct.extras import require_extra
from labinstruct.report.comparison_tables import comparison_document, overall_table
from labinstruct.report.document import Document
from labinstruct.report.run_report import before_and_after
from labinstruct.report.score_tables import scores_document
from labinstruct.runs.folder import (
    FINAL,
    SECOND_DEV,
    SECOND_JUDGE,
    TEST_JUDGE,
    RunFolder,
    reported_split,
)
from labinstruct.runs.results import reported_round
from labinstruct.train import TrainResult, train
from labinstruct.train.config import Recipe
from labinstruct.train.monitor.sweep import trial_folder, trial_keys
from labinstruct.train.recipe_file import load_recipe, recipe_text
from labinstruct.train.run import checked_plan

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
    processes: int | None = None,
    device: Literal["auto", "cpu"] | None = None,
    print_recipe: bool = False,
    json: bool = False,
    hardware: HardwareFlags,
    keys: RecipeFlags,
) -> int | Job:
    """Fine-tune a LoRA adapter. The same command resumes a run. Every recipe key is also a flag.

    Args:
        recipe: A TOML file with the run's settings, or the name of a shipped recipe, such as
            wan2.2-night. A shipped recipe finds its data in the working directory.
        out: The run's folder. It is required, except for a dry run. In a W&B sweep, each trial
            gets a folder within it.
        dry_run: Check the settings, estimate the judge's bill, and rehearse the GPUs' memory and
            hours. This loads no weights, and needs no data yet.
        smoke: Run one group on each GPU and one evaluation video. This prints the peak memory and
            the projected hours, and saves a contact sheet of the videos.
        allow_leaks: Train even if the training tasks, dev and test share material. Every result
            of the run then says so.
        processes: The number of processes to start. The default is one for each visible GPU that
            no judge takes, or 1 without a GPU.
        device: With cpu, even a real-size model runs on the CPU. It sets model.device.
        print_recipe: Print the recipe, so that you can save and edit it.
        json: Print the result as one JSON document. For a full run, that is the test scores of the
            round that dev chose.
    """
    if dry_run and smoke:
        raise InputError("--dry-run loads no weights, and --smoke does. Give one of them.")
    gpus, overrides = hardware_of(hardware, dry_run), trial_keys(spread_own_keys(given(keys)))
    if device:
        overrides["model.device"] = device
    if print_recipe:
        if overrides:
            raise InputError(
                "--print-recipe prints the recipe as it is. Leave out the other flags."
            )
        print(recipe_text(recipe), end="")
        return 0
    require_extra("train", "Training")
    out = trial_folder(out)
    settings = load_recipe(recipe, overrides)
    job = Job(processes, settings.model, out, settings.judges_by_table)
    if dry_run:
        result = dry_run_training(settings, out, allow_leaks, job.hardware(gpus))
        print_either(json, result.document, result.text)
        return 0
    if out is None:
        raise InputError("--out is missing. Name the run's folder.")
    if job.needs_launching:
        checked_plan(settings, out, allow_leaks)
        return job
    if smoke:
        return _smoke(settings, out, allow_leaks, json)
    return print_result(train(recipe, out=out, overrides=overrides, allow_leaks=allow_leaks), json)


def print_result(result: TrainResult, as_json: bool) -> int:
    """Return the exit status."""
    if not result.is_main_process:
        return 0
    run = RunFolder(result.folder)
    recipe = load_recipe(run.recipe_file, {})
    Output(json=as_json).show(_before_and_after(run, reported_round(run)))
    print_usage(recipe.judge, run.path)
    if recipe.second_judge:
        print_usage(recipe.second_judge, run.path / SECOND_JUDGE, "The second judge")
    if recipe.test_judge:
        print_usage(recipe.test_judge, run.path / TEST_JUDGE, "The test judge")
    if recipe.planner:
        print_usage(recipe.planner, run.path / PLANNER, "The planner")
    logger.info(f"Report: {run.report}")
    return list_unjudged(_unjudged(result, has_second_judge=bool(recipe.second_judge)))


def _before_and_after(run: RunFolder, round_: int) -> Document:
    results = before_and_after(run, Reader(), round_)
    before, after = results[0], results[-1]
    is_final = reported_split(run, (0, round_)) == FINAL
    title = "The test set, in the final evaluation" if is_final else "The test set"
    scores = scores_document(after, f"{title}: {after.name}")
    # Round 0 stands alone if every round has an alarm.
    if not (round_ and (change := paired(before, after))):
        return scores
    tables = [scores.tables[0], overall_table(change)]
    return replace(scores, tables=tables, notes=comparison_document(change).notes)


def _unjudged(result: TrainResult, has_second_judge: bool) -> Mapping[str, str]:
    reasons: dict[str, str] = {}
    for round_, dev in result.dev.items():
        splits = {"dev": result.dev, "test": result.test, FINAL: result.final}
        by_split = {name: of[round_].unjudged for name, of in splits.items() if round_ in of}
        if has_second_judge:
            by_split[SECOND_DEV] = SavedScores.of(dev.folder / SECOND_JUDGE).unjudged
        for split, unjudged in by_split.items():
            reasons |= {f"round {round_}, {split}, {task}": why for task, why in unjudged.items()}
    return reasons


def _smoke(recipe: Recipe, out: Path, allow_leaks: bool, as_json: bool) -> int:
    from labinstruct.estimate.smoke import smoke  # slow to import

    if (measured := smoke(recipe, out, allow_leaks)) is None:
        return 0
    print_either(as_json, measured.document, measured.text)
    print_usage(recipe.judge, out)
    return list_unjudged(measured.unjudged)
