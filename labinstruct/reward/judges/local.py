"""A judge on this machine: any transformers vision-language model that takes several images."""

import threading

from labinstruct.benchmark.task import Task
from labinstruct.extras import require_extra
from labinstruct.files import digest
from labinstruct.reward.judges import Identity, prompt
from labinstruct.reward.verdicts import Answer, Verdict
from labinstruct.video.sampling import Frames

DEFAULT_MODEL = "Qwen/Qwen3-VL-8B-Instruct"


def local_identity(model: str) -> Identity:
    return Identity(model=model, prompt=digest(prompt.ROLE, prompt.RULES, prompt.ONE_QUESTION))


def check_local(model: str) -> None:
    require_extra("local-judge", "A local judge")
    from labinstruct.reward.judges.vlm import load_processor

    load_processor(model)


class LocalJudge:
    """Reads which verdict word the model would begin with, since small models write bad JSON.

    `model` is a Hub id or a folder. `device` defaults to the GPU, where there is one.
    """

    def __init__(self, model: str = DEFAULT_MODEL, *, device: str | None = None) -> None:
        require_extra("local-judge", "A local judge")
        from labinstruct.reward.judges.vlm import VisionLanguageModel

        self.identity = local_identity(model)
        self._vlm = VisionLanguageModel(model, device)
        self._one_video_at_a_time = threading.Lock()

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        rules = prompt.RULES.format(count=len(frames.jpegs), fps=frames.fps)
        with self._one_video_at_a_time:
            odds = self._vlm.choose(
                frames.images(),
                preamble=f"{prompt.ROLE}\n{rules}\n",
                questions=[prompt.ONE_QUESTION.format(question=i.question) for i in task.checklist],
                words=list(Verdict),
            )
        best = [max(zip(shares, Verdict, strict=True)) for shares in odds]
        return [
            Answer(item, verdict, confidence)
            for item, (confidence, verdict) in zip(task.checklist, best, strict=True)
        ]
