"""The judge for OpenAI-compatible endpoints."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Literal

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.llm.chat import ChatError, FormatRefused, image_part
from labinstruct.llm.credentials import address_of
from labinstruct.llm.meter import Meter
from labinstruct.llm.replies import BadReply, extract_json
from labinstruct.llm.usage import OUTPUT_TOKENS_PER_ITEM, Usage, estimate
from labinstruct.reward.judges import Identity
from labinstruct.reward.judges.prompt import DefaultPrompt
from labinstruct.reward.judges.prompt_file import BUILT_IN, PromptFile
from labinstruct.reward.judges.reply_schema import response_format
from labinstruct.reward.judges.settings import DEFAULTS, JudgeSettings
from labinstruct.reward.verdicts import Answer, JudgeError, Refusal, Reply
from labinstruct.schema import validate
from labinstruct.video.sampling import JUDGE_FPS, Frames


class ApiJudge:
    """A judge that sends one request per video to an OpenAI-compatible endpoint.

    If the server needs a key, it is read from the environment variable `key_variable`. As in the
    official request, `temperature`, `reasoning_effort`, `max_completion_tokens` and `detail` are
    sent only if they are set. `prompt_file` is your copy of the official prompt. Without it,
    labinstruct's own prompt is used. `no_json_request` leaves out `response_format`, for a server
    that rejects it. With `response_format="json_schema"`, the server constrains the reply to the
    checklist's ids and the three verdicts. Defaults and limits are those of the commands.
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
        timeout: float = DEFAULTS.timeout,
        retries: int = DEFAULTS.retries,
        key_variable: str = DEFAULTS.key_variable,
        no_json_request: bool = False,
        response_format: Literal["json_object", "json_schema"] = "json_object",
    ) -> None:
        options = {
            "temperature": temperature,
            "reasoning_effort": reasoning_effort,
            "max_completion_tokens": max_completion_tokens,
        }
        keys = {
            "model": model,
            "base_url": base_url,
            "detail": detail,
            "timeout": timeout,
            "retries": retries,
            "key_variable": key_variable,
            "no_json_request": no_json_request,
            "response_format": response_format,
        }
        self._settings = validate(JudgeSettings, keys | options, "ApiJudge")
        self._chat = self._settings.chat()
        self._options = {name: value for name, value in options.items() if value is not None}
        self._detail = {"detail": detail} if detail else {}
        file = None if prompt_file == BUILT_IN else prompt_file
        self._prompt = PromptFile(Path(file)) if file else DefaultPrompt()
        # A format constrains decoding, so a model may answer differently under another.
        self._format = "none" if no_json_request else response_format
        json_mode = {} if self._format == "json_object" else {"response_format": self._format}
        self._schema_fixes_order = True
        self.identity = Identity(
            model=model,
            prompt=self._prompt.fingerprint,
            options=self._options | self._detail | json_mode,
            papers_prompt=self._prompt.is_papers,
            servers=[address_of(base_url)],
        )

    def __getstate__(self) -> dict[str, Any]:
        """The key is left out. Another process reads it from its own environment."""
        return vars(self) | {"_chat": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _chat=state["_settings"].chat())

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        system, user = self._prompt.texts(task, len(frames.jpegs), frames.fps)
        images = (image_part(jpeg, self._detail.get("detail")) for jpeg in frames.jpegs)
        parts = [*images, {"type": "text", "text": user}]
        options, in_order = dict[str, Any](self._options), self._schema_fixes_order
        if self._format == "json_schema":
            options["response_format"] = response_format(task, self._prompt.result_keys, in_order)
        try:
            return self._chat.ask(
                [{"role": "system", "content": system}, {"role": "user", "content": parts}],
                partial(_parse, task=task),
                self.estimate(task, len(frames.jpegs), frames.size),
                **options,
            )
        except FormatRefused:
            if self._format != "json_schema" or not in_order:
                raise
            self._schema_fixes_order = False
            return self.answer(task, frames)
        except ChatError as error:
            raise (Refusal if error.is_refusal else JudgeError)(str(error)) from None

    def report_to(self, meter: Meter) -> None:
        self._chat.meter = meter

    def estimate(self, task: Task, count: int, size: tuple[int, int]) -> Usage:
        text = "".join(self._prompt.texts(task, count, JUDGE_FPS))
        output_tokens = OUTPUT_TOKENS_PER_ITEM * len(task.checklist)
        return estimate(text, output_tokens, count, size, self._detail.get("detail") == "low")


def _parse(text: str, task: Task) -> list[Answer]:
    try:
        return validate(Reply, extract_json(text), "the reply").answers(task.checklist)
    except (InputError, JudgeError) as error:
        raise BadReply(str(error)) from None
