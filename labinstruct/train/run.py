"""The public `train` function, and what it returns."""

import gc
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labinstruct.eval.reader import Reader
from labinstruct.eval.scores import Scores
from labinstruct.extras import require_extra
from labinstruct.progress import default_logging
from labinstruct.reward.judges.served import serving
from labinstruct.runs.folder import FINAL, best_round, evaluated_rounds
from labinstruct.runs.results import open_round

if TYPE_CHECKING:
    from labinstruct.train.config import Recipe
    from labinstruct.train.plan import Plan


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    dev: dict[int, Scores]
    """The scores by round. Round 0 is the model before training."""
    test: dict[int, Scores]
    """The scores at the settings of [eval], for the rounds that evaluated test."""
    best_round: int
    """The round whose checkpoint is best on dev. It is 0, and has none, if all had an alarm."""
    checkpoint: Path
    """The folder of that checkpoint, which `evaluate` takes as `lora`."""
    is_main_process: bool
    """Under a launcher, every process gets the result, and this is true in only one."""
    final: dict[int, Scores] = field(default_factory=dict)
    """Test at the settings of [final_eval], for round 0 and `best_round`. It is empty if the
    recipe has no such table."""


def checked_plan(recipe: "Recipe", out: Path, allow_leaks: bool) -> "Plan":
    """Check all that can be checked before a server starts or any weights load."""
    from labinstruct.train.base_evaluation import check_reusable
    from labinstruct.train.plan import Plan
    from labinstruct.train.resuming import changes_at_stop, check_resumable
    from labinstruct.train.stopping import check_not_stopped, check_settings

    plan = Plan.of(recipe, out, allow_leaks)
    check_resumable(plan)
    check_reusable(plan)
    check_settings(plan)
    if not changes_at_stop(plan):
        check_not_stopped(plan)

    from labinstruct.models.host_memory import require_room  # slow to import

    require_room(plan.model, recipe.model.dtype, recipe.model)
    return plan


def train(
    recipe: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    allow_leaks: bool = False,
) -> TrainResult:
    """Fine-tune a LoRA adapter by a recipe, or resume the run in `out`.

    Args:
        recipe: A TOML file, or the name of a shipped recipe.
        out: The run's folder.
        overrides: Values that replace the recipe's, by dotted key, such as {"train.rounds": 2}.
        allow_leaks: Train even if the training tasks, dev and test share material. Every result of
            the run then says so.

    Raises:
        InputError: A file or setting is wrong.
        RunStopped: The run could not go on. The same call resumes it, with the keys that the
            message names, if any.
    """
    require_extra("train", "Training")
    # These load torch and diffusers, so they wait until they are needed.
    from labinstruct.train.recipe_file import load_recipe

    with default_logging():
        plan = checked_plan(load_recipe(Path(recipe), overrides or {}), Path(out), allow_leaks)

        from labinstruct.distributed.torch_world import TorchWorld
        from labinstruct.train.setup import run_training

        on_cpu = plan.recipe.model.device == "cpu"
        with serving(plan.recipe.judges, plan.folder.path, gpus_to_leave=not on_cpu):
            world = TorchWorld.join(plan.recipe.train.hang_timeout, on_cpu)
            run_training(plan, world)
            world.close()
    gc.collect()  # in a notebook, the next call needs the GPU's memory

    def scores(split: str, among: Iterable[int]) -> dict[int, Scores]:
        rounds = [n for n in among if plan.folder.has_scores(n, split)]
        results = {n: open_round(plan.folder, n, Reader(), split) for n in rounds}
        return {n: Scores.of(results[n], plan.folder.evaluation(n, split)) for n in rounds}

    best, evaluated = best_round(plan.folder) or 0, evaluated_rounds(plan.folder)
    return TrainResult(
        folder=plan.folder.path,
        dev=scores("dev", evaluated),
        test=scores("test", evaluated),
        best_round=best,
        checkpoint=plan.folder.checkpoint(best),
        is_main_process=world.is_main,
        final=scores(FINAL, (0, best)),
    )
