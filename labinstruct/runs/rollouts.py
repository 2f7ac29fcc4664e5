"""Read the groups of videos that a run has kept, with their verdicts, rewards and advantages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, starmap
from pathlib import Path
from typing import Self

import numpy as np

from labinstruct import migrations
from labinstruct.caveats import Caveat
from labinstruct.data.contamination import caveats_of
from labinstruct.data.folder import load_tasks, of_level
from labinstruct.data.task import Item, Level, Task
from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Sample
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.runs.folder import RunFolder
from labinstruct.runs.results import find_task
from labinstruct.runs.rewards_file import StoredGroup, StoredReward, read_rewards
from labinstruct.schema import Record, validate

DEFAULT_GROUPS = 12
MAX_GROUPS = 10_000
LAYOUT = ("round-[0-9]*", "step-[0-9]*", "group-[0-9]*", "*")
"""The folders from rollouts/ down to a group's files. The last is named for the task."""
SEGMENT = re.compile(r", segment \d+$")
"""How the id of a segment's group ends, in stepwise training."""


@dataclass(frozen=True)
class Rollout:
    video: Path
    sample: Sample
    used: StoredReward
    """What training used. It is empty if the step did not record that."""

    @property
    def overall(self) -> float | None:
        return self.sample.metrics["overall"] if self.sample.metrics else None

    @property
    def failure(self) -> str | None:
        return self.used.failure or self.sample.failure

    @property
    def failure_text(self) -> str | None:
        if self.used.failure and self.used.reward is not None:
            return f"Refused, so it has its group's lowest reward: {self.failure}"
        return self.failure and f"No reward: {self.failure}"


@dataclass(frozen=True)
class Group:
    round: int
    step: int
    slot: int
    task: Task
    rollouts: Sequence[Rollout]
    """The best comes first."""
    judges: Sequence[Identity]
    is_recorded: bool


class JudgedChecklist(Record):
    """A verdict file repeats its checklist, so a run can be read without its training data."""

    task_level: Level
    qa_results: tuple[Item, ...]


def groups_of_step(step: Path, count: int) -> list[Group]:
    """Read the first `count` groups in a step's folder."""
    return list(starmap(_read_group, _with_stored(_group_folders(step, LAYOUT[2:])[:count])))


@dataclass(frozen=True)
class KeptRollouts:
    """A run's rollouts/, or a round, step or group within it."""

    run: RunFolder
    path: Path

    @classmethod
    def parse(cls, reference: str) -> Self | None:
        # Links are not followed, since rollouts/ may be a link to a larger disk.
        path = Path(reference).absolute()
        for folder in [path, *path.parents][: len(LAYOUT) + 1]:
            if folder.name == "rollouts" and RunFolder(folder.parent).record():
                return cls(RunFolder(folder.parent), path)
        return None

    @property
    def root(self) -> Path:
        return self.run.path / "rollouts"

    def choose(
        self, reader: Reader, count: int | None, tasks: Sequence[str], flag: str
    ) -> "Selection":
        """Read `count` groups, evenly spread over the run. `flag` is what named the `tasks`."""
        count = DEFAULT_GROUPS if count is None else count
        if not 1 <= count <= MAX_GROUPS:
            raise InputError(f"--groups is {count}. Use 1 to {MAX_GROUPS}.")
        depth = len(self.path.relative_to(self.root).parts)
        if not (folders := _group_folders(self.path, LAYOUT[depth:])):
            raise InputError(
                f"{self.path} holds no rollouts. A run has none if it is supervised, has taken no "
                "step yet, or sets rollout.keep_groups to 0."
            )
        if tasks:
            wholes = {folder.name: SEGMENT.sub("", folder.name) for folder in folders}
            ids = sorted({*wholes.values()})
            named = {n if n in wholes else find_task(ids, n, flag, str(self.path)) for n in tasks}
            folders = [folder for folder in folders if named & {folder.name, wholes[folder.name]}]
        if reader.level:
            one_of_each = sorted({folder.name: folder for folder in folders}.values())
            known = list(starmap(_task_of, _with_stored(one_of_each)))
            of_that_level = {task.id for task in of_level(known, reader.level, self.path)}
            folders = [folder for folder in folders if folder.name in of_that_level]
        places = np.unique(np.linspace(0, len(folders) - 1, count).round().astype(int))
        groups = list(starmap(_read_group, _with_stored(folders[n] for n in places)))
        groups = self._with_instructions(groups, reader.data)
        return Selection(groups, len(folders), self._caveats(groups))

    def _with_instructions(self, groups: list[Group], data: Path | None) -> list[Group]:
        """A step that recorded no rewards has no instructions either. The training data do."""
        record, tasks = self.run.record(), []
        if data:
            tasks = load_tasks(data)
        elif record and not all(group.is_recorded for group in groups):
            with suppress(InputError):  # the run may have been copied without its data
                tasks = load_tasks(record.recipe.data.train)
        known = {task.id: task.instruction for task in tasks}
        return [
            replace(g, task=replace(g.task, instruction=known[g.task.id]))
            if g.task.id in known and not g.is_recorded
            else g
            for g in groups
        ]

    def _caveats(self, groups: Sequence[Group]) -> list[Caveat]:
        judges = [judge for group in groups for judge in group.judges]
        caveats = [*EvalResult("", [], [], judges).judge_caveats, *caveats_of(self.run.path)]
        record = self.run.record()
        if record and record.recipe.model_dump()["reward"].get("shuffle"):
            text = (
                "reward.shuffle is on, so each video got the reward of a random one of its group."
            )
            caveats.append(Caveat(text=text))
        if unrecorded := sum(not group.is_recorded for group in groups):
            text = f"Groups whose rewards and advantages were not recorded: {unrecorded}."
            caveats.append(Caveat(text=text))
        return caveats


