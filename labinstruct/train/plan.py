"""Everything about a run that can be checked before a model is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from labinstruct.benchmark.folder import load_tasks, prepared, require_inputs, spread
from labinstruct.benchmark.leaks import Split
from labinstruct.benchmark.task import Task
from labinstruct.caveats import (
    CONTAMINATED,
    Caveat,
)
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import Evaluation
from labinstruct.files import digest
from labinstruct.models.adapter_files import adapter_fingerprint, rank_and_alpha
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationParams, params_per_level
from labinstruct.reward.judges import Identity
from labinstruct.runs.folder import WEIGHTS, RunFolder
from labinstruct.train.config import LoraSettings, Recipe
from labinstruct.train.guard import guard

SPLITS = ("train", "dev", "test")


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With the model's defaults filled in."""
    folder: RunFolder
    model: Model
    training_tasks: list[Task]
    held_out: dict[str, list[Task]]
    """dev and test."""
    caveats: list[Caveat]
    inputs: dict[str, str]
    contamination: list[str]
    """What the training shares with held-out tasks."""
    leak_warnings: list[str]

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        out: Path,
        allow_leaks: bool = False,
        assumed: Mapping[str, list[Task]] | None = None,
    ) -> Self:
        """`assumed` tasks stand in for the splits that a dry run does not have yet."""
        data, assumed = recipe.data, assumed or {}
        folders = {name: Path(getattr(data, name)) for name in SPLITS}
        splits = whole = {name: assumed.get(name) or load_tasks(folders[name]) for name in SPLITS}
        if data.only_prepared:
            splits = {name: prepared(tasks) for name, tasks in whole.items()}
        if not (training := [task for task in splits["train"] if data.level in (None, task.level)]):
            raise InputError(f"data.level is {data.level}, but {data.train} has no such task.")
        held_out = {name: spread(splits[name], recipe.eval.limit) for name in ("dev", "test")}
        used = {"train": training, **held_out}
        for tasks in used.values():
            require_inputs(tasks)
        # A task is held out even if this run does not score it: another evaluation will.
        guarded = {
            name: Split(whole[name], folders[name]) for name in held_out if name not in assumed
        }
        folder, trained = RunFolder(out.resolve()), Split(training, folders["train"])
        leaks: list[str] = []
        warnings: list[str] = []
        if "train" not in assumed:
            leaks, warnings = guard(recipe, folder, trained, guarded, allow_leaks)

        record = folder.record()
        begun = record.begun if record else None
        model = Model.find(recipe.model.path, recipe.model.revision, begun, recipe.model.family)
        model.require_packages(recipe.model)
        completed = {
            "rollout": model.complete(recipe.rollout, "rollout."),
            "eval": model.complete(recipe.eval, "eval."),
        }
        recipe = recipe.model_copy(update=completed)

        inputs = {f"the tasks in data.{name}": _fingerprint(splits[name]) for name in splits}
        inputs[WEIGHTS] = model.revision
        if recipe.lora.init:
            _check_start(Path(recipe.lora.init), recipe.lora)
            inputs["the adapter in lora.init"] = adapter_fingerprint(Path(recipe.lora.init))
        folder.check(recipe, inputs)
        caveats = [CONTAMINATED] * bool(leaks) + model.caveats(held_out["test"], recipe.eval)
        return cls(recipe, folder, model, training, held_out, caveats, inputs, leaks, warnings)

    def warnings(self) -> list[str]:
        """What is legal, but likely to waste the run."""
        from labinstruct.models.advice import training_warnings, video_warnings  # loads torch

        model, recipe = self.model, self.recipe
        warnings = [
            *self.leak_warnings,
            *video_warnings(model, self.training_tasks, recipe.rollout, "Rollouts"),
            *video_warnings(model, self.held_out_tasks, recipe.eval, "Evaluation videos"),
            *training_warnings(model, recipe.rollout, recipe.rollout.window),
        ]
        return list(dict.fromkeys(warnings))

    def inputs_with(self, judge: Identity) -> dict[str, str]:
        inputs = self.inputs | {"the judge's prompt": judge.prompt}
        if "distilled" in judge.options:
            inputs["the distilled judge"] = str(judge.options["distilled"])
        return inputs

    def evaluation(self, round_: int, split: str) -> Evaluation:
        folder = self.folder.evaluation(round_, split)
        return Evaluation(folder, self.held_out[split], self.caveats, self.recipe.eval.samples)

    def shots(self) -> list[tuple[Task, GenerationParams]]:
        """One of each length that the run will make."""
        rollouts = params_per_level(self.training_tasks, self.rollout_params)
        return rollouts + params_per_level(self.held_out_tasks, self.evaluation_params)

    @property
    def held_out_tasks(self) -> list[Task]:
        return [task for tasks in self.held_out.values() for task in tasks]

    @property
    def steps(self) -> int:
        return self.recipe.train.rounds * self.recipe.train.steps_per_round

    def rollout_params(self, task: Task) -> GenerationParams:
        return self.model.params(task, self.recipe.rollout)

    def evaluation_params(self, task: Task) -> GenerationParams:
        return self.model.params(task, self.recipe.eval)


def _check_start(folder: Path, lora: LoraSettings) -> None:
    rank, alpha = rank_and_alpha(folder)
    if (rank, alpha) != (lora.rank, lora.alpha):
        raise InputError(
            f"lora.init names an adapter of rank {rank} and alpha {alpha:g}. "
            f"Set lora.rank = {rank} and lora.alpha = {alpha:g}."
        )


def _fingerprint(tasks: Sequence[Task]) -> str:
    def of_one(task: Task) -> str:
        photo = task.first_frame.read_bytes() if task.first_frame.is_file() else b""
        items = (item.model_dump_json() for item in task.checklist)
        return digest(task.id, task.level, task.instruction, photo, *items)

    return digest(*map(of_one, tasks))
