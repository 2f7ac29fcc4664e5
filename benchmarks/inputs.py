"""Tasks, videos and verdicts of the benchmark's sizes, with made-up content."""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

from labinstruct import Task, load_tasks
from labinstruct.data.task import Dimension
from labinstruct.video.clip import Clip

ITEMS = {"L1": 13, "L2": 19}
FRAMES = {"L1": 65, "L2": 193}
THINGS = ("beaker", "pipette", "flask", "glove", "burner", "funnel", "balance")
VERBS = ("stay in view", "move", "keep its colour")


def write_tasks(folder: Path, count: int) -> list[Task]:
    for number in range(count):
        level = "L1" if number < count * 101 // 204 else "L2"
        name = f"{number:04}_{level}_{number % max(1, count * 81 // 204):03}_physics"
        items = [
            {
                "qa_id": f"q{n + 1:02}",
                "dimension": list(Dimension)[n % 6],
                "importance": "critical" if n % 6 == 2 else "standard",
                "question": f"Does the {THINGS[n % 7]} {VERBS[n % 3]} from start to end?",
            }
            for n in range(ITEMS[level])
        ]
        write_json(folder / "specs" / f"{name}_spec.json", {"prompt_for_gen": "Pour it. " * 40})
        write_json(folder / "checklists" / f"{name}_qa.json", {"items": items})
    return load_tasks(folder)


def write_videos(folder: Path, tasks: list[Task]) -> None:
    """The tasks of a level share one file."""
    folder.mkdir(parents=True)
    files = {level: write_video(folder / f"{level}.mp4", level) for level in FRAMES}
    for task in tasks:
        (folder / f"{task.id}.mp4").hardlink_to(files[task.level])


def write_video(path: Path, level: str) -> Path:
    """A pan over a texture, at 832 x 480 and 16 fps."""
    blobs = np.random.default_rng(0).integers(0, 256, (30, 80, 3), np.uint8)
    scene = np.asarray(Image.fromarray(blobs).resize((1280, 480), Image.Resampling.BICUBIC))
    frames = np.stack([scene[:, 2 * n : 2 * n + 832] for n in range(FRAMES[level])])
    path.write_bytes(Clip(frames, 16).to_mp4())
    return path


def write_verdicts(folder: Path, tasks: list[Task]) -> None:
    choose = random.Random(0).choices
    for task in tasks:
        results = [
            {"qa_id": item.qa_id, "verdict": choose(["yes", "no"], [9, 1])[0], "rationale": "Seen."}
            for item in task.checklist
        ]
        write_json(folder / f"{task.id}.json", {"qa_results": results})


def write_json(path: Path, document: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
