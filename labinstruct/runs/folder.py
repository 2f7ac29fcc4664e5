"""A run's folder: where its files are, what it recorded, and which round is best."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import ConfigDict, Field

from labinstruct import migrations
from labinstruct.caveats import CHOSEN_BY_TEST, Caveat, CaveatKind
from labinstruct.data.contamination import caveats_of
from labinstruct.data.folder import load_tasks
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import SCORES, SavedScores
from labinstruct.eval.evaluation import SECOND_JUDGE as SECOND_JUDGE
from labinstruct.eval.rules import REUSE_VIDEO, shared_tasks
from labinstruct.eval.spec import EvalSpec
from labinstruct.files import read_text
from labinstruct.models.adapter_files import adapter_files, adapter_fingerprint
from labinstruct.models.base import ResumeInfo
from labinstruct.models.registry import full_name
from labinstruct.reward.judges import Identity
from labinstruct.runs.metrics_file import MetricsFile
from labinstruct.runs.stops_file import StopsFile
from labinstruct.schema import Record, validate

WEIGHTS, INITIAL_ADAPTER, FROZEN_LORA = "model.path", "lora.init", "model.frozen_lora"
HELD_OUT = ("dev", "test")
FINAL = "final"
"""The split that holds test at the settings of [final_eval]."""
SCORED_SPLITS = (*HELD_OUT, FINAL)
TEST_JUDGE = "test_judge"
JUDGES = ("judge", SECOND_JUDGE, TEST_JUDGE, "planner")
"""The tables that have the keys of a judge."""
SECOND_DEV = f"dev/{SECOND_JUDGE}"


class StoredTable(Record):
    """A table of a stored recipe. Its other keys are kept as they are, without being checked."""

    model_config = ConfigDict(extra="allow")


class StoredModel(StoredTable):
    path: str


class StoredData(StoredTable):
    train: str
    dev: str | None = None
    test: str


class StoredLora(StoredTable):
    rank: int
    alpha: float
    init: str | None = None


class StoredRecipe(StoredTable):
    """A run's recipe as plain data. Reading it imports neither torch nor a user's code."""

    model: StoredModel
    data: StoredData
    lora: StoredLora


class RunRecord(Record):
    """The content of run.json."""

    format: int = migrations.RUN_FORMAT
    id: str
    recipe: StoredRecipe
    inputs: dict[str, str]
    """Fingerprints of what the recipe only names, by its key: tasks, weights, prompts and code."""
    judges: dict[str, Identity] = Field(default_factory=dict)
    """Each judge with its server and weights, by the name of its table."""
    dev_tasks: list[str] | None = None
    """The ids of the tasks that were taken out of data.train, if the recipe has no data.dev."""
    same_area_families: tuple[str, ...] = ()
    """The families whose videos have the area of 480p in this run, whatever their own size is."""
    renames_loras: bool
    """Whether its Wan LoRAs are applied by our own table of names, with all their tensors."""
    cuts_inputs: bool = False
    """Whether its photos are cropped to the size, and its instructions are cut to fit."""
    model_content: str | None = None
    """A fingerprint of all of the model's folder. A Hub model has its commit among the inputs."""
    clips_content: str | None = None
    """A fingerprint of all the bytes of the reference clips that it learns from."""
    dtype: str | None = None
    """The precision that model.dtype stands for."""
    reward_code: dict[str, str] = Field(default_factory=dict)
    """The fingerprint of each reward term that is the user's own function, by name."""
    family: str | None = None
    usage: str | None = None
    """The Python snippet that loads the adapter, if the family has one."""
    objective: str
    """The objective's title."""
    supervised: bool = False
    """Whether the objective learns from reference clips, and not from a reward."""
    final_usage: str | None = None
    """The same snippet as `usage`, with the settings of [final_eval]."""

    @property
    def has_another_test_judge(self) -> bool:
        recipe = self.recipe.model_dump()
        test_judge = recipe.get("test_judge")
        return test_judge is not None and test_judge["model"] != recipe["judge"]["model"]

    def settings_of(self, split: str) -> dict[str, Any]:
        """Return the table by which a split is evaluated. It is empty if the recipe lacks it."""
        return getattr(self.recipe, "final_eval" if split == FINAL else "eval", None) or {}

    @property
    def dev_is_test(self) -> bool:
        dev, test = (self.inputs.get(f"data.{split}") for split in HELD_OUT)
        return dev is not None and dev == test

    @property
    def resume_info(self) -> ResumeInfo:
        model = full_name(self.recipe.model.path)
        revision = self.inputs.get(WEIGHTS)
        return ResumeInfo(
            model,
            revision,
            self.same_area_families,
            self.renames_loras,
            cuts_inputs=self.cuts_inputs,
        )


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def recipe_file(self) -> Path:
        return self.path / "recipe.toml"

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
    def segments(self) -> Path:
        """It holds the first frames and the encodings of one step's segments."""
        return self.encodings / "segments"

    @property
    def saved_rounds(self) -> list[int]:
        return _rounds_in(self.latest.parent)

    @property
    def rounds_with_videos(self) -> list[int]:
        """The rounds whose evaluation has at least begun."""
        return _rounds_in(self.path / "eval")

    @property
    def has_trained(self) -> bool:
        return self.latest.exists() or any([*self.saved_rounds, *self.rounds_with_videos])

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
        """Return the caveats on a round that its evaluation does not hold itself."""
        caveats, record = caveats_of(self.path), self.record()
        if record and record.dev_is_test and CHOSEN_BY_TEST not in caveats:
            caveats.append(CHOSEN_BY_TEST)
        caveats += StopsFile(self.path).caveats(round_)
        return caveats + [Caveat(kind=CaveatKind.ALARM, text=text) for text in self.alarms(round_)]

    def has_scores(self, round_: int, split: str) -> bool:
        return (self.evaluation(round_, split) / SCORES).exists()

    def is_evaluated(self, round_: int) -> bool:
        """Dev is the only split that every round has."""
        return self.has_scores(round_, "dev")

    def skipped_test(self, round_: int) -> bool:
        """Say whether a round lacks test scores because of eval.test_every, and not by a loss."""
        if self.has_scores(round_, "test") or not (record := self.record()):
            return False
        rounds = record.recipe.model_dump()["train"]["rounds"]
        return not is_tested(round_, rounds, record.settings_of("test").get("test_every", 1))

    def rollouts(self, round_: int, step: int) -> Path:
        return self.path / "rollouts" / f"round-{round_:04}" / f"step-{step:05}"

    def record(self, for_card_of: Path | None = None) -> RunRecord | None:
        """The model card of a checkpoint needs the record's `family` and `usage`."""
        if not (file := self.record_file).exists():
            return None
        return validate(RunRecord, migrations.run_record(file, for_card_of), file)


