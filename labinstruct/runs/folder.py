"""A run's folder: where things lie in it, and whether a recipe may go on in it."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from labinstruct.benchmark.contamination import caveats_of
from labinstruct.benchmark.folder import load_tasks
from labinstruct.benchmark.task import Task
from labinstruct.caveats import (
    Caveat,
    CaveatKind,
)
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import SCORES, saved_scores
from labinstruct.files import read_text, sole_use, write_json
from labinstruct.llm.usage import Limits
from labinstruct.models.base import ResumeInfo
from labinstruct.models.registry import full_name
from labinstruct.schema import Record, flatten, read_record
from labinstruct.train.config import Recipe
from labinstruct.train.recipe_file import save_recipe

FORMAT = 1
WEIGHTS = "the weights in model.path"
# Keys, or their beginnings, that change no result but by rounding.
FREE = (
    "train.rounds",
    "wandb.",
    "second_judge",  # its verdicts say who gave them
    "alarm.",
    "judge.base_url",
    "judge.key_variable",
    "judge.timeout",
    "judge.retries",
    "judge.concurrency",
    "judge.device",
    "judge.cache",
    "judge.prompt_file",  # its content is among the inputs
    *(f"judge.{limit}" for limit in Limits.model_fields),
    "model.gradient_checkpointing",
    "model.offload",
    "model.shard",
    "model.revision",  # the one that it names is among the inputs
    "train.hang_timeout",
    "train.velocity_tolerance",
    "rollout.batch_size",
    "rollout.keep_encodings",
    "train.keep_checkpoints",
    "reward.max_failure_share",
    "rollout.keep_groups",
    "grpo.ratio_tolerance",
)
# These leave the base model's evaluation valid, which may have taken hours.
FREE_UNTIL_FIRST_STEP = ("rollout.", "grpo.", "nft.", "train.", "reward.", "data.level")


class RunRecord(Record):
    """run.json"""

    format: int = FORMAT
    id: str
    recipe: Recipe
    inputs: dict[str, str]
    """Fingerprints of what the recipe only names: tasks, judge, starting adapter."""
    guarded: bool = False
    """Whether its tasks were checked for leaks before it began."""
    defaults: int = 1
    """The edition of the model's default settings that it began with."""

    @property
    def begun(self) -> ResumeInfo:
        return ResumeInfo(
            full_name(self.recipe.model.path), self.inputs.get(WEIGHTS), self.defaults
        )


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def latest(self) -> Path:
        return self.path / "checkpoints" / "latest"

    @property
    def encodings(self) -> Path:
        return self.path / "encodings"

    @property
    def saved_rounds(self) -> list[int]:
        folders = self.latest.parent.glob("round-[0-9][0-9][0-9][0-9]")
        return sorted(int(folder.name.removeprefix("round-")) for folder in folders)

    def checkpoint(self, round_: int) -> Path:
        return self.path / "checkpoints" / f"round-{round_:04}"

    def evaluation(self, round_: int, split: str) -> Path:
        return self.path / "eval" / f"round-{round_:04}" / split

    def alarm_file(self, round_: int) -> Path:
        return self.evaluation(round_, "dev").with_name("alarm.txt")

    def alarms(self, round_: int) -> list[str]:
        file = self.alarm_file(round_)
        return read_text(file).splitlines() if file.exists() else []

    def caveats(self, round_: int) -> list[Caveat]:
        """What is known against a round, beyond what its evaluation says."""
        return caveats_of(self.path) + [
            Caveat(kind=CaveatKind.ALARM, text=text) for text in self.alarms(round_)
        ]

    def rollouts(self, round_: int, step: int) -> Path:
        return self.path / "rollouts" / f"round-{round_:04}" / f"step-{step:05}"

    def record(self) -> RunRecord | None:
        file = self.path / "run.json"
        return read_record(RunRecord, file, FORMAT) if file.exists() else None

    def check(self, recipe: Recipe, inputs: dict[str, str]) -> None:
        """Refuse to mix two experiments in one set of curves."""
        if (earlier := self.record()) is None:
            ours = (self.path / "recipe.toml", self.metrics, self.report, self.latest.parent)
            if taken := [path.name for path in ours if path.exists()]:
                raise InputError(
                    f"{self.path} is not a run, but holds {', '.join(taken)}. Choose another --out."
                )
            return
        free = FREE if self.latest.exists() else FREE + FREE_UNTIL_FIRST_STEP
        old, new = _by_key(earlier.recipe), _by_key(recipe)
        changes = [
            f"{key} was {old[key]!r} and is now {new[key]!r}"
            for key in new
            if not key.startswith(free) and old[key] != new[key]
        ] or [f"{what} changed" for what in inputs if inputs[what] != earlier.inputs.get(what)]
        if changes:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(changes)}. "
                "Undo that to resume, or choose another --out."
            )
        if any(round_ > recipe.train.rounds for round_ in self.saved_rounds):
            raise InputError(
                f"train.rounds is {recipe.train.rounds}, but {self.path} is past that. "
                f"Resume with --train.rounds {earlier.recipe.train.rounds} or more."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = self.path / ".lock"
        busy = f"Another process is training in {self.path}. Stop it, or choose another --out."
        with sole_use(lock, busy):
            try:
                yield
            finally:
                if set(self.path.iterdir()) == {lock}:  # a run that never began leaves nothing
                    shutil.rmtree(self.path)

    def claim(self, recipe: Recipe, inputs: dict[str, str], defaults: int) -> RunRecord:
        earlier = self.record()
        run_id = earlier.id if earlier else secrets.token_hex(6)
        record = RunRecord(id=run_id, recipe=recipe, inputs=inputs, guarded=True, defaults=defaults)
        write_json(self.path / "run.json", record.model_dump(mode="json"))
        save_recipe(self.path / "recipe.toml", recipe)
        return record


def _by_key(recipe: Recipe) -> dict[str, Any]:
    return flatten(recipe.model_dump(mode="json"))


def evaluated_rounds(run: RunFolder) -> list[int]:
    return list(takewhile(lambda n: (run.evaluation(n, "test") / SCORES).exists(), count()))


def dev_overalls(run: RunFolder) -> dict[int, float]:
    """On the tasks that every round has verdicts for, so that no round wins by a failure."""
    tasks = {n: saved_scores(run.evaluation(n, "dev")).tasks for n in evaluated_rounds(run)}
    common = set.intersection(*map(set, tasks.values())) if tasks else set()
    if tasks and not common:
        raise InputError(f"No dev task of {run.path} was judged in every round. Run train again.")
    return {n: fmean(scores[task]["overall"] for task in common) for n, scores in tasks.items()}


def best_round(run: RunFolder) -> int | None:
    """Of those with a checkpoint. Test chooses nothing."""
    dev = dev_overalls(run)
    return max((n for n in dev if run.checkpoint(n).exists()), key=dev.__getitem__, default=None)


def kept_rollouts(run: RunFolder, data: Path) -> list[tuple[Task, Path]]:
    """In the order in which they were made. Each video's verdicts are in the .json beside it."""
    tasks = {task.id: task for task in load_tasks(data)}
    videos = sorted(run.path.glob("rollouts/round-*/step-*/group-*/*/[0-9]*.mp4"))
    if not videos:
        raise InputError(f"{run.path} has kept no rollouts. Train with rollout.keep_groups unset.")
    if unknown := next((video for video in videos if video.parent.name not in tasks), None):
        raise InputError(f"{data} lacks the task of {unknown}. Name the run's training data.")
    return [(tasks[video.parent.name], video) for video in videos]
