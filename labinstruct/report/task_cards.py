"""The tasks of a report, each with the videos and verdicts of every model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from labinstruct.data.groups import discipline_of
from labinstruct.data.task import Task
from labinstruct.eval.causes import CAUSE_TITLES, causes_of
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Metrics, Sample, find_video, sample_folder
from labinstruct.eval.summary import Number
from labinstruct.report.page_videos import PageVideos
from labinstruct.reward.scoring import missed


@dataclass(frozen=True)
class VideoCard:
    """One video on the page, with its caption."""

    model: str
    sample: Sample
    link: str | None

    @property
    def title(self) -> str:
        if self.sample.number == 1:
            return self.model
        return f"{self.model}, sample {self.sample.number}"

    @cached_property
    def causes(self) -> list[str]:
        return causes_of(self.sample.answers) if self.sample.answers else ["unjudged"]

    @property
    def remark(self) -> str:
        causes = (cause for cause in self.causes if cause != "scored_zero")
        return self.sample.failure or ". ".join(CAUSE_TITLES[cause] for cause in causes)

    @property
    def plan(self) -> list[dict[str, Any]]:
        """The segments of a stepwise video."""
        return list(self.sample.video.meta.get("plan", ())) if self.sample.video else []

    @property
    def outcome(self) -> tuple[str, list[str], list[str]]:
        """What the page's filters ask for: its model, its causes and the dimensions it missed."""
        dimensions = {answer.item.dimension.name for answer in missed(self.sample.answers)}
        return self.model, self.causes, sorted(dimensions)


@dataclass(frozen=True)
class TaskCard:
    task: Task
    anchor: str
    videos: list[VideoCard] = field(default_factory=list)
    scores: dict[str, Number] = field(default_factory=dict)
    """Each model's Overall, over all its samples and seeds."""

    @property
    def discipline(self) -> str:
        return discipline_of(self.task).replace("_", " ").capitalize()

    @property
    def first_samples(self) -> list[VideoCard]:
        """One video of each model."""
        first: dict[str, VideoCard] = {}
        for video in self.videos:
            first.setdefault(video.model, video)
        return list(first.values())

    @property
    def instructions(self) -> dict[str, list[str]]:
        """Each instruction, with the models whose data folder has it."""
        models: dict[str, list[str]] = {}
        for video in self.first_samples:
            models.setdefault(video.sample.task.instruction, []).append(video.model)
        return models


def task_cards(results: Sequence[EvalResult], videos: PageVideos) -> list[TaskCard]:
    """Tasks that have the same id but different checklists get separate cards.

    A result of several seeds shows the videos of the first.
    """
    cards: dict[object, TaskCard] = {}
    uses: Counter[str] = Counter()
    for result in results:
        for sample in result.each_seed[0].samples:
            task = sample.task
            if (key := (task.id, task.checklist)) not in cards:
                uses[task.id] += 1
                number = uses[task.id] if uses[task.id] > 1 else ""
                cards[key] = TaskCard(task, f"task{number}-{task.id}")
            cards[key].videos.append(VideoCard(result.name, sample, _link(result, sample, videos)))
            cards[key].scores[result.name] = result.summary([task]).number()
    return list(cards.values())


def median_card(cards: Sequence[TaskCard], metrics: Mapping[str, Metrics]) -> TaskCard | None:
    """Choose the example for the top of the page. The best task would flatter the model."""
    playable = [
        card
        for card in cards
        if card.task.id in metrics and all(video.link for video in card.first_samples)
    ]
    playable.sort(key=lambda card: metrics[card.task.id]["overall"])
    return playable[(len(playable) - 1) // 2] if playable else None


def _link(result: EvalResult, sample: Sample, videos: PageVideos) -> str | None:
    folder = result.videos and sample_folder(result.videos, sample.number)
    return videos.link(find_video(folder, sample.task), sample.task.id) if folder else None