def is_tested(round_: int, rounds: int, test_every: int) -> bool:
    return round_ % test_every == 0 or round_ == rounds


def evaluated_rounds(run: RunFolder, split: str = "dev") -> list[int]:
    return [n for n in run.rounds_with_videos if run.has_scores(n, split)]


def reported_split(run: RunFolder, rounds: Iterable[int]) -> str:
    """Return the split in which to show these rounds together, so that they share settings."""
    return FINAL if all(run.has_scores(round_, FINAL) for round_ in rounds) else "test"


def require_scores_of(run: RunFolder, round_: int, split: str = "dev") -> None:
    """Refuse a round whose scores are missing, or belong to another adapter than its own."""
    again = "Run the same `train` command again, which evaluates that round."
    if split == "test" and run.is_evaluated(round_) and run.skipped_test(round_):
        tested = ", ".join(map(str, evaluated_rounds(run, "test")))
        raise InputError(
            f"Round {round_} of {run.path} has no test scores, because of eval.test_every. "
            f"These rounds have them: {tested}."
        )
    if split == FINAL and not run.has_scores(round_, FINAL):
        raise InputError(
            f"Round {round_} of {run.path} has no final evaluation. With [final_eval], round 0 "
            "gets one at the start of the run, and the round that dev chose at its end."
        )
    if not (run.is_evaluated(round_) and run.has_scores(round_, split)):
        raise InputError(f"The evaluation of round {round_} is missing from {run.path}. {again}")
    record = run.record()
    if record is None or (round_ and not run.checkpoint(round_).exists()):
        return
    expected = {
        "revision": record.inputs.get(WEIGHTS),
        "frozen_lora": record.inputs.get(FROZEN_LORA),
        "adapter": record.inputs.get(INITIAL_ADAPTER),
    }
    if round_:
        files = [file.stat() for file in adapter_files(run.checkpoint(round_))]
        state = tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in files)
        expected["adapter"] = _fingerprint(run.checkpoint(round_), state)
    for each in filter(partial(run.has_scores, round_), SCORED_SPLITS):
        folder = run.evaluation(round_, each)
        if not (system := SavedScores.of(folder).origin):
            continue
        settings = record.settings_of(FINAL) if each == FINAL else {}
        known = {key: v for key, v in settings.items() if key in system and v is not None}
        REUSE_VIDEO.require(
            f"The evaluation in {folder} is not that of round {round_}. It",
            EvalSpec(system),
            EvalSpec(system | expected | known),
            f"Remove {folder if each == FINAL else folder.parent}. {again}",
        )


