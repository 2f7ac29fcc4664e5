"""Everything about a run that can be checked before a model is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from labinstruct import fingerprints
from labinstruct.caveats import CHOSEN_BY_TEST, CONTAMINATED, TRAINED_ON_SYNTHETIC, Caveat, printed
from labinstruct.data.contamination import caveats_of, reasons_in
from labinstruct.data.folder import (
    load_tasks,
    prepared,
    require_inputs,
    spread,
)
from labinstruct.data.groups import is_synthetic, source_of, states_source
from labinstruct.data.leaks import Split, edited_copies, find_leaks
from labinstruct.data.splits import Links, one_recording, split_sources
from labinstruct.data.task import Task
from labinstruct.data.trained_on import History, Seen
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.planner import Planner
from labinstruct.eval.stepwise import StepwiseGenerator, require_chainable
from labinstruct.files import digest, sampled_digest
from labinstruct.models.adapter_files import adapter_fingerprint, rank_and_alpha
from labinstruct.models.base import Generator
from labinstruct.models.frozen_lora import FrozenLora, require_base_of
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationParams, params_per_level
from labinstruct.models.whole_inputs import marks_of_cuts, require_whole
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.terms import RewardFunction
from labinstruct.runs.folder import (
    FINAL,
    FROZEN_LORA,
    HELD_OUT,
    INITIAL_ADAPTER,
    WEIGHTS,
    RunFolder,
    RunRecord,
    is_tested,
)
from labinstruct.train.begun import as_begun, begun_guidance
from labinstruct.train.clips import Clips, find_clips
from labinstruct.train.config import (
    DataSettings,
    EvalSettings,
    FinalEvalSettings,
    LoraSettings,
    ModelSettings,
    Recipe,
)
from labinstruct.train.objectives.loading import objective_class, objective_code, with_objective
from labinstruct.train.recipe_file import VIDEO_TABLES
from labinstruct.train.window import with_window

if TYPE_CHECKING:
    from labinstruct.train.objectives.base import Supervised

SPLITS = ("train", "dev", "test")
LEAK_MARKS = (CONTAMINATED, CHOSEN_BY_TEST)
MAX_DEV_SHARE = 0.2
REFERENCE_CLIPS = "data.train/video_clips"


@dataclass(frozen=True)
class EvaluationPlan:
    """Held-out tasks, and the table of the recipe by which they are evaluated."""

    table: str
    settings: EvalSettings | FinalEvalSettings
    model: Model
    splits: Mapping[str, list[Task]]
    caveats: list[Caveat]

    @property
    def tasks(self) -> list[Task]:
        return [task for tasks in self.splits.values() for task in tasks]

    def params(self, task: Task) -> GenerationParams:
        return self.model.params(task, self.settings)

    def clip_params(self, task: Task) -> GenerationParams:
        """Return what one run of the pipeline makes: the video, or one of its segments."""
        return self.settings.of_a_clip(self.params(task))

    def only(self, splits: Sequence[str]) -> Self:
        return replace(self, splits={split: self.splits[split] for split in splits})


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """The recipe with the model's defaults filled in."""
    folder: RunFolder
    model: Model
    frozen_lora: FrozenLora | None
    reward_function: RewardFunction
    training_tasks: list[Task]
    clips: Clips | None
    """What supervised training uses and leaves out."""
    held_out: dict[str, list[Task]]
    """The tasks of dev and of test that the rounds evaluate."""
    dev_tasks: list[str] | None
    """The ids of the tasks that were taken out of data.train, if the recipe has no data.dev."""
    inputs: dict[str, str]
    """Fingerprints of what the recipe only names: tasks, weights, the judge's prompt and code."""
    leaks: list[str]
    """What the training shares with held-out tasks. Any entry makes the run contaminated."""
    overlap_with_test: list[str]
    """What dev shares with test. Any entry means that test helps to choose the checkpoint."""
    history: History
    """What the run's adapters will know of their training."""
    clips_content: str | None
    """A fingerprint of all the bytes of the clips that supervised training uses."""
    caveats: list[Caveat]
    """The caveats on the rounds' evaluations."""
    final: EvaluationPlan | None
    planner: Planner | None
    """It is there if the rollouts or an evaluation are stepwise."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        out: Path,
        allow_leaks: bool = False,
        assumed: Mapping[str, list[Task]] | None = None,
    ) -> Self:
        """`assumed` tasks stand in for the splits that a dry run does not have yet."""
        recipe = with_objective(recipe)
        reward_function = RewardFunction(recipe.reward)
        folder, data, assumed = RunFolder(out.resolve()), recipe.data, assumed or {}

        record = folder.record()
        given = [name for name in SPLITS if getattr(data, name)]
        whole = {name: assumed.get(name) or load_tasks(getattr(data, name)) for name in given}
        if not data.dev:
            whole |= _carve_dev(whole["train"], data, record, is_assumed="train" in assumed)
        recipe = with_judges_for(as_begun(recipe, record), whole["test"])
        splits = {name: prepared(whole[name]) for name in SPLITS} if data.only_prepared else whole
        training = [task for task in splits["train"] if data.level in (None, task.level)]
        if not training:
            raise InputError(f"data.level is {data.level}, but {data.train} has no such task.")
        files, candidates = None, training
        if recipe.is_supervised and "train" not in assumed:
            files = find_clips(recipe, training, {name: whole[name] for name in HELD_OUT})
            training = [task for task in training if task.id in files]
        held_out = {name: spread(splits[name], recipe.eval.limit) for name in ("dev", "test")}
        for tasks in (training, *held_out.values()):
            require_inputs(tasks)

        folders = {name: Path(getattr(data, name) or data.train) for name in SPLITS}
        # A task is held out even if this run does not score it: another evaluation will.
        guarded = {
            name: Split([] if assumed.keys() & {name, "train"} else whole[name], folders[name])
            for name in held_out
        }
        own = Split([] if "train" in assumed else training, folders["train"])
        # A refusal cannot undo the steps that a run has taken, so that run is marked instead.
        accepted = LEAK_MARKS if allow_leaks or folder.has_trained else caveats_of(folder.path)
        reasons = _own_leaks(own, guarded, accepted)

        resume = record.resume_info if record else None
        model = Model.find(recipe.model.path, recipe.model.revision, resume, recipe.model.family)
        model.require_packages(recipe.model)
        if recipe.is_supervised and not hasattr(model.family_class, "encode_video"):
            raise InputError(
                f"train.objective is {recipe.train.objective}, but the family {model.family} has "
                "no method encode_video. Add it, or choose another objective."
            )
        frozen = FrozenLora.find(recipe.model.frozen_lora)
        parents = (recipe.lora.init, frozen and frozen.path, files and data.clips)
        inherited = _add_inherited_leaks(reasons, parents, guarded, accepted)
        completed = {
            table: model.complete(settings, f"{table}.", begun_guidance(record, table))
            for table in VIDEO_TABLES
            if (settings := getattr(recipe, table))
        }
        if recipe.is_supervised:
            completed["rollout"] = completed["rollout"].model_copy(update={"stepwise": False})
        recipe = with_window(recipe.model_copy(update=completed), model, record)
        planner = (
            Planner.of(recipe.planner, recipe.judge, folder.path) if recipe.is_stepwise else None
        )
        for each in (recipe.rollout, recipe.eval, recipe.final_eval):
            if each and each.stepwise:
                require_chainable(model, each)
        clips = Clips.of(candidates, files, recipe) if files else None
        training = clips.tasks if clips else training

        leaks, overlap = (
            [*dict.fromkeys(reasons_in(folder.path, mark) + reasons[mark])] for mark in LEAK_MARKS
        )
        marks = [mark for mark, why in ((CONTAMINATED, leaks), (CHOSEN_BY_TEST, overlap)) if why]
        if any(map(is_synthetic, training)) or TRAINED_ON_SYNTHETIC in inherited.caveats:
            marks.append(TRAINED_ON_SYNTHETIC)
        trained, dev = own.part(training), guarded["dev"].part(held_out["dev"])
        this_run = History.of(trained, dev, guarded["test"].tasks, recipe.train.rounds)
        history = History.joined([this_run, inherited], marks)
        if "train" not in assumed:
            require_whole(model, recipe.rollout.given_whole(training), recipe.rollout, "rollout.")
            require_whole(model, recipe.eval.given_whole(held_out["dev"]), recipe.eval, "eval.")
        if "test" not in assumed:
            require_whole(model, recipe.eval.given_whole(held_out["test"]), recipe.eval, "eval.")
        marks += recipe.model.caveats() + (clips.caveats if clips else [])
        marks += marks_of_cuts(model, training, recipe.rollout)
        marks += planner.identity.marks if planner else []
        final = None
        if settings := recipe.final_eval:
            require_inputs(tasks := spread(splits["test"], settings.limit))
            if "test" not in assumed:
                require_whole(model, settings.given_whole(tasks), settings, "final_eval.")
            caveats = marks + settings.labels + model.caveats(tasks, settings)
            final = EvaluationPlan("final_eval", settings, model, {FINAL: tasks}, caveats)
        return cls(
            recipe=recipe,
            folder=folder,
            model=model,
            frozen_lora=frozen,
            reward_function=reward_function,
            training_tasks=training,
            clips=clips,
            held_out=held_out,
            dev_tasks=None if data.dev else [task.id for task in whole["dev"]],
            inputs=_fingerprints(recipe, model, frozen, splits, clips),
            leaks=leaks,
            overlap_with_test=overlap,
            history=history,
            clips_content=_content_of(clips, Path(data.clips or data.train)) if clips else None,
            caveats=marks + recipe.eval.labels + model.caveats(held_out["test"], recipe.eval),
            final=final,
            planner=planner,
        )

    @property
    def notes(self) -> list[str]:
        """The texts of the caveats. One that holds for only one of two tables names that table."""
        plans = self.evaluation_plans
        shared = [caveat for caveat in self.caveats if all(caveat in p.caveats for p in plans)]
        own = {p.table: printed([c for c in p.caveats if c not in shared]) for p in plans}
        return [*printed(shared), *(f"[{table}] {line}" for table in own for line in own[table])]

    @property
    def evaluation_plans(self) -> list[EvaluationPlan]:
        """That of the rounds, and then that of the final evaluation, if there is one."""
        rounds = EvaluationPlan("eval", self.recipe.eval, self.model, self.held_out, self.caveats)
        return [rounds, self.final] if self.final else [rounds]

    def evaluation_plan(self, split: str) -> EvaluationPlan:
        return next(each for each in self.evaluation_plans if split in each.splits)

    def splits_of(self, round_: int) -> list[str]:
        """Return the splits that a round evaluates, whichever round dev chooses."""
        splits = ["dev"]
        if is_tested(round_, self.recipe.train.rounds, self.recipe.eval.test_every):
            splits.append("test")
        if self.final and round_ == 0:
            splits.append(FINAL)
        return splits

    def evaluation(self, round_: int, split: str) -> Evaluation:
        folder, planned = self.folder.evaluation(round_, split), self.evaluation_plan(split)
        return Evaluation(folder, planned.splits[split], planned.caveats, planned.settings.samples)

    def wrap(self, generator: Generator, planned: EvaluationPlan) -> Generator:
        """Make the generator stepwise, if the table says so. The reward's judge picks."""
        if not (self.planner and planned.settings.stepwise):
            return generator
        picker = self.recipe.judge.identity()
        return StepwiseGenerator.around(generator, planned.settings, self.planner, picker)

    def example_videos(self, judge: JudgeSettings) -> list[tuple[Task, GenerationParams]]:
        """Return a task and its parameters for each kind of video that this judge will see."""
        videos = []
        if judge is self.recipe.judge and not self.recipe.is_supervised:
            videos += params_per_level(self.training_tasks, self.rollout_params)
        for planned in self.evaluation_plans:
            own = [split for split in planned.splits if self.recipe.judge_of(split) is judge]
            videos += params_per_level(planned.only(own).tasks, planned.params)
        return videos

    @property
    def loading(self) -> ModelSettings:
        settings = self.recipe.model
        return self.frozen_lora.named_in(settings) if self.frozen_lora else settings

    @property
    def held_out_tasks(self) -> list[Task]:
        return [task for tasks in self.held_out.values() for task in tasks]

    @property
    def steps(self) -> int:
        return self.recipe.train.rounds * self.recipe.train.steps_per_round

    def rollout_params(self, task: Task) -> GenerationParams:
        params = self.model.params(task, self.recipe.rollout)
        if self.recipe.is_supervised:
            objective = cast("type[Supervised[Any]]", objective_class(self.recipe.train.objective))
            return params.model_copy(update={"steps": objective.schedule_steps, "guidance": 1.0})
        return self.recipe.rollout.of_a_clip(params)

    def evaluation_params(self, task: Task) -> GenerationParams:
        return self.model.params(task, self.recipe.eval)


