"""Find the videos that can be rated, from the results given on the command line."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from labinstruct.caveats import Caveat, label
from labinstruct.data.contamination import caveats_of
from labinstruct.data.folder import load_tasks, of_level
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import SCORES
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import find_video, sample_folder, sample_numbers, samples_in
from labinstruct.runs.folder import RunFolder, kept_rollouts
from labinstruct.runs.results import open_all


@dataclass(frozen=True)
class Candidates:
    """All the videos of one model, from which a study draws its sample."""

    name: str
    folder: Path
    videos: Mapping[tuple[Task, int], Path]
    """The path of each video, by task and sample number."""
    caveats: Sequence[Caveat]


def find_candidates(references: Sequence[str], reader: Reader) -> list[Candidates]:
    known = load_tasks(reader.data, reader.level) if reader.data else []
    candidates, results = [], []
    for reference in references:
        path = Path(reference).resolve()
        if path.name == "rollouts" and (record := RunFolder(path.parent).record()):
            data = reader.data or Path(record.recipe.data.train)
            candidates.append(_of_rollouts(RunFolder(path.parent), data, reader.level))
        elif folders := _folders_of_videos(path, known):
            candidates += [Candidates(f.name, f, _videos(f, known), caveats_of(f)) for f in folders]
        else:
            results.append(reference)
    return candidates + [_of_result(result, known) for result in open_all(results, reader)]


def _folders_of_videos(path: Path, tasks: Sequence[Task]) -> list[Path]:
    """Return `path` if it holds videos, or else its subfolders that do, one for each model.

    An evaluation's folder gives an empty list, because it is opened as a result.
    """
    if (path / SCORES).exists():
        return []
    within = (folder for folder in sorted(path.glob("[!.]*/")) if _videos(folder, tasks))
    return [path] if _videos(path, tasks) else list(within)


def _videos(folder: Path, tasks: Sequence[Task]) -> dict[tuple[Task, int], Path]:
    numbers = sample_numbers(samples_in(folder))
    found = {(t, n): find_video(sample_folder(folder, n), t) for t in tasks for n in numbers}
    return {key: video for key, video in found.items() if video.is_file()}


def _of_result(result: EvalResult, known: Sequence[Task]) -> Candidates:
    """Take Chinese questions from --data, because an evaluation may be saved without them."""
    chinese = {(task.id, task.checklist): task.chinese for task in known}
    tasks = [replace(t, chinese=chinese.get((t.id, t.checklist), t.chinese)) for t in result.tasks]
    if not (result.videos and (videos := _videos(result.videos, tasks))):
        raise InputError(f"{result.name} has no videos. Give a folder of videos, with --data.")
    return Candidates(result.name, result.videos, videos, [*result.judge_caveats, *result.caveats])


def _of_rollouts(run: RunFolder, data: Path, level: str | None) -> Candidates:
    rollouts = kept_rollouts(run, data)
    chosen, counts = set(of_level([task for task, _ in rollouts], level, data)), Counter[Task]()
    videos = {}
    for task, video in rollouts:
        counts[task] += 1
        if task in chosen:
            videos[task, counts[task]] = video
    caveats = [*caveats_of(run.path), label("training rollouts")]
    return Candidates(f"{run.path.name}_rollouts", run.path, videos, caveats)
