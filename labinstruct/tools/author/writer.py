"""Ask a model for a draft until it is valid. Valid drafts are cached, so each is paid once."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from labinstruct.errors import InputError
from labinstruct.files import digest, read_text, write_text
from labinstruct.llm.chat import ChatError, image_part
from labinstruct.llm.meter import Meter
from labinstruct.llm.replies import BadReply, extract_json
from labinstruct.llm.usage import estimate
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.tools.author import prompts
from labinstruct.video.sampling import Frames

EXPECTED_OUTPUT_TOKENS = 1500

T = TypeVar("T")


class DraftFailed(Exception):
    """This task cannot be drafted. The other tasks continue."""


class Writer:
    def __init__(self, settings: JudgeSettings, out: Path, meter: Meter, attempts: int) -> None:
        self.model = settings.model
        self._chat = settings.chat()
        self._chat.meter = meter
        self._options, self._detail = settings.options, settings.detail
        self._cache = settings.cache_folder(out) / "drafts-v1"
        self._attempts = attempts

    def write(self, prompt: str, images: Sequence[bytes], accept: Callable[[Any], T]) -> T:
        """`accept` validates the reply's JSON. Its InputError is sent to the model as feedback."""
        settings = json.dumps([self.model, self._options, self._detail], sort_keys=True)
        cached = self._cache / digest(settings, prompts.ROLE, prompt, *images)
        with suppress(InputError, BadReply):
            return accept(extract_json(read_text(cached)))

        parts = [*(image_part(p, self._detail) for p in images), {"type": "text", "text": prompt}]
        opening = [{"role": "system", "content": prompts.ROLE}, {"role": "user", "content": parts}]
        correction: list[Any] = []
        for _ in range(self._attempts):
            reply = self._ask(opening + correction, prompt, images)
            try:
                accepted = accept(extract_json(reply))
            except (InputError, BadReply) as error:
                problems = str(error)
                correction = [
                    {"role": "assistant", "content": reply},
                    {"role": "user", "content": prompts.AGAIN.format(faults=problems)},
                ]
            else:
                with self._chat.meter.saving(cached):
                    write_text(cached, reply)
                return accepted
        raise DraftFailed(
            f"no valid draft in {self._attempts} attempts. Last error: {problems.rstrip('.')}. "
            f"The last reply reads: {reply}"
        )

    def _ask(self, messages: list[Any], prompt: str, images: Sequence[bytes]) -> str:
        size = Frames(tuple(images), 0).size if images else (1, 1)
        expected = estimate(
            prompt, EXPECTED_OUTPUT_TOKENS, len(images), size, self._detail == "low"
        )
        try:
            return self._chat.ask(messages, str, expected, **self._options)
        except ChatError as error:
            raise DraftFailed(str(error)) from None
