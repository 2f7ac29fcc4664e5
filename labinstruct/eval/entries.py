"""Read results from disk, whether labinstruct or the benchmark's official tools wrote them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from labinstruct.caveats import Caveat, CaveatKind
from labinstruct.data.folder import load_tasks, of_level
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.best_of import BestOf
from labinstruct.eval.evaluation import MANIFEST, SCORES, Evaluation, saved_scores
from labinstruct.eval.judging import find_video
from labinstruct.eval.rating_study import Study
from labinstruct.eval.ratings_file import read_ratings
from labinstruct.eval.samples import sample_folder, samples_in
from labinstruct.eval.scoreboard import Scoreboard

BEST_OF = "best-of"


@dataclass(frozen=True)
class Entry:
    """The results of one model, under the name that tables show."""

    name: str
    board: Scoreboard
    videos: Path | None = None
    raters: frozenset[Path] = frozenset()
    """The folders of the people whose answers these are."""
    best_of: BestOf | None = None
    """The score against N, if it was asked for."""
    seeds: Sequence["Entry"] = ()
    """The results that it pools, if there are several. `videos` are then those of the first."""

    @classmethod
    def of(cls, name: str, evaluation: Evaluation) -> Self:
        board = evaluation.scoreboard()
        best = evaluation.best_of(board) if evaluation.shows_best_of else None
        return cls(name, board, evaluation.videos, best_of=best)

    def as_best_of(self) -> Self:
        """Keep only the best video of each task."""
        board = self.board
        if self.raters:
            raise InputError(f"{self.name} holds ratings, and {BEST_OF} needs a judge's verdicts.")
        if board.samples_per_task < 2:
            raise InputError(
                f"{self.name} has one video of each task, so there is no best to choose. "
                "Evaluate it with --samples 2 or more."
            )
        best = BestOf(board, board)
        if self.videos:
            whole = Evaluation(self.videos.parent, board.tasks, samples=board.samples_per_task)
            best = whole.best_of(board)
        return replace(self, name=f"{self.name}:{BEST_OF}", board=best.board, best_of=best)

    @property
    def unjudged(self) -> dict[str, str]:
        """The reason for each video that lacks the verdicts of the judge, or of the second one."""
        return (self.best_of.board.unjudged if self.best_of else {}) | self.board.unjudged

    @property
    def each_seed(self) -> Sequence["Entry"]:
        return self.seeds or [self]

    def with_videos(self, folder: Path) -> Self:
        """Attach a folder of videos, which must be the ones that the verdicts are about."""
        for sample in self.board.samples:
            video = find_video(sample_folder(folder, sample.number), sample.task)
            if sample.origin and sample.origin.is_outdated_by(video):
                raise InputError(
                    f"{video} is not the video that was judged or rated for {self.name}. "
                    "Give the folder of those videos."
                )
        return replace(self, videos=folder)


def unjudged_in(entries: Sequence[Entry]) -> dict[str, str]:
    """Return the reason for each unjudged video, by model and video name."""
    return {f"{e.name}, {video}": why for e in entries for video, why in e.board.unjudged.items()}


@dataclass(frozen=True)
class Reader:
    """Turns a path into entries, as `--data` and `--level` direct."""

    data: Path | None = None
    """The data folder. Results that store their own tasks do not need it."""
    level: str | None = None

    def entries(self, path: Path) -> list[Entry]:
        """Read an evaluation, a folder of verdicts, a folder of several of these, or ratings."""
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        if path.is_file():
            return [Entry(*rated) for rated in read_ratings(path, self._tasks_for(path)).items()]
        if rated := self._study_entries(path.resolve()):
            return rated
        if entry := self._entry(path):
            return [entry]
        if not (entries := [e for sub in sorted(path.glob("[!.]*/")) if (e := self._entry(sub))]):
            example = self._tasks_for(path)[0].id
            raise InputError(
                f"{path} has no verdicts on the tasks of {self.data}, such as {example}.json. "
                "Check the path and --data."
            )
        return entries

    def evaluation(self, folder: Path, name: str) -> Entry:
        if (folder / MANIFEST).exists():
            saved = Evaluation.saved_in(folder)
            tasks, caveats = self._own_tasks(saved.tasks, folder)
            whole = replace(saved, tasks=tasks, caveats=[*saved.caveats, *caveats])
        else:
            whole = self._without_manifest(folder)
        chosen = replace(whole, tasks=of_level(whole.tasks, self.level, folder))
        return Entry.of(name, chosen)

    def _study_entries(self, path: Path) -> list[Entry]:
        """Read a rating study, one rater's folder in it, or one model's folder under a rater."""
        studies = map(Study.saved_in, [path, *path.parents][:3])
        if not (study := next(filter(None, studies), None)):
            return []
        parts = path.relative_to(study.folder).parts  # (), (rater,) or (rater, model)
        if parts and parts[0] not in study.raters:
            return []
        raters = [parts[0]] if parts else study.raters
        entries = []
        for model in study.models:
            if len(parts) == 2 and model.name != parts[1]:
                continue
            tasks, caveats = self._own_tasks(list(model.task_by_id.values()), path)
            board = study.scoreboard(raters, model, of_level(tasks, self.level, path))
            folders = frozenset(study.folder / rater / model.name for rater in raters)
            entries.append(Entry(model.name, board.with_caveats(caveats), raters=folders))
        return entries

    def _entry(self, folder: Path) -> Entry | None:
        name = folder.resolve().name
        if (folder / SCORES).exists() and (folder / "verdicts").is_dir():
            return self.evaluation(folder, name)
        files = {file.name for pattern in ("*.json", "*.failed") for file in folder.glob(pattern)}
        tasks = self._tasks_for(folder) if files else []
        if any(task.id + end in files for task in tasks for end in (".json", ".failed")):
            return Entry(name, Scoreboard.read(tasks, folder, per_task=samples_in(folder)))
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
        if changed := sum(task.checklist != stored[task.id] for task in tasks):
            text = f"Tasks whose checklist in --data differs from the one judged: {changed}."
            return tasks, [Caveat(text=text)]
        return tasks, []

    def _without_manifest(self, folder: Path) -> Evaluation:
        """Read an evaluation that has no manifest. Its scores.json lists its tasks and caveats."""
        saved = saved_scores(folder)
        tasks = [
            t for t in self._tasks_for(folder) if t.id in saved.tasks or t.id in saved.unjudged
        ]
        if not tasks:
            raise InputError(f"{folder} has no verdicts on the tasks of {self.data}. Check --data.")
        model_kinds = (CaveatKind.NOT_COMPARABLE, CaveatKind.CONTAMINATED)
        return Evaluation(folder, tasks, [c for c in saved.caveats if c.kind in model_kinds])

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
