"""Read results from disk, whether labinstruct or the benchmark's official tools wrote them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from labinstruct.benchmark.folder import load_tasks, of_level
from labinstruct.benchmark.task import Task
from labinstruct.caveats import Caveat, CaveatKind
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import MANIFEST, SCORES, Evaluation, saved_scores
from labinstruct.eval.judging import find_video
from labinstruct.eval.rating_study import Study
from labinstruct.eval.ratings_file import read_ratings
from labinstruct.eval.samples import Sample, sample_folder, sample_name, samples_in
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.files import sampled_digest


@dataclass(frozen=True)
class Entry:
    """The results of one model, under the name that tables show."""

    name: str
    board: Scoreboard
    videos: Path | None = None
    digests: Mapping[str, str] = field(default_factory=dict)
    """The digest of each video that people rated, by the video's name."""
    raters: frozenset[Path] = frozenset()
    """The folders of the people whose answers these are."""

    def digest_of(self, sample: Sample) -> str | None:
        """Return the digest of the video that was rated, or else of the one in `videos`."""
        return self.digests.get(sample.name) or self._digest_on_disk(sample)

    def with_videos(self, folder: Path) -> Self:
        """Attach a folder of videos. It must not hold other videos than those that were rated."""
        entry = replace(self, videos=folder)
        for sample in self.board.samples:
            rated = self.digests.get(sample.name)
            if rated and entry._digest_on_disk(sample) not in (None, rated):
                raise InputError(
                    f"{folder} holds another video of {sample.name} than the one that was rated "
                    f"for {self.name}. Give the folder of the videos that were rated."
                )
        return entry

    def _digest_on_disk(self, sample: Sample) -> str | None:
        if not self.videos:
            return None
        video = find_video(sample_folder(self.videos, sample.number), sample.task)
        return sampled_digest(video) if video.is_file() else None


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
            whole = self._with_own_data(Evaluation.saved_in(folder))
        else:
            whole = self._without_manifest(folder)
        chosen = replace(whole, tasks=of_level(whole.tasks, self.level, folder))
        return Entry(name, chosen.scoreboard(), chosen.videos)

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
            board = study.scoreboard(raters, model)
            digests = {sample_name(v.task, v.number): v.digest for v in model.videos}
            board = board.of_tasks(of_level(board.tasks, self.level, path))
            folders = frozenset(study.folder / rater / model.name for rater in raters)
            entries.append(Entry(model.name, board, digests=digests, raters=folders))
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

    def _with_own_data(self, saved: Evaluation) -> Evaluation:
        """Score with the checklists in `data`, if it is given, instead of the stored ones."""
        if self.data is None:
            return saved
        stored = {task.id: task.checklist for task in saved.tasks}
        if not (tasks := [task for task in self._tasks if task.id in stored]):
            raise InputError(
                f"{saved.folder} has no verdicts on the tasks of {self.data}. Check --data, or "
                "leave it out."
            )
        caveats = list(saved.caveats)
        if changed := sum(task.checklist != stored[task.id] for task in tasks):
            text = f"Tasks whose checklist in --data differs from the one judged: {changed}."
            caveats.append(Caveat(text=text))
        return replace(saved, tasks=tasks, caveats=caveats)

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
