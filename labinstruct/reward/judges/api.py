"""A judge behind an OpenAI-compatible endpoint: one request per video."""

import os
from functools import partial
from pathlib import Path

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.llm.chat import BadReply, ChatClient, image_part, json_in
from labinstruct.llm.meter import Meter
from labinstruct.llm.usage import OUTPUT_TOKENS_PER_ITEM, Usage, estimate
from labinstruct.reward.judges import KEY_VARIABLE, Identity
from labinstruct.reward.judges.prompt import OwnPrompt
from labinstruct.reward.judges.prompt_file import PromptFile
from labinstruct.reward.verdicts import Answer, JudgeError, Reply
from labinstruct.schema import validate
from labinstruct.video.sampling import JUDGE_FPS, Frames


class ApiJudge:
    """The key, where the server wants one, comes from the environment's `key_variable`.

    As in the official request, the four options of the model are sent only when set.
    `prompt_file` is your copy of the official prompt; without it, the prompt is our own.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        *,
        temperature: float | None = None,
        reasoning_effort: str | None = None,
        max_completion_tokens: int | None = None,
        detail: str | None = None,
        prompt_file: str | os.PathLike[str] | None = None,
        timeout: float = 600,
        retries: int = 4,
        key_variable: str = KEY_VARIABLE,
    ) -> None:
        options = {
            "temperature": temperature,
            "reasoning_effort": reasoning_effort,
            "max_completion_tokens": max_completion_tokens,
        }
        self._options = {name: value for name, value in options.items() if value is not None}
        self._detail = {"detail": detail} if detail else {}
        self._prompt = PromptFile(Path(prompt_file)) if prompt_file else OwnPrompt()
        self.identity = Identity(
            model=model, prompt=self._prompt.fingerprint, options=self._options | self._detail
        )
        self._chat = ChatClient(model, base_url, timeout, retries, key_variable)

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        system, user = self._prompt.texts(task, len(frames.jpegs), frames.fps)
        images = (image_part(jpeg, self._detail.get("detail")) for jpeg in frames.jpegs)
        parts = [*images, {"type": "text", "text": user}]
        return self._chat.ask(
            [{"role": "system", "content": system}, {"role": "user", "content": parts}],
            partial(_parse, task=task),
            self.estimate(task, len(frames.jpegs), frames.size),
            response_format={"type": "json_object"},
            **self._options,
        )

    def report_to(self, meter: Meter) -> None:
        self._chat.meter = meter

    def estimate(self, task: Task, count: int, size: tuple[int, int]) -> Usage:
        text = "".join(self._prompt.texts(task, count, JUDGE_FPS))
        written = OUTPUT_TOKENS_PER_ITEM * len(task.checklist)
        return estimate(text, written, count, size, self._detail.get("detail") == "low")


def _parse(text: str, task: Task) -> list[Answer]:
    try:
        return validate(Reply, json_in(text), "the reply").answers(task.checklist)
    except (InputError, JudgeError) as error:
        raise BadReply(str(error)) from None