def with_judges_for(recipe: Recipe, test: Sequence[Task]) -> Recipe:
    """The reward and dev get the test folder's prompt too, so that all scores mean the same."""
    data, judges = Path(recipe.data.test), recipe.judges_by_table.items()
    return recipe.model_copy(update={name: judge.for_tasks(data, test) for name, judge in judges})


def _carve_dev(
    tasks: list[Task], data: DataSettings, record: RunRecord | None, is_assumed: bool
) -> dict[str, list[Task]]:
    """A begun run keeps its dev tasks."""
    size, whole = min(data.dev_tasks, MAX_DEV_SHARE * len(tasks)), Split(tasks, Path(data.train))

    def dev_by(links: Links) -> list[Task]:
        of_source = split_sources(whole, size, {}, links)
        return [task for task in tasks if of_source[source_of(task)] == "dev"]

    def is_as_begun(dev: list[Task], fingerprint: str | None) -> bool:
        used = [task for task in dev if task.first_frame.is_file() or not data.only_prepared]
        return _digest_of_tasks(used) == fingerprint

    if is_assumed:  # these tasks share one photo, and so would count as one source
        dev = spread(tasks, round(size))
    elif record and record.dev_tasks:
        dev = [task for task in tasks if task.id in record.dev_tasks]
    elif record:  # it has only a fingerprint of them, and fewer links may have decided them
        fewer: list[Links] = [lambda *_: (), edited_copies]
        found = map(dev_by, fewer)
        dev = next((each for each in found if is_as_begun(each, record.inputs.get("data.dev"))), [])
    else:
        dev = []
    if not (dev := dev or dev_by(one_recording)):
        why = (
            "come from one source video"
            if all(map(states_source, tasks))
            else "come from one source video, or state no source and show much the same view"
        )
        raise InputError(
            f"data.dev is not set, and all tasks of {data.train} {why}, so none can be held out. "
            "If they are from several recordings, name those in the `source` column of the table "
            "for `author`, or as source_video_id in each spec. Otherwise, add tasks from another "
            "recording, or set data.dev."
        )
    in_dev = {task.id for task in dev}
    return {"train": [task for task in tasks if task.id not in in_dev], "dev": dev}


