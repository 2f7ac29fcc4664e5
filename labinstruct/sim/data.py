"""Write the simulated lab's tasks as ordinary data folders."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random

from PIL import Image

from labinstruct.data.task import Level
from labinstruct.files import staged, write_bytes, write_json
from labinstruct.seeds import derive_seed
from labinstruct.sim import world
from labinstruct.sim.labs import EASY, Lab
from labinstruct.sim.questions import checklist
from labinstruct.video.clip import Clip

SPLITS = {
    "test": {Level.L1: 101, Level.L2: 103},
    "dev": {Level.L1: 32, Level.L2: 32},
    "train": {Level.L1: 256, Level.L2: 256},
}


@dataclass(frozen=True)
class Scenario:
    """A procedure, and a bench that no other scenario uses."""

    split: str
    number: int
    level: Level
    bench: world.Bench
    steps: list[world.Step]

    @property
    def has_clip(self) -> bool:
        """Footage is scarce: dev has reference clips, and so has one training task in eight."""
        return self.split == "dev" or (self.split == "train" and self.number % 8 == 0)


def scenarios(seed: int, lab: Lab = EASY) -> Iterator[Scenario]:
    """The scenarios of test, dev and train, followed by an endless series for pretraining."""
    random = Random(derive_seed(seed, "benches"))
    benches = world.benches(random)
    planned = [
        (split, level)
        for split, levels in SPLITS.items()
        for level, tasks in levels.items()
        for _ in range(tasks)
    ]
    for index in count():
        beyond = ("pretraining", list(Level)[index % 2])
        split, level = planned[index] if index < len(planned) else beyond
        bench = next(benches)
        steps = [world.Step(beaker) for beaker in lab.beakers(lab.steps[level], split, random)]
        yield Scenario(split, index + 1, level, bench, steps)


def write_data(folder: Path, seed: int, lab: Lab = EASY) -> None:
    """Write `train`, `dev` and `test` under a new `folder`."""
    with staged(folder) as stage:
        for scenario in scenarios(seed, lab):
            if scenario.split not in SPLITS:
                break
            _write_task(stage / scenario.split, scenario)


def _write_task(folder: Path, scenario: Scenario) -> None:
    task_id = f"{scenario.number:03}_{scenario.level}_{scenario.number:03}_simulated"
    instruction = world.instruction(scenario.bench, scenario.steps)
    spec = {
        "task_id": task_id,
        "split": scenario.level,
        "discipline": "chemistry",
        "domain": "liquid_handling",
        "title": instruction.capitalize(),
        "initial_image": f"../first_frames/{task_id}.jpg",
        "prompt_for_gen": instruction,
    }
    write_json(folder / "specs" / f"{task_id}_spec.json", spec)
    items = [item.model_dump() for item in checklist(scenario.bench, scenario.steps)]
    write_json(
        folder / "checklists" / f"{task_id}_qa.json",
        {"task_id": task_id, "task_level": scenario.level, "items": items},
    )
    reference = world.render(scenario.bench, scenario.steps)
    with staged(folder / "first_frames" / f"{task_id}.jpg") as photo:
        Image.fromarray(reference[0]).save(photo, "JPEG", quality=100, subsampling=0)
    if scenario.has_clip:
        write_bytes(folder / "video_clips" / f"{task_id}.mp4", Clip(reference, world.FPS).to_mp4())
