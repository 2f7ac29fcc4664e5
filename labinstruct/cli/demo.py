import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from labinstruct.cli.flags import flags_for, given
from labinstruct.cli.train import print_result
from labinstruct.extras import require_extra
from labinstruct.sim.demo import TEACHER_KEYS, evaluate_teacher, prepare_demo, student_keys
from labinstruct.sim.labs import LABS
from labinstruct.train import train
from labinstruct.train.config import TrainSettings
from labinstruct.train.recipe_file import load_recipe

logger = logging.getLogger(__name__)

TrainFlags: Any = flags_for(TrainSettings, "train.", defaults=False)


def run(
    *,
    out: Path = Path("runs/demo"),
    lab: Literal["easy", "hard"] = "easy",
    seed: int = 0,
    json: bool = False,
    training: Annotated[TrainFlags, tyro.conf.arg(name="train")],
) -> int:
    """Build a simulated lab and a tiny Wan model that works badly in it, and fine-tune that model.

    Args:
        out: The run's folder. It also gets the lab's data/ and the model in base/.
        lab: The easy lab shows that training works. The hard one trains by steps, and then
            trains a student that needs no planner.
        seed: The seed of the lab's benches, the base model and the training.
        json: Print the test scores of the round that dev chose, as one JSON document.
    """
    require_extra("train", "The demo")
    recipe, has_student = LABS[lab].recipe, LABS[lab].has_student
    overrides = prepare_demo(out, seed, given(training, "train."), LABS[lab])
    result = train(recipe, out=out, overrides=overrides | (TEACHER_KEYS if has_student else {}))
    if has_student:
        folder, teacher = out / f"student-of-round-{result.best_round}", result.checkpoint
        logger.info(f"A student now learns this model's best stepwise videos, in {folder}.")
        videos = evaluate_teacher(load_recipe(recipe, overrides), teacher, folder / "teacher")
        overrides |= student_keys(teacher, videos.folder)
        result = train(recipe, out=folder, overrides=overrides)
    return print_result(result, json)
