"""Fill a folder with `<task>/video.mp4`, and go on where an earlier attempt stopped."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import check_format, read_json, require_writable, write_bytes, write_json
from labinstruct.models.generator import Generator
from labinstruct.progress import track
from labinstruct.seeds import derive_seed

FORMAT = 1


def video_path(folder: Path, task: Task) -> Path:
    return folder / task.id / "video.mp4"


def generate_videos(
    generator: Generator, tasks: Sequence[Task], folder: Path, seed: int
) -> Iterator[Task]:
    """Yield each task once its video is there. The noise depends on seed and task alone."""
    wanted = {t.id: {"format": FORMAT, "seed": seed, **generator.provenance(t)} for t in tasks}
    done = {task.id for task in tasks if video_path(folder, task).exists()}
    for task_id in sorted(done):
        _refuse_other_origin(folder / task_id / "meta.json", wanted[task_id])
    require_writable(folder)
    for task in track(tasks, "Generating"):
        if task.id not in done:
            clip = generator.generate(task, derive_seed(seed, "evaluation", task.id))
            write_json(folder / task.id / "meta.json", wanted[task.id])
            write_bytes(video_path(folder, task), clip.to_mp4())
        yield task


def _refuse_other_origin(meta: Path, wanted: dict[str, Any]) -> None:
    """Keeping such a video would mix two models in one score; replacing it would lose it."""
    found = read_json(meta) if meta.exists() else None
    if not isinstance(found, dict) or not isinstance(found.get("format"), int):
        raise InputError(f"{meta.parent} holds a video from another tool. Choose another --out.")
    check_format(meta, found["format"], FORMAT)
    changed = [f"{k} {found.get(k)!r}, not {v!r}" for k, v in wanted.items() if found.get(k) != v]
    if changed:
        raise InputError(
            f"{meta.parent} holds a video made with {'; '.join(changed)}. "
            "Choose another --out, or remove that video."
        )
