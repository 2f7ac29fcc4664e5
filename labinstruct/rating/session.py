"""One rater's session: the order of the videos, and the answers that are saved so far.

The page refers to a video only by its position in that order, so it never sees a model's name.
"""

import threading
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError
from labinstruct.eval.rating_study import Study
from labinstruct.eval.ratings_file import HUMAN
from labinstruct.files import write_json
from labinstruct.reward.verdict_files import FORMAT, results_of
from labinstruct.reward.verdicts import Answer, Result, Verdict
from labinstruct.seeds import derive_seed
from labinstruct.video.cutting import frame_rate


class RatingSession:
    def __init__(self, study: Study, rater: str) -> None:
        listed = sorted(
            ((model, video) for model in study.models for video in model.videos),
            key=lambda each: derive_seed(0, rater, each[0].name, each[1].task, each[1].number),
        )
        self._rater = rater
        self._videos = [video.path for _, video in listed]
        self._files = [study.file(rater, model, video) for model, video in listed]
        self._saving = threading.Lock()

    def progress(self) -> dict[str, Any]:
        done = [None not in self._verdicts(position) for position in range(len(self._files))]
        return {"rater": self._rater, "done": done}

    def video(self, position: int) -> Path:
        return self._videos[position]

    def questions(self, position: int) -> dict[str, Any]:
        task = self._files[position].task
        items = [
            {"id": i.qa_id, "en": i.question, "zh": task.chinese.get(i.qa_id), "verdict": verdict}
            for i, verdict in zip(task.checklist, self._verdicts(position), strict=True)
        ]
        fps = frame_rate(self.video(position))
        return {"instruction": task.instruction, "fps": fps, "items": items}

    def answer(self, position: int, result: Result) -> None:
        file = self._files[position]
        ids = [item.qa_id for item in file.task.checklist]
        if result.qa_id not in ids:
            raise InputError("This video has no such question.")
        with self._saving:
            verdicts = self._verdicts(position)
            verdicts[ids.index(result.qa_id)] = result.verdict
            given = zip(file.task.checklist, verdicts, strict=True)
            document = {
                "format": FORMAT,
                "task_id": file.task.id,
                "task_level": file.task.level,
                "qa_results": results_of([Answer(item, v) for item, v in given if v]),
                "judge_model": HUMAN.model,
                "rater": self._rater,
            }
            write_json(file.path, document)

    def _verdicts(self, position: int) -> list[Verdict | None]:
        file = self._files[position]
        results = stored.qa_results if (stored := file.read()) else []
        given = {result.qa_id: result.verdict for result in results}
        return [given.get(item.qa_id) for item in file.task.checklist]
