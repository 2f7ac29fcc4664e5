"""The local judge: any transformers vision-language model that accepts several images."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from labinstruct import migrations
from labinstruct.data.task import Item, Task
from labinstruct.distributed.gpus import visible_gpus
from labinstruct.extras import require_extra
from labinstruct.files import digest
from labinstruct.reward.judges import Identity, prompt, weights
from labinstruct.reward.verdicts import Answer, Verdict
from labinstruct.schema import Record, validate
from labinstruct.video.sampling import Frames

DEFAULT_MODEL = "Qwen/Qwen3-VL-8B-Instruct"
DISTILLED = "distilled.json"


class Distilled(Record):
    """The record that `distill` writes into a judge's folder."""

    origin: str
    """The fingerprint of the training data and settings."""
    teacher: Identity
    settings: dict[str, object] = Field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path) -> Self:
        return validate(cls, migrations.distilled_judge(folder / DISTILLED), folder / DISTILLED)


def local_identity(model: str, device: str | None = None) -> Identity:
    files, commits = weights.of_model(model)
    identity = Identity(
        model=model,
        prompt=digest(prompt.ROLE, prompt.RULES, prompt.ONE_QUESTION),
        weights=digest(*files) if files else "",
        dtype=device_and_dtype(device)[1],
        servers=[f"commit {'+'.join(commits)}"] if commits else [],
    )
    if not Path(model, DISTILLED).exists():
        return identity
    record = Distilled.of(Path(model))
    inherited = record.teacher.model_dump(include={"caveat", "simulated"})
    return identity.model_copy(update={"options": {"distilled": record.origin}, **inherited})


def device_and_dtype(device: str | None) -> tuple[str, str]:
    """On a GPU, the weights keep the dtype in which they are stored."""
    device = device or ("cuda" if visible_gpus() else "cpu")
    return device, "float32" if device == "cpu" else "auto"


def wording(items: Sequence[Item], frames: Frames) -> tuple[str, list[str]]:
    """Return the text that follows the frames, and the prompt for each question."""
    rules = prompt.RULES.format(count=len(frames.jpegs), fps=frames.fps)
    questions = [prompt.ONE_QUESTION.format(question=item.question) for item in items]
    return f"{prompt.ROLE}\n{rules}\n", questions


def check_local(model: str) -> None:
    require_extra("local-judge", "A local judge")
    from labinstruct.reward.judges.vlm import load_processor

    load_processor(model)


class LocalJudge:
    """A judge that runs a vision-language model in this process.

    Small models write invalid JSON, so each verdict is the most likely first word of the reply.
    `model` is a Hub id or a folder. `device` defaults to the GPU, if there is one.
    """

    def __init__(self, model: str = DEFAULT_MODEL, *, device: str | None = None) -> None:
        require_extra("local-judge", "A local judge")
        from labinstruct.reward.judges.vlm import VisionLanguageModel

        self._vlm = VisionLanguageModel(model, device)
        self.identity = local_identity(model, device)
        self._one_video_at_a_time = threading.Lock()
        self._loaded_from = model, device

    def __getstate__(self) -> dict[str, Any]:
        """The weights are left out. Another process loads them by itself."""
        return {k: v for k, v in vars(self).items() if k not in ("_vlm", "_one_video_at_a_time")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model, device = state["_loaded_from"]
        LocalJudge.__init__(self, model, device=device)
        vars(self).update(state)

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        with self._one_video_at_a_time:
            probabilities = self._vlm.choose(
                frames.images(), *wording(task.checklist, frames), list(Verdict)
            )
        best = [max(zip(distribution, Verdict, strict=True)) for distribution in probabilities]
        return [
            Answer(item, verdict, confidence)
            for item, (confidence, verdict) in zip(task.checklist, best, strict=True)
        ]
