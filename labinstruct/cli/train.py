from pathlib import Path
from typing import Any

from labinstruct.cli.flags import flags_for, given, open_judge
from labinstruct.cli.printing import list_unjudged, print_scores
from labinstruct.extras import require_extra
from labinstruct.progress import console
from labinstruct.train.plan import Plan
from labinstruct.train.recipe import Recipe
from labinstruct.train.recipe_file import load_recipe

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
    boards = [plan.evaluation(round_, "test").scoreboard() for round_ in (0, last)]
    print_scores(boards, f"The test set, before training → after round {last}", as_json)
    console.print(f"Report: {plan.folder.report}")
    return list_unjudged(
        {
            f"round {round_}, {split}, {task}": reason
            for round_ in range(last + 1)
            for split in plan.held_out
            for task, reason in plan.evaluation(round_, split).scoreboard().unjudged.items()
        }
    )