def _own_leaks(
    training: Split, held_out: Mapping[str, Split], accepted: Sequence[Caveat]
) -> dict[Caveat, list[str]]:
    """Return the reasons for each mark of a leak. Refuse one whose mark is not accepted."""
    leaks = find_leaks(training, held_out)
    if leaks.pairs and CONTAMINATED not in accepted:
        raise InputError(
            f"data.train shares material with held-out tasks:\n{leaks}\n"
            f"Take these tasks out of {training.folder}. To train on them anyway, pass "
            "--allow-leaks: every result of the run is then marked as contaminated."
        )
    overlap = find_leaks(held_out["dev"], {"test": held_out["test"]})
    if overlap.pairs and CHOSEN_BY_TEST not in accepted:
        raise InputError(
            f"Dev chooses the round, but shares material with the held-out test tasks:\n{overlap}\n"
            f"Take these tasks out of {held_out['dev'].folder}. To let test choose anyway, pass "
            "--allow-leaks: every result of the run then says so."
        )
    return {CONTAMINATED: leaks.pairs, CHOSEN_BY_TEST: overlap.pairs}


def _add_inherited_leaks(
    reasons: dict[Caveat, list[str]],
    parents: Sequence[Any],
    held_out: Mapping[str, Split],
    accepted: Sequence[Caveat],
) -> History:
    """Check the adapters that the run learns from in the same way, and return their history."""
    which = "the adapter in lora.init, model.frozen_lora or data.clips"
    adapters = [Path(parent) for parent in parents if parent]
    for name, split in held_out.items():
        seen = Seen.by(adapters, split)
        if name == "dev":  # the same tasks may choose again
            seen = replace(seen, chose={})
        seen.refuse(which, f"Take them out of {split.folder}.", accepted)
        for mark, found in ((CONTAMINATED, seen.trained), (CHOSEN_BY_TEST, seen.chose)):
            reasons[mark] += [f"{name}'s {id_} and {which}: {why}" for id_, why in found.items()]
            if mark in seen.history.caveats:
                reasons[mark].append(f"{which} has this mark")
    return seen.history


