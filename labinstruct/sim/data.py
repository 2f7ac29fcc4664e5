"""Write the simulated lab's tasks as ordinary data folders."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random

from PIL import Image

from labinstruct.benchmark.task import Level
from labinstruct.files import staged, write_bytes, write_json
from labinstruct.seeds import derive_seed
from labinstruct.sim import world
from labinstruct.sim.questions import checklist
from labinstruct.video.clip import Clip

SPLITS = {
    "test": {Level.L1: 101, Level.L2: 103},
    "dev": {Level.L1: 32, Level.L2: 32},
    "train": {Level.L1: 256, Level.L2: 256},
}


@dataclass(frozen=True)
class Job:
    """A procedure on a bench that no other job uses."""

    split: str
    number: int
    level: Level
    bench: world.Bench
    steps: list[world.Step]


def jobs(seed: int) -> Iterator[Job]:
    """The tasks of each split, then pretraining jobs without end."""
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
        yield Job(split, index + 1, level, next(benches), world.procedure(level, random))


def write_data(folder: Path, seed: int) -> None:
    """Write `train`, `dev` and `test` under a new `folder`."""
    with staged(folder) as stage:
        for job in jobs(seed):
            if job.split not in SPLITS:
                break
            _write_task(stage / job.split, job)


def _write_task(folder: Path, job: Job) -> None:
    task_id = f"{job.number:03}_{job.level}_{job.number:03}_simulated"
    instruction = world.instruction(job.bench, job.steps)
    spec = {
        "task_id": task_id,
        "split": job.level,
        "discipline": "chemistry",
        "domain": "liquid_handling",
        "title": instruction.capitalize(),
        "initial_image": f"../first_frames/{task_id}.jpg",
        "prompt_for_gen": instruction,
    }
    write_json(folder / "specs" / f"{task_id}_spec.json", spec)
    items = [item.model_dump() for item in checklist(job.bench, job.steps)]
    write_json(
        folder / "checklists" / f"{task_id}_qa.json",
        {"task_id": task_id, "task_level": job.level, "items": items},
    )
    reference = world.film(job.bench, job.steps)
    with staged(folder / "first_frames" / f"{task_id}.jpg") as photo:
        Image.fromarray(reference[0]).save(photo, "JPEG", quality=100, subsampling=0)
    if job.split == "dev":
        write_bytes(folder / "video_clips" / f"{task_id}.mp4", Clip(reference, world.FPS).to_mp4())