@lru_cache(maxsize=1024)
def _fingerprint(checkpoint: Path, state_of_files: object) -> str:
    """A command opens a round many times, and an adapter can have a gigabyte."""
    return adapter_fingerprint(checkpoint)


def barred_rounds(run: RunFolder) -> set[int]:
    """Return the rounds that are not chosen, because the second judge's alarm fired in them.

    A run with alarm.stop = false goes on despite the alarm, and takes one if it has no other.
    """
    trained = {n for n in evaluated_rounds(run) if n}
    alarmed, record = {n for n in trained if run.alarms(n)}, run.record()
    goes_on = record and not getattr(record.recipe, "alarm", {}).get("stop")
    return set() if goes_on and alarmed == trained else alarmed


def dev_overalls(run: RunFolder) -> dict[int, float]:
    """Score round 0 and the rounds that compete, on the tasks that were judged in all of them."""
    rounds = sorted(set(evaluated_rounds(run)) - barred_rounds(run))
    if not (scores := {n: SavedScores.of(run.evaluation(n, "dev")) for n in rounds}):
        return {}
    # A task with one unjudged sample has a mean of its others, which is not its score.
    lacking = {n: {Path(video).name for video in each.unjudged} for n, each in scores.items()}
    reasons = (
        f" round {n}, dev, {v}: {why}." for n, s in scores.items() for v, why in s.unjudged.items()
    )
    shared = shared_tasks(
        {f"round {n}": each.tasks.keys() - lacking[n] for n, each in scores.items()},
        max(len(each.tasks.keys() | lacking[n]) for n, each in scores.items()),
        f"So dev cannot choose a round of {run.path}. Run the same `train` command again, which "
        f"judges the missing videos, such as{next(reasons, ' those in scores.json.')}",
    )
    return {n: fmean(s.tasks[task]["overall"] for task in shared) for n, s in scores.items()}


def why_no_choice(run: RunFolder) -> str | None:
    """Say if too few dev tasks are judged. A running job asks this before `best_round`."""
    try:
        dev_overalls(run)
    except InputError as error:
        return str(error)
    return None


def round_to_export(run: RunFolder, named: int | None) -> tuple[int, bool]:
    """Return the named round or else the best, and whether dev chose it."""
    best = None if named is not None and why_no_choice(run) else best_round(run)
    barred = barred_rounds(run)
    if (chosen := best if named is None else named) in barred or (chosen is None and barred):
        alarmed = chosen or max(barred)
        others = ", ".join(str(n) for n in run.saved_rounds if n not in barred)
        remedy = f"Name one of these rounds: {others}." if others else "Train with another judge."
        raise InputError(
            f"Round {alarmed} of {run.path} cannot be exported. {run.alarms(alarmed)[0]} {remedy}"
        )
    if chosen is None:
        raise InputError(f"{run.path} has no evaluated checkpoint yet. Let a round finish.")
    if chosen not in run.saved_rounds:
        why = "train.keep_checkpoints may have removed it" if chosen else "it precedes training"
        raise InputError(
            f"Round {chosen} of {run.path} has no checkpoint: {why}. "
            f"These rounds have one: {', '.join(map(str, run.saved_rounds))}."
        )
    return chosen, chosen == best


def best_round(run: RunFolder) -> int | None:
    """Return the round with a checkpoint that is best on dev. Test chooses nothing."""
    dev, saved = dev_overalls(run), run.saved_rounds
    logged = MetricsFile(run.metrics)
    for round_ in saved:  # only the last round can still be waiting for its evaluation
        if not run.is_evaluated(round_) and (round_ != saved[-1] or logged.evaluation(round_)):
            require_scores_of(run, round_)
    return max((n for n in dev if n in saved), key=dev.__getitem__, default=None)


def _rounds_in(folder: Path) -> list[int]:
    names = (path.name for path in folder.glob("round-[0-9][0-9][0-9][0-9]"))
    return sorted(int(name.removeprefix("round-")) for name in names)


def kept_rollouts(run: RunFolder, data: Path) -> list[tuple[Task, Path]]:
    """List the videos in the order of sampling. Each one's verdicts are in the .json beside it."""
    tasks = {task.id: task for task in load_tasks(data)}
    videos = sorted(run.path.glob("rollouts/round-*/step-*/group-*/*/[0-9]*.mp4"))
    if not videos:
        raise InputError(f"{run.path} has kept no rollouts. Train with rollout.keep_groups unset.")
    if unknown := next((video for video in videos if video.parent.name not in tasks), None):
        raise InputError(f"{data} lacks the task of {unknown}. Name the run's training data.")
    return [(tasks[video.parent.name], video) for video in videos]
