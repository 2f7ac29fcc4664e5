"""Make a judge ready for an evaluation: choose its prompt, and check that it answers."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import read_json
from labinstruct.models.settings import GenerationParams
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges.prompt import DefaultPrompt
from labinstruct.reward.judges.prompt_file import BUILT_IN
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.verdicts import Failure, JudgeError
from labinstruct.video.clip import Clip
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import sample


def keeping_prompt(judge: JudgeSettings, verdicts: Iterable[Path]) -> JudgeSettings:
    """Folders of verdicts that were begun with our own prompt keep it."""
    if judge.kind != "hosted" or judge.prompt_file:
        return judge
    for file in (file for folder in verdicts for file in sorted(folder.glob("*.json"))):
        match read_json(file):
            case {"judge": {"prompt": DefaultPrompt.fingerprint}}:
                return judge.model_copy(update={"prompt_file": BUILT_IN})
            case {"judge": dict()}:
                break
    return judge


def try_judge(evaluator: Evaluator, planned: Sequence[tuple[Task, GenerationParams]]) -> None:
    """Check that the judge answers, before any time is spent on generating.

    The test video is a still image as long as the longest planned video, because servers limit the
    number of images in a request. Among videos of that length, it has the largest one's size.
    """
    task, params = max(planned, key=lambda each: (each[1].frames / each[1].fps, each[1].pixels))
    still = np.asarray(params.fit(task.photo()))
    clip = Clip(np.broadcast_to(still, (params.frames, *still.shape)), params.fps)
    try:
        evaluator.ask(task, sample(clip))
    except (JudgeError, VideoError) as error:
        raise InputError(
            f"The judge {evaluator.judge.identity.model} did not answer a test video: "
            f"{Failure.of(error).reason.rstrip('.')}. Nothing was generated. "
            "Check the judge's settings."
        ) from None
