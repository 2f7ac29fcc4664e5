"""A judge of your own. This one is a baseline that passes every video in which something moves.

labinstruct judge --data data --videos videos --out verdicts --model examples/my_judge.py:MyJudge
"""

import numpy as np

from labinstruct import Task
from labinstruct.reward import Answer, Frames, Identity, JudgeError, Verdict

MIN_CHANGE = 2.0  # mean difference between the first and last frame, on a scale of 0 to 255


class MyJudge:
    identity = Identity(model="something-moves")

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        images = frames.images()
        if len(images) < 2:
            raise JudgeError("the video is too short to show motion")
        change = np.abs(np.asarray(images[-1], float) - np.asarray(images[0], float)).mean()
        verdict = Verdict.YES if change > MIN_CHANGE else Verdict.NO
        return [Answer(item, verdict) for item in task.checklist]
