"""A judge behind an OpenAI-compatible endpoint: one request per video."""

import base64
import json
from typing import Any

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest
from labinstruct.reward.chat import BadReply, ChatClient
from labinstruct.reward.judges import Identity, prompt
from labinstruct.reward.verdicts import Answer, JudgeError, Reply
from labinstruct.schema import validate
from labinstruct.video.sampling import Frames


class ApiJudge:
    """The key, where the server wants one, comes from OPENAI_API_KEY.

    `temperature` and `reasoning_effort` are sent only when set: many models refuse them.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        *,
        temperature: float | None = None,
        reasoning_effort: str | None = None,
        timeout: float = 600,
        retries: int = 2,
    ) -> None:
        options = {"temperature": temperature, "reasoning_effort": reasoning_effort}
        self.identity = Identity(
            model=model,
            prompt=digest(prompt.ROLE, prompt.RULES, prompt.WHOLE_CHECKLIST),
            options={name: value for name, value in options.items() if value is not None},
        )
        self._chat = ChatClient(model, base_url, timeout, retries)
        self._retries = retries

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        messages = _messages(task, frames)
        retries_left = self._retries
        while True:
            try:
                text = self._chat.complete(
                    messages, response_format={"type": "json_object"}, **self.identity.options
                )
                return _parse(text, task)
            except BadReply:
                if retries_left <= 0:
                    raise
                retries_left -= 1


def _messages(task: Task, frames: Frames) -> list[Any]:
    urls = (f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}" for jpeg in frames.jpegs)
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    text = {"type": "text", "text": prompt.rules(frames) + prompt.whole_checklist(task)}
    return [
        {"role": "system", "content": prompt.ROLE},
        {"role": "user", "content": [*images, text]},
    ]


def _parse(text: str, task: Task) -> list[Answer]:
    # Servers that ignore `response_format` put fences or a sentence around the object.
    outermost = text[text.find("{") : text.rfind("}") + 1]
    try:
        return validate(Reply, json.loads(outermost), "the reply").answers(task.checklist)
    except (InputError, JudgeError) as error:
        raise BadReply(str(error)) from None
    except (ValueError, RecursionError):
        raise BadReply(f"the reply is not JSON: {text[:80]!r}") from None