def _content_of(clips: Clips, folder: Path) -> str:
    return fingerprints.of_files(folder, clips.files.values())


def _fingerprints(
    recipe: Recipe,
    model: Model,
    frozen: FrozenLora | None,
    splits: Mapping[str, list[Task]],
    clips: Clips | None,
) -> dict[str, str]:
    inputs = {f"data.{name}": _digest_of_tasks(splits[name]) for name in splits}
    inputs |= {WEIGHTS: model.revision, **objective_code(recipe)}
    if clips:
        inputs[REFERENCE_CLIPS] = digest(*map(sampled_digest, clips.files.values()))
    if model.family_code:
        inputs["model.family"] = model.family_code
    if recipe.lora.init:
        _check_initial_adapter(Path(recipe.lora.init), recipe.lora)
        require_base_of(Path(recipe.lora.init), frozen, "model.frozen_lora")
        inputs[INITIAL_ADAPTER] = adapter_fingerprint(Path(recipe.lora.init))
    if frozen:
        inputs[FROZEN_LORA] = frozen.fingerprint
    for name, settings in (("judge", recipe.judge), ("test_judge", recipe.test_judge)):
        if settings is None:
            continue
        judge = settings.identity()
        inputs[f"{name}.prompt_file"] = judge.prompt
        if "distilled" in judge.options:
            inputs[f"{name}.model"] = str(judge.options["distilled"])
        if settings.kind == "custom":
            inputs[f"{name}.model"] = digest(str(judge))
    return inputs


def _check_initial_adapter(folder: Path, lora: LoraSettings) -> None:
    rank, alpha = rank_and_alpha(folder)
    if (rank, alpha) != (lora.rank, lora.alpha):
        raise InputError(
            f"lora.init names an adapter of rank {rank} and alpha {alpha:g}. "
            f"Set lora.rank = {rank} and lora.alpha = {alpha:g}."
        )


def _digest_of_tasks(tasks: Sequence[Task]) -> str:
    def of_one(task: Task) -> str:
        photo = task.first_frame.read_bytes() if task.first_frame.is_file() else b""
        items = (item.model_dump_json() for item in task.checklist)
        return digest(task.id, task.level, task.instruction, photo, *items)

    return digest(*map(of_one, tasks))
