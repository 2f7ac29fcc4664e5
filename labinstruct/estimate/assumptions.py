"""Placeholders for what a dry run may not have yet: data folders, prompts and a frozen LoRA."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from PIL import Image

from labinstruct.data.coverage import BENCHMARK_SIZE
from labinstruct.data.folder import load_tasks
from labinstruct.data.task import Dimension, Importance, Item, Level, Task
from labinstruct.errors import InputError
from labinstruct.models.frozen_lora import FrozenLora
from labinstruct.models.hub import ON_THE_HUB, MissingLora
from labinstruct.models.negative_prompts import Published
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings, LoadingSettings
from labinstruct.reward.judges.prompt_file import BUILT_IN
from labinstruct.reward.judges.settings import JudgeSettings, MissingPrompt
from labinstruct.runs.folder import RunFolder
from labinstruct.train.begun import as_begun
from labinstruct.train.config import Recipe
from labinstruct.train.plan import Plan
from labinstruct.train.recipe_file import VIDEO_TABLES

PHOTO_SIZE = (16, 9)  # only its shape matters
TASKS_PER_LEVEL = {"train": 500, "dev": 32}
# These lengths, in characters, are close to those of the released tasks.
INSTRUCTION_LENGTH = {Level.L1: 450, Level.L2: 1100}
QUESTION_LENGTH = 110
PAPERS_PROMPT_LENGTH = 8500

G = TypeVar("G", bound=GenerationSettings)
L = TypeVar("L", bound=LoadingSettings)


@dataclass
class Assumptions:
    folder: Path
    """An empty folder for the placeholder photo."""
    notes: list[str] = field(default_factory=list)

    def plan(self, recipe: Recipe, out: Path, allow_leaks: bool = False) -> Plan:
        record, loading = RunFolder(out).record(), recipe.model
        recipe, assumed = as_begun(recipe, record), self._splits(recipe)
        test = assumed.get("test") or load_tasks(recipe.data.test)
        filled: dict[str, Any] = {
            table: self.negative_prompt(settings, loading.path, loading, record is not None)
            for table in VIDEO_TABLES
            if (settings := getattr(recipe, table))
        }
        for table, judge in recipe.judges_by_table.items():
            filled[table] = self.judge(judge, Path(recipe.data.test), test)
        recipe = recipe.model_copy(update=filled | {"model": self.frozen_lora(loading)})
        return Plan.of(recipe, out, allow_leaks, assumed)

    def _splits(self, recipe: Recipe) -> dict[str, list[Task]]:
        data, assumed = recipe.data, {}
        # `author` writes both, so a training set without its dev set is a mistake.
        if not Path(data.train).exists():
            given = [name for name in TASKS_PER_LEVEL if getattr(data, name)]
            missing = [name for name in given if not Path(getattr(data, name)).exists()]
            for name in missing:
                count = TASKS_PER_LEVEL[name]
                assumed[name] = self._tasks(name, dict.fromkeys(Level, count))
                self.notes.append(
                    f"data.{name} ({getattr(data, name)}) does not exist yet. Assumed: "
                    f"{2 * count:,} tasks in the benchmark's mix, half of them at Level 2."
                )
        if test := self.benchmark(Path(data.test), "data.test"):
            assumed["test"] = test
        return assumed

    def benchmark(self, data: Path | None, name: str) -> list[Task] | None:
        """Return placeholder tasks like the benchmark's, or None if the folder is ready for use."""
        if data is None or not data.exists():
            reason = f"{name} ({data}) does not exist yet" if data else f"{name} is not given"
        elif not any(task.first_frame.is_file() for task in load_tasks(data)):
            reason = f"{name} ({data}) has no first frames yet"
        else:
            return None
        self.notes.append(
            f"{reason}. Assumed: the benchmark's mix of 101 tasks at Level 1 and 103 at Level 2, "
            "with 16:9 photos."
        )
        return self._tasks("test", {level: count for level, (count, _) in BENCHMARK_SIZE.items()})

    def negative_prompt(
        self, settings: G, name: str, loading: LoadingSettings, is_begun: bool
    ) -> G:
        """Begun work has its negative prompt, and so downloads none."""
        model = Model.find(name, loading.revision, family=loading.family)
        file = settings.negative_prompt_file
        if file and not Path(file).expanduser().is_file():
            self._note(f"The negative prompt's file {file} is missing, and the run will need it.")
        elif not is_begun and (to_download := model.prompt_to_download(settings)):
            try:
                to_download.text()
                return settings
            except InputError as error:
                self._note(f"{error} The run will need it.")
        else:
            return settings
        vendors = model.spec.negative_prompt
        text = vendors.stand_in if isinstance(vendors, Published) else ""
        return settings.model_copy(update={"negative_prompt": text, "negative_prompt_file": None})

    def judge(self, judge: JudgeSettings, data: Path, tasks: Sequence[Task]) -> JudgeSettings:
        """The paper's prompt is long, so a placeholder counts its tokens while it is missing."""
        try:
            chosen = judge.for_tasks(data, tasks).prompt_file
            are_assumed = tasks[0].first_frame.parent == self.folder
            if judge.prompt_file or chosen != BUILT_IN or not are_assumed:
                return judge
        except MissingPrompt as missing:
            self._note(f"The run will need the judge's prompt. {missing}")
        file = self.folder / "prompt.txt"
        file.write_text(f"{_text(PAPERS_PROMPT_LENGTH)}\n\n{{{{QA_CHECKLIST_JSON}}}}")
        return judge.model_copy(update={"prompt_file": str(file)})

    def frozen_lora(self, loading: L) -> L:
        """Merged into the weights, it changes neither the memory nor the FLOPs."""
        name = loading.frozen_lora or ""
        try:
            frozen = FrozenLora.find(name, cached_only=True)
        except MissingLora:
            why = "is not downloaded yet" if name.startswith(ON_THE_HUB) else "is missing"
            self._note(f"The frozen LoRA {name} {why}, and the run will need it.")
            return loading.model_copy(update={"frozen_lora": None})
        return frozen.named_in(loading) if frozen else loading

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _tasks(self, split: str, counts: dict[Level, int]) -> list[Task]:
        photo = self.folder / "photo.png"
        Image.new("RGB", PHOTO_SIZE).save(photo)
        tasks = []
        for level, count in counts.items():
            official_tasks, official_items = BENCHMARK_SIZE[level]
            checklist = tuple(
                Item(
                    qa_id=f"q{number:02}",
                    dimension=Dimension.ACTION_FIDELITY,
                    importance=Importance.STANDARD,
                    question=_text(QUESTION_LENGTH),
                )
                for number in range(round(official_items / official_tasks))
            )
            instruction = _text(INSTRUCTION_LENGTH[level])
            ids = (f"assumed_{split}_{level}_{number}" for number in range(count))
            tasks += [Task(id_, level, instruction, checklist, photo) for id_ in ids]
        return tasks


@contextmanager
def assuming() -> Iterator[Assumptions]:
    with TemporaryDirectory() as scratch:
        yield Assumptions(Path(scratch))


def _text(length: int) -> str:
    return "".join(islice(cycle("pour "), length))
