"""One model on one set of tasks, in one folder: `videos/`, `verdicts/` and `scores.json`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from labinstruct.benchmark.task import Task
from labinstruct.eval.generating import generate_videos
from labinstruct.eval.judging import judge_videos
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.files import write_json
from labinstruct.models.generation import Generation
from labinstruct.models.generator import Generator
from labinstruct.reward.evaluator import Evaluator


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    tasks: Sequence[Task]
    caveats: Sequence[str] = ()

    @property
    def videos(self) -> Path:
        return self.folder / "videos"

    @property
    def verdicts(self) -> Path:
        return self.folder / "verdicts"

    def run(self, generator: Generator, evaluator: Evaluator, seed: int) -> None:
        generated = generate_videos(generator, self.tasks, self.videos, seed)
        judge_videos(evaluator, generated, self.videos, self.verdicts)

    def scoreboard(self) -> Scoreboard:
        return Scoreboard.read(self.tasks, self.verdicts, self.caveats)

    def save(self, board: Scoreboard) -> None:
        write_json(self.folder / "scores.json", board.to_json())


def settings_caveats(settings: Generation, defaults: Generation) -> list[str]:
    usual = defaults.of_videos()
    changed = [key for key, value in settings.of_videos().items() if value != usual.get(key)]
    caveat = f"Not the model's default {', '.join(changed)}: not comparable with the paper."
    return [caveat] if changed else []
