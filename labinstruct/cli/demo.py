from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from labinstruct.cli.flags import flags_for, given
from labinstruct.cli.train import print_result
from labinstruct.extras import require_extra
from labinstruct.sim.demo import prepare_demo
from labinstruct.sim.labs import LABS
from labinstruct.train import train
from labinstruct.train.config import TrainSettings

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
        lab: The easy lab shows that training works. The hard one can tell methods apart.
        seed: The seed of the lab's benches, the base model and the training.
        json: Print the test scores of the round that dev chose, as one JSON document.
    """
    require_extra("train", "The demo")
    overrides = prepare_demo(out, seed, given(training, "train."), LABS[lab])
    return print_result(train(LABS[lab].recipe, out=out, overrides=overrides), json)
