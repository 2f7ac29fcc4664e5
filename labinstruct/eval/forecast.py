"""Estimate the requests, tokens and cost of judging, without calling the judge."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labinstruct.data.task import Task
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.judging import find_video, verdict_file
from labinstruct.llm.meter import used_so_far
from labinstruct.llm.usage import Usage, estimate
from labinstruct.models.settings import GenerationParams
from labinstruct.progress import track
from labinstruct.reward.cache import VerdictCache, cache_keys
from labinstruct.reward.judges import Identity
from labinstruct.reward.judges.settings import USAGE_FOLDER, JudgeSettings
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import frame_count, sample


@dataclass
class Forecast:
    settings: JudgeSettings
    judge: Identity
    out: Path
    videos: int = 0
    already_judged: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)

    def __post_init__(self) -> None:
        self._hosted = self.settings.hosted()

    def add_folder(self, tasks: Iterable[Task], videos: Path, verdicts: Path) -> None:
        self.add_videos([(task, find_video(videos, task)) for task in tasks], verdicts)

    def add_videos(self, videos: Iterable[tuple[Task, Path]], verdicts: Path) -> None:
        """Add videos that exist. A video with stored or cached verdicts costs nothing."""
        cache = VerdictCache(self.settings.cache_folder(self.out))
        for task, video in track(videos, "Sampling frames"):
            self.videos += 1
            try:
                frames = sample(video)
            except VideoError as error:
                self.unreadable[task.id] = str(error)
                continue
            keys = cache_keys(self.judge, task, frames, self.judge.votes)
            stored = verdict_file(verdicts, task).answers_of(self.judge, frames)
            votes = 0 if stored else sum(cache.read(key, task) is None for key in keys)
            if not votes:
                self.already_judged += 1
            self.usage += self._request(task, len(frames.jpegs), frames.size) * votes

    def add_evaluation(
        self, evaluation: Evaluation, params: Callable[[Task], GenerationParams]
    ) -> None:
        for videos, verdicts in evaluation.by_sample.values():
            made = {task.id: task for task in evaluation.tasks if find_video(videos, task).exists()}
            self.add_folder(made.values(), videos, verdicts)
            for task in evaluation.tasks:
                if task.id not in made:
                    self.add_planned(task, params(task))

    def add_planned(self, task: Task, params: GenerationParams, count: int = 1) -> None:
        """Add videos that have not been generated yet."""
        self.videos += count
        request = self._request(
            task, frame_count(params.frames / params.fps), (params.width, params.height)
        )
        self.usage += request * self.judge.votes * count

    def to_json(self) -> dict[str, Any]:
        return {
            "videos": self.videos,
            "already_judged": self.already_judged,
            "unreadable": self.unreadable,
            **self.settings.to_record(self.usage),
        }

    def __str__(self) -> str:
        cap = self.settings.exceeded_by(used_so_far(self.out / USAGE_FOLDER) + self.usage)
        lines = [
            f"{self.videos:,} videos, of which {self.already_judged:,} are judged already.",
            f"Still to judge: {self.settings.describe(self.usage)}.",
            "This estimate does not include retries or a model's hidden reasoning tokens.",
        ]
        if cap:
            lines.append(f"That is over {cap}, where the run would stop.")
        return "\n".join(lines)

    def _request(self, task: Task, frames: int, size: tuple[int, int]) -> Usage:
        if self._hosted:
            return self._hosted.estimate(task, frames, size)
        questions = " ".join(item.question for item in task.checklist)
        return estimate(questions, 0, frames, size, low_detail=False)
