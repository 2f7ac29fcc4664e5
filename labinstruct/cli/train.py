from dataclasses import replace
from pathlib import Path
from typing import Any

from labinstruct.cli.flags import flags_for, given, open_judge
from labinstruct.cli.printing import Output, list_unjudged, print_usage
from labinstruct.eval.comparison import Comparison, can_be_paired
from labinstruct.eval.document import Document
from labinstruct.eval.entries import Reader
from labinstruct.eval.score_tables import scores_document
from labinstruct.extras import require_extra
from labinstruct.progress import console
from labinstruct.train.plan import Plan
from labinstruct.train.recipe import Recipe
from labinstruct.train.recipe_file import load_recipe
from labinstruct.train.run_folder import RunFolder
from labinstruct.train.run_report import before_and_after

RecipeFlags: Any = flags_for(Recipe)


def run(recipe: Path, /, *, out: Path, json: bool = False, keys: RecipeFlags) -> int:
    """Fine-tune a LoRA adapter. Run again, it resumes. Any key of the recipe is also a flag.

    Args:
        recipe: A TOML file.
        out: The run's folder.
        json: Print the last round's test scores as one JSON document.
    """
    require_extra("train", "Training")
    return train_and_print(load_recipe(recipe, given(keys)), out, json)


def train_and_print(recipe: Recipe, out: Path, as_json: bool) -> int:
    plan = Plan.of(recipe, out)

    from labinstruct.train.launch import train
    from labinstruct.train.ranks import Ranks

    ranks = Ranks()  # first, so that a local judge finds this process's GPU
    train(plan, open_judge(recipe.judge), ranks)
    ranks.close()
    if not ranks.is_main:
        return 0

    last = recipe.train.rounds
    Output(json=as_json).show(_outcome(plan.folder))
    print_usage(recipe.judge, plan.folder.path)
    console.print(f"Report: {plan.folder.report}")
    return list_unjudged(
        {
            f"round {round_}, {split}, {task}": reason
            for round_ in range(last + 1)
            for split in plan.held_out
            for task, reason in plan.evaluation(round_, split).scoreboard().unjudged.items()
        }
    )


def _outcome(run: RunFolder) -> Document:
    before, after = before_and_after(run, Reader())
    scores = scores_document(after.board, f"The test set: {after.name}")
    if not can_be_paired(before, after):
        return scores
    change = Comparison(before, after)
    return replace(scores, tables=[scores.tables[0], change.overall_table()], notes=change.notes)