@dataclass(frozen=True)
class Selection:
    groups: Sequence[Group]
    among: int
    """The number of groups that they were chosen from."""
    caveats: Sequence[Caveat]


def refuse_groups(groups: int | None) -> None:
    if groups is not None:
        raise InputError("--groups applies only to RUN/rollouts. Leave it out.")


def _group_folders(folder: Path, layout: Sequence[str]) -> list[Path]:
    found = folder.glob("/".join(layout)) if layout else [folder]
    return sorted(path for path in found if path.is_dir())


def _with_stored(folders: Iterable[Path]) -> Iterator[tuple[Path, StoredGroup | None]]:
    for step, of_step in groupby(folders, lambda folder: folder.parents[1]):
        stored = {(slot, group.task): group for slot, group in enumerate(read_rewards(step))}
        yield from ((each, stored.get((_number(each.parent), each.name))) for each in of_step)


def _task_of(folder: Path, stored: StoredGroup | None) -> Task:
    level, checklist = stored.level if stored else Level.L1, tuple[Item, ...]()
    if file := min(folder.glob("[0-9]*.json"), default=None):
        judged = validate(JudgedChecklist, migrations.verdicts(file), file)
        level, checklist = judged.task_level, judged.qa_results
    instruction = stored.instruction if stored else ""
    return Task(folder.name, level, instruction, checklist, first_frame=Path())


def _read_group(folder: Path, stored: StoredGroup | None) -> Group:
    task, used = _task_of(folder, stored), dict(enumerate(stored.videos if stored else ()))
    rollouts, judges = [], []
    for member in sorted({int(f.stem) for f in folder.iterdir() if f.stem.isdecimal()}):
        file = VerdictFile(folder / f"{member:03}.json", task)
        verdicts = file.read()
        sample = Sample(
            task, member + 1, verdicts.answers_to(task) if verdicts else file.why_absent()
        )
        video = file.path.with_suffix(".mp4")
        rollouts.append(Rollout(video, sample, used.get(member, StoredReward())))
        if verdicts and verdicts.identity not in judges:
            judges.append(verdicts.identity)
    rollouts.sort(key=_worst_last)
    slot, step, round_ = (_number(folder.parents[up]) for up in range(3))
    return Group(round_, step, slot, task, rollouts, judges, stored is not None)


def _worst_last(rollout: Rollout) -> tuple[bool, float, float]:
    return rollout.failure is not None, -(rollout.used.advantage or 0), -(rollout.overall or 0)


def _number(folder: Path) -> int:
    return int(re.findall(r"\d+", folder.name)[0])
