"""Ask a model for a draft until it keeps the rules, and never pay twice for one that did."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from labinstruct.author import prompts
from labinstruct.errors import InputError
from labinstruct.files import digest, read_text, write_text
from labinstruct.llm.chat import BadReply, image_part, json_in
from labinstruct.llm.meter import Meter
from labinstruct.llm.usage import estimate
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.video.sampling import Frames

EXPECTED_OUTPUT_TOKENS = 1500

T = TypeVar("T")


class DraftFailed(Exception):
    """This task cannot go on. Others can."""


class Writer:
    def __init__(self, settings: JudgeSettings, out: Path, meter: Meter, attempts: int) -> None:
        self.model = settings.model
        self._chat = settings.chat()
        self._chat.meter = meter
        self._options, self._detail = settings.options, settings.detail
        self._cache = settings.cache_folder(out) / "drafts-v1"
        self._attempts = attempts

    def write(self, prompt: str, pictures: Sequence[bytes], accept: Callable[[Any], T]) -> T:
        """`accept` takes the reply's JSON. It raises InputError with what to tell the model."""
        settings = json.dumps([self.model, self._options, self._detail], sort_keys=True)
        cached = self._cache / digest(settings, prompts.ROLE, prompt, *pictures)
        with suppress(InputError, BadReply):
            return accept(json_in(read_text(cached)))

        parts = [*(image_part(p, self._detail) for p in pictures), {"type": "text", "text": prompt}]
        opening = [{"role": "system", "content": prompts.ROLE}, {"role": "user", "content": parts}]
        correction: list[Any] = []
        for _ in range(self._attempts):
            reply = self._ask(opening + correction, prompt, pictures)
            try:
                accepted = accept(json_in(reply))
            except (InputError, BadReply) as error:
                faults = str(error)
                correction = [
                    {"role": "assistant", "content": reply},
                    {"role": "user", "content": prompts.AGAIN.format(faults=faults)},
                ]
            else:
                write_text(cached, reply)
                return accepted
        raise DraftFailed(f"no valid draft in {self._attempts} attempts. The last: {faults}")

    def _ask(self, messages: list[Any], prompt: str, pictures: Sequence[bytes]) -> str:
        size = Frames(tuple(pictures), 0).size if pictures else (1, 1)
        expected = estimate(
            prompt, EXPECTED_OUTPUT_TOKENS, len(pictures), size, self._detail == "low"
        )
        form = {"type": "json_object"}
        return self._chat.ask(messages, str, expected, response_format=form, **self._options)
