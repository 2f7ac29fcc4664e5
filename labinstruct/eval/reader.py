"""Read results from disk, whether labinstruct or the benchmark's official tools wrote them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from labinstruct.caveats import Caveat, label
from labinstruct.data.folder import load_tasks, of_level
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import SCORES, Evaluation
from labinstruct.eval.rating_study import Study
from labinstruct.eval.ratings_file import read_ratings
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import find_video, sample_folder, samples_in
from labinstruct.origin import VideoFile

BEST_OF = "best-of"
VERDICT_FILES = (".json", ".failed")


def as_best_of(result: EvalResult) -> EvalResult:
    """Keep only the best video of each task."""
    if result.raters:
        raise InputError(f"{result.name} holds ratings, and {BEST_OF} needs a judge's verdicts.")
    if result.samples_per_task < 2:
        raise InputError(
            f"{result.name} has one video of each task, so there is no best to choose. "
            "Evaluate it with --samples 2 or more."
        )
    if result.videos and not result.best_of:
        whole = Evaluation(result.videos.parent, result.tasks, samples=result.samples_per_task)
        result = whole.with_best_of(result)
    if not (best := result.best_of):
        raise InputError(
            f"{result.name} has the verdicts of one judge, and verdicts that choose a video cannot "
            "also score it. Run its `eval` command again with --best-of and --second-judge.model."
        )
    return replace(best.chosen, name=f"{result.name}:{BEST_OF}", best_of=best)


def with_videos(result: EvalResult, folder: Path) -> EvalResult:
    """Attach a folder of videos, which must be the ones that the verdicts are about."""
    for sample in result.samples:
        video = find_video(sample_folder(folder, sample.number), sample.task)
        if sample.origin and sample.origin.is_outdated_by(VideoFile.read(video)):
            raise InputError(
                f"{video} is not the video that was judged or rated for {result.name}. "
                "Give the folder of those videos."
            )
    return replace(result, videos=folder)


@dataclass(frozen=True)
class Reader:
    """Turns a path into results, as `--data` and `--level` direct."""

    data: Path | None = None
    """The data folder. Results that store their own tasks do not need it."""
    level: str | None = None

    def results(self, path: Path) -> list[EvalResult]:
        """Read an evaluation, a folder of verdicts, a folder of several of these, or ratings."""
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        if path.is_file():
            return read_ratings(path, self._tasks_for(path))
        if rated := self._rated(path.resolve()):
            return rated
        if result := self._result(path):
            return [result]
        if not (results := [e for sub in sorted(path.glob("[!.]*/")) if (e := self._result(sub))]):
            example = self._tasks_for(path)[0].id
            raise InputError(
                f"{path} has no verdicts on the tasks of {self.data}, such as {example}.json. "
                "Check the path and --data."
            )
        return results

    def evaluation(self, folder: Path, name: str) -> EvalResult:
        saved = Evaluation.saved_in(folder, self.data)
        tasks, caveats = self._own_tasks(saved.tasks, folder)
        tasks = of_level(tasks, self.level, folder)
        chosen = replace(saved, tasks=tasks, caveats=[*saved.caveats, *caveats])
        result = chosen.read(name)
        return chosen.with_best_of(result) if chosen.shows_best_of else result

    def _rated(self, path: Path) -> list[EvalResult]:
        """Read a rating study, one rater's folder in it, or one model's folder under a rater."""
        studies = map(Study.saved_in, [path, *path.parents][:3])
        if not (study := next(filter(None, studies), None)):
            return []
        parts = path.relative_to(study.folder).parts  # (), (rater,) or (rater, model)
        if parts and parts[0] not in study.raters:
            return []
        raters = [parts[0]] if parts else study.raters
        results = []
        for model in study.models:
            if len(parts) == 2 and model.name != parts[1]:
                continue
            tasks, caveats = self._own_tasks(list(model.task_by_id.values()), path)
            rated = study.result(raters, model, of_level(tasks, self.level, path))
            folders = frozenset(study.folder / rater / model.name for rater in raters)
            results.append(replace(rated.with_caveats(caveats), raters=folders))
        return results

    def _result(self, folder: Path) -> EvalResult | None:
        name = folder.resolve().name
        if (folder / SCORES).exists() and (folder / "verdicts").is_dir():
            return self.evaluation(folder, name)
        patterns = (f"{sample}*{end}" for sample in ("", "sample-*/") for end in VERDICT_FILES)
        files = {file.name for pattern in patterns for file in folder.glob(pattern)}
        tasks = self._tasks_for(folder) if files else []
        if any(task.id + end in files for task in tasks for end in VERDICT_FILES):
            return Evaluation(folder, tasks, samples=samples_in(folder), is_bare=True).read(name)
        return None

    def _own_tasks(self, saved: Sequence[Task], path: Path) -> tuple[list[Task], list[Caveat]]:
        """Score with the checklists in `data`, if it is given, instead of the stored ones."""
        if self.data is None:
            return list(saved), []
        stored = {task.id: task.checklist for task in saved}
        if not (tasks := [task for task in self._tasks if task.id in stored]):
            raise InputError(
                f"{path} has no verdicts on the tasks of {self.data}. Check --data, or "
                "leave it out."
            )
        is_changed = any(task.checklist != stored[task.id] for task in tasks)
        return tasks, [label("edited checklists")] if is_changed else []

    def _tasks_for(self, path: Path) -> Sequence[Task]:
        if self.data is None:
            raise InputError(
                f"{path} is not a finished evaluation or run, so it does not list its tasks. "
                "Give their data folder with --data."
            )
        return self._tasks

    @cached_property
    def _tasks(self) -> list[Task]:
        return load_tasks(self.data or "", self.level)
