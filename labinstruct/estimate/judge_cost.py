"""Estimate the requests, tokens and cost of a judge, without calling it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labinstruct.data.task import Dimension, Importance, Task
from labinstruct.estimate import Printout
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.planner import PLANNER, Brief, Planner, Question, segment_task
from labinstruct.eval.samples import find_video, verdict_file
from labinstruct.eval.stepwise import brief_of
from labinstruct.llm.meter import used_so_far
from labinstruct.llm.usage import Usage, estimate
from labinstruct.models.settings import GenerationParams, SegmentSettings, StepwiseSettings
from labinstruct.progress import track
from labinstruct.reward.cache import VerdictCache, cache_keys
from labinstruct.reward.judges import Identity
from labinstruct.reward.judges.settings import USAGE_FOLDER, JudgeSettings
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import frame_count, sample

if TYPE_CHECKING:
    from labinstruct.reward.judges.api import ApiJudge

TRAINING, EVALUATION, PLANS, PICKS = "training", "evaluation", "plans", "picks"
LEFT_OUT = "This estimate leaves out trial requests, retries and a model's hidden reasoning tokens."
TYPICAL_QUESTIONS = [
    Question(
        question="x" * 110, dimension=Dimension.ACTION_FIDELITY, importance=Importance.CRITICAL
    )
] * 4


@dataclass
class JudgeCost:
    judge: JudgeSettings
    out: Path
    """The folder that holds the judge's cache and its usage so far."""
    parts: dict[str, Usage] = field(default_factory=lambda: defaultdict(Usage))
    """The usage by the part of the work that causes it, such as training."""
    videos: int = 0
    already_judged: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def usage(self) -> Usage:
        return sum(self.parts.values(), Usage())

    def of_video(self, task: Task, frames: int, size: tuple[int, int]) -> Usage:
        """Return the usage of one vote on a video, of which the judge sees `frames` frames."""
        if self._hosted:
            return self._hosted.estimate(task, frames, size)
        questions = " ".join(item.question for item in task.checklist)
        return estimate(questions, 0, frames, size, low_detail=False)

    def add_planned(
        self, task: Task, params: GenerationParams, count: int = 1, part: str = EVALUATION
    ) -> None:
        """Add videos that have not been generated yet."""
        self.videos += count
        self._add(task, params, count, part)

    def add_videos(self, videos: Iterable[tuple[Task, Path]], verdicts: Path) -> None:
        """Add videos that exist. A video with stored or cached verdicts costs nothing."""
        identity, cache = self._identity, VerdictCache(self.judge.cache_folder(self.out))
        for task, video in track(videos, "Sampling frames"):
            self.videos += 1
            try:
                frames = sample(video)
            except VideoError as error:
                self.unreadable[task.id] = str(error)
                continue
            keys = cache_keys(identity, task, frames, identity.votes)
            stored = verdict_file(verdicts, task).answers_of(identity, frames)
            votes = 0 if stored else sum(cache.read(key, task) is None for key in keys)
            if not votes:
                self.already_judged += 1
            self.parts[EVALUATION] += self.of_video(task, len(frames.jpegs), frames.size) * votes

    def add_folder(self, tasks: Iterable[Task], videos: Path, verdicts: Path) -> None:
        self.add_videos([(task, find_video(videos, task)) for task in tasks], verdicts)

    def add_evaluation(
        self, evaluation: Evaluation, params: Callable[[Task], GenerationParams]
    ) -> None:
        for videos, verdicts in evaluation.by_sample.values():
            made = {task.id: task for task in evaluation.tasks if find_video(videos, task).exists()}
            self.add_folder(made.values(), videos, verdicts)
            for task in evaluation.tasks:
                if task.id not in made:
                    self.add_planned(task, params(task))

    def add_picks(
        self, task: Task, params: GenerationParams, settings: StepwiseSettings, videos: int = 1
    ) -> None:
        if settings.candidates > 1:
            clips = settings.clips_of(task) * videos
            self._add(typical_segment(task), settings.of_a_clip(params), clips, PICKS)

    def _add(self, task: Task, params: GenerationParams, count: int, part: str) -> None:
        frames, size = frame_count(params.frames / params.fps), (params.width, params.height)
        self.parts[part] += self.of_video(task, frames, size) * self.judge.votes * count

    def usage_of(self, *parts: str) -> Usage:
        return sum((self.parts[part] for part in parts), Usage())

    def to_record(self, *parts: str) -> dict[str, Any]:
        return self.judge.to_record(self.usage_of(*parts) if parts else self.usage)

    def describe(self) -> str:
        return self.judge.describe(self.usage)

    def notes_on_cap(self, table: str = "", is_whole_job: bool = False) -> list[str]:
        """The estimate of a whole job includes what the folder has already spent."""
        spent = Usage() if is_whole_job else used_so_far(self.out / USAGE_FOLDER)
        if cap := self.judge.exceeded_by(spent + self.usage):
            key = f"{table}.{cap}" if table else cap
            return [f"This estimate exceeds {key}, so the requests would stop early."]
        return []

    @cached_property
    def _identity(self) -> Identity:
        return self.judge.identity()

    @cached_property
    def _hosted(self) -> "ApiJudge | None":
        return self.judge.hosted()


def typical_segment(task: Task) -> Task:
    return segment_task(task, 1, "", TYPICAL_QUESTIONS)


def briefs_of(tasks: Iterable[tuple[Task, SegmentSettings]]) -> list[Brief]:
    """Assumed tasks share their photo and instruction, so their ids keep them apart."""
    distinct = {(task.id, brief_of(task, settings)) for task, settings in tasks}
    return [brief for _, brief in distinct if brief]


def add_plans(
    judge: JudgeCost, planner: Planner | None, briefs: Iterable[Brief]
) -> tuple[Printout, dict[str, JudgeCost]]:
    """Count the plans that are not cached. Describe them, and return their cost by its table."""
    if not planner:
        return Printout({}), {}
    own = JudgeCost(planner.settings, judge.out / PLANNER)
    own.parts[PLANS] = sum((planner.estimate(b) for b in briefs if not planner.cached(b)), Usage())
    if planner.has_own_limits:
        payer, lines = own, [f"The planner adds {own.describe()}.", *own.notes_on_cap("planner")]
    else:
        judge.parts[PLANS] = own.usage
        payer = judge
        lines = [f"The judge's total includes the plans: {judge.judge.describe(own.usage)}."]
    if (picks := judge.parts[PICKS]).requests:
        lines.append(f"The judge's total includes its picks: {judge.judge.describe(picks)}.")
    document = {PLANS: payer.to_record(PLANS), PICKS: judge.to_record(PICKS)}
    return Printout(document, lines), {"planner": own}


def describe_judging(cost: JudgeCost, second: JudgeCost | None = None) -> Printout:
    """Describe what is left of an evaluation's judging, and of its second judge's."""

    def document(each: JudgeCost) -> dict[str, Any]:
        counts = {"videos": each.videos, "already_judged": each.already_judged}
        return counts | {"unreadable": each.unreadable} | each.to_record()

    lines = [
        f"{cost.videos:,} videos, of which {cost.already_judged:,} are judged already.",
        f"Still to judge: {cost.describe()}.",
        *cost.notes_on_cap(),
    ]
    printout = Printout(document(cost), lines, cost.unreadable)
    if second:
        lines = [f"The second judge adds {second.describe()}."]
        lines += second.notes_on_cap("second_judge")
        printout += Printout({"second_judge": document(second)}, lines)
    return printout + Printout({}, [LEFT_OUT])
