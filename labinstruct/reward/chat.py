"""One call to an OpenAI-compatible chat endpoint."""

import os
from typing import Any
from urllib.parse import urlsplit

import openai

from labinstruct.errors import InputError
from labinstruct.reward.verdicts import Failure, JudgeError

KEY_VARIABLE = "OPENAI_API_KEY"
# Anything shorter is a local server's placeholder, and hiding it would garble ordinary words.
MIN_SECRET_LENGTH = 8


class BadReply(JudgeError):
    """The server answered, but not usably. Asking again may help."""


class ChatClient:
    def __init__(self, model: str, base_url: str, timeout: float, retries: int) -> None:
        self._model = model
        self._base_url = _checked(base_url)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has. Copy it again.")
        self._client = openai.OpenAI(
            api_key=self._key or "none", base_url=base_url, timeout=timeout, max_retries=retries
        )

    def complete(self, messages: list[Any], **options: Any) -> str:
        """The reply's text. The SDK itself retries time-outs, 429 and 5xx."""
        try:
            completion = self._client.chat.completions.create(
                model=self._model, messages=messages, **options
            )
        except (
            openai.AuthenticationError,
            openai.PermissionDeniedError,
            openai.NotFoundError,
        ) as error:
            raise InputError(
                f"{self._base_url} refused the judge {self._model}: "
                f"{Failure.of(self._without_key(error)).reason}. "
                f"Check {KEY_VARIABLE}, the model's name and the base URL."
            ) from None
        except (openai.OpenAIError, ValueError) as error:
            raise JudgeError(f"{self._base_url}: {self._without_key(error)}") from None
        return self._without_key(self._text(completion))

    def _text(self, completion: Any) -> str:
        try:  # the SDK does not check that a 200 holds a completion
            choice = completion.choices[0]
            text, refusal = choice.message.content, choice.message.refusal
        except (AttributeError, IndexError, KeyError, TypeError):
            raise BadReply("the reply is not a chat completion") from None
        if refusal:
            raise BadReply(f"the judge refused: {self._without_key(refusal)}")
        if choice.finish_reason in ("length", "content_filter", "abort"):
            raise BadReply(f"the reply was cut off ({choice.finish_reason})")
        if not text or not isinstance(text, str):
            raise BadReply("the reply is empty")
        return str(text)

    def _without_key(self, said: object) -> str:
        """Some servers quote the key back."""
        secret = len(self._key) >= MIN_SECRET_LENGTH
        return str(said).replace(self._key, "<key>") if secret else str(said)


def _checked(base_url: str) -> str:
    try:
        url = urlsplit(base_url)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    # The URL is saved with a run, so it must not be able to hold a key.
    if not valid or url.username or url.password or url.query:
        raise InputError(
            "The judge's base URL must look like http://localhost:8000/v1, with no login or "
            f"query in it. The key goes in {KEY_VARIABLE}."
        )
    return base_url
