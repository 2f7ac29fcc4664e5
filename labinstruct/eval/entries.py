"""Open results, whether we or the official tools made them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from labinstruct.benchmark.folder import load_tasks, of_level
from labinstruct.benchmark.task import Task
from labinstruct.caveats import CaveatKind
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import MANIFEST, SCORES, Evaluation, saved_scores
from labinstruct.eval.rating_study import Study
from labinstruct.eval.ratings_file import read_ratings
from labinstruct.eval.samples import sample_name, samples_in
from labinstruct.eval.scoreboard import Scoreboard


@dataclass(frozen=True)
class Entry:
    """One model's verdicts."""

    name: str
    board: Scoreboard
    videos: Path | None = None
    digests: Mapping[str, str] = field(default_factory=dict)
    """Of the videos that people rated, by name."""


def unjudged_in(entries: Sequence[Entry]) -> dict[str, str]:
    return {f"{e.name}, {video}": why for e in entries for video, why in e.board.unjudged.items()}


@dataclass(frozen=True)
class Reader:
    data: Path | None = None
    """The tasks of results that don't carry their own."""
    level: str | None = None

    def entries(self, path: Path) -> list[Entry]:
        """From an evaluation, a folder of verdicts, a folder of either, or human ratings."""
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        if path.is_file():
            return [Entry(*rated) for rated in read_ratings(path, self._tasks_for(path)).items()]
        if rated := self._rated(path.resolve()):
            return rated
        if entry := self._entry(path):
            return [entry]
        if not (entries := [e for sub in sorted(path.glob("[!.]*/")) if (e := self._entry(sub))]):
            example = self._tasks_for(path)[0].id
            raise InputError(f"{path} has no verdicts on these tasks, such as {example}.json.")
        return entries

    def evaluation(self, folder: Path, name: str) -> Entry:
        whole = Evaluation.saved_in(folder) if (folder / MANIFEST).exists() else self._bare(folder)
        chosen = replace(whole, tasks=of_level(whole.tasks, self.level, folder))
        return Entry(name, chosen.scoreboard(), chosen.videos)

    def _rated(self, path: Path) -> list[Entry]:
        """From a study, one rater's folder in it, or one model's in that."""
        if not (study := next(filter(None, map(Study.saved_in, [path, *path.parents][:3])), None)):
            return []
        within = path.relative_to(study.folder).parts
        entries = []
        for model in (each for each in study.models if within[1:] in ((), (each.name,))):
            board = study.scoreboard(within[:1] or study.raters, model)
            digests = {sample_name(v.task, v.number): v.digest for v in model.videos}
            board = board.of_tasks(of_level(board.tasks, self.level, path))
            entries.append(Entry(model.name, board, digests=digests))
        return entries if not within or within[0] in study.raters else []

    def _entry(self, folder: Path) -> Entry | None:
        name = folder.resolve().name
        if (folder / SCORES).exists() and (folder / "verdicts").is_dir():
            return self.evaluation(folder, name)
        files = {file.name for pattern in ("*.json", "*.failed") for file in folder.glob(pattern)}
        tasks = self._tasks_for(folder) if files else []
        if any(task.id + end in files for task in tasks for end in (".json", ".failed")):
            return Entry(name, Scoreboard.read(tasks, folder, per_task=samples_in(folder)))
        return None

    def _bare(self, folder: Path) -> Evaluation:
        """An evaluation without a manifest. Its scores say which tasks it had, and its caveats."""
        saved = saved_scores(folder)
        tasks = [
            t for t in self._tasks_for(folder) if t.id in saved.tasks or t.id in saved.unjudged
        ]
        if not tasks:
            raise InputError(f"{folder} has no verdicts on the tasks of {self.data}.")
        of_the_model = (CaveatKind.NOT_COMPARABLE, CaveatKind.CONTAMINATED)
        return Evaluation(folder, tasks, [c for c in saved.caveats if c.kind in of_the_model])

    def _tasks_for(self, path: Path) -> Sequence[Task]:
        if self.data is None:
            raise InputError(
                f"{path} is no finished evaluation or run, so it does not say what its tasks "
                "are. Name their data folder with --data."
            )
        return self._tasks

    @cached_property
    def _tasks(self) -> list[Task]:
        return load_tasks(self.data or "", self.level)
