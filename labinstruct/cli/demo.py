from pathlib import Path
from typing import Any

from labinstruct.cli.flags import flags_for, given
from labinstruct.cli.train import train_and_print
from labinstruct.extras import require_extra
from labinstruct.sim.demo import prepare_demo
from labinstruct.train.config import TrainSettings
from labinstruct.train.plan import Plan

TrainFlags: Any = flags_for(TrainSettings, "train.", defaults=False)


def run(
    *, out: Path = Path("runs/demo"), seed: int = 0, json: bool = False, train: TrainFlags
) -> int:
    """Build a simulated lab and a tiny Wan model that works it badly, then fine-tune that model.

    Args:
        out: The run's folder. It also gets the lab's data/ and base/.
        seed: Decides the benches, the base model and the training.
        json: Print the last round's test scores as one JSON document.
    """
    require_extra("train", "The demo")
    changes = {f"train.{key}": value for key, value in given(train).items()}
    return train_and_print(Plan.of(prepare_demo(out, seed, changes), out), json)
