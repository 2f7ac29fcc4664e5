"""The videos that a name on the command line stands for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from labinstruct.benchmark.contamination import caveats_of
from labinstruct.benchmark.folder import load_tasks, of_level
from labinstruct.benchmark.task import Task
from labinstruct.caveats import (
    Caveat,
)
from labinstruct.errors import InputError
from labinstruct.eval.entries import Entry, Reader
from labinstruct.eval.evaluation import SCORES
from labinstruct.eval.judging import find_video
from labinstruct.eval.samples import sample_folder, sample_numbers, samples_in
from labinstruct.rating.choosing import Offer
from labinstruct.runs.folder import RunFolder, kept_rollouts
from labinstruct.runs.results import open_all


def offers_of(references: Sequence[str], reader: Reader) -> list[Offer]:
    known = load_tasks(reader.data, reader.level) if reader.data else []
    offers, results = [], []
    for reference in references:
        path = Path(reference).resolve()
        if path.name == "rollouts" and (record := RunFolder(path.parent).record()):
            data = reader.data or Path(record.recipe.data.train)
            offers.append(_of_rollouts(RunFolder(path.parent), data, reader.level))
        elif folders := _folders_of_videos(path, known):
            offers += [Offer(f.name, _videos(f, known), caveats_of(f)) for f in folders]
        else:
            results.append(reference)
    return offers + [_of_entry(entry, known) for entry in open_all(results, reader)]


def _folders_of_videos(path: Path, tasks: Sequence[Task]) -> list[Path]:
    """It, or one for each model within it. An evaluation is opened as a result instead."""
    if (path / SCORES).exists():
        return []
    within = (folder for folder in sorted(path.glob("[!.]*/")) if _videos(folder, tasks))
    return [path] if _videos(path, tasks) else list(within)


def _videos(folder: Path, tasks: Sequence[Task]) -> dict[tuple[Task, int], Path]:
    numbers = sample_numbers(samples_in(folder))
    found = {(t, n): find_video(sample_folder(folder, n), t) for t in tasks for n in numbers}
    return {key: video for key, video in found.items() if video.is_file()}


def _of_entry(entry: Entry, known: Sequence[Task]) -> Offer:
    """An evaluation may have been saved without the Chinese questions that --data has."""
    chinese = {(task.id, task.checklist): task.chinese for task in known}
    board = entry.board
    tasks = [replace(t, chinese=chinese.get((t.id, t.checklist), t.chinese)) for t in board.tasks]
    if not (videos := _videos(entry.videos, tasks) if entry.videos else {}):
        raise InputError(f"{entry.name} has no videos. Name their folder, and its --data.")
    return Offer(entry.name, videos, [*board.judge_caveats, *board.caveats])


def _of_rollouts(run: RunFolder, data: Path, level: str | None) -> Offer:
    rollouts = kept_rollouts(run, data)
    chosen, counts = set(of_level([task for task, _ in rollouts], level, data)), Counter[Task]()
    videos = {}
    for task, video in rollouts:
        counts[task] += 1
        if task in chosen:
            videos[task, counts[task]] = video
    caveats = [
        *caveats_of(run.path),
        Caveat(text="These are training rollouts, not held-out tasks."),
    ]
    return Offer(f"{run.path.name}_rollouts", videos, caveats)
