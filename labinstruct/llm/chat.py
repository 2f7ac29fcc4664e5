"""One metered call to an OpenAI-compatible chat endpoint, with bounded retries."""

import base64
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from labinstruct.errors import InputError
from labinstruct.liveness import waiting
from labinstruct.llm.faults import (
    backoff,
    delay_before_retry,
    is_out_of_quota,
    is_refused,
    words_of,
)
from labinstruct.llm.meter import Meter
from labinstruct.llm.usage import Usage
from labinstruct.reward.judges import KEY_VARIABLE
from labinstruct.reward.verdicts import Failure, JudgeError

# Anything shorter is a local server's placeholder, and hiding it would garble ordinary words.
MIN_SECRET_LENGTH = 8
MAX_BAD_REPLIES = 3
CHECK_SECONDS = 20
LOOPBACK = ("all://localhost", "all://127.0.0.1", "all://[::1]")

T = TypeVar("T")


class BadReply(JudgeError):
    """The server answered, but not usably. Asking again may help."""


def image_part(jpeg: bytes, detail: str | None) -> dict[str, Any]:
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


def json_in(text: str) -> Any:
    """Servers that ignore `response_format` put fences or a sentence around the object."""
    try:
        return json.loads(text[text.find("{") : text.rfind("}") + 1])
    except (ValueError, RecursionError):
        raise BadReply(f"the reply is not JSON: {text[:80]!r}") from None


class ChatClient:
    def __init__(
        self, model: str, base_url: str, timeout: float, retries: int, key_variable: str
    ) -> None:
        self._model = model
        self._base_url = _checked(base_url)
        self._key_variable = key_variable
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{key_variable} holds characters that no key has. Copy it again.")
        self._client = openai.OpenAI(
            api_key=self._key or "none",
            base_url=base_url,
            timeout=timeout,
            max_retries=0,
            # A proxy that the environment names cannot reach this machine's own server.
            http_client=openai.DefaultHttpxClient(mounts=dict.fromkeys(LOOPBACK)),
        )
        self._retries = retries
        self.meter = Meter()

    @waiting()
    def ask(
        self, messages: list[Any], parse: Callable[[str], T], estimate: Usage, **options: Any
    ) -> T:
        """The parsed reply. `parse` raises BadReply to have the question asked again."""
        bad_replies = 0
        for attempt in range(self._retries + 1):
            try:
                return parse(self._complete(messages, estimate, options))
            except BadReply as error:
                bad_replies += 1
                reason, delay = str(error), 0.0 if bad_replies < MAX_BAD_REPLIES else None
            except openai.APIStatusError as error:
                self._stop_if_hopeless(error)
                reason = f"{self._base_url}: {words_of(error)}"
                delay = delay_before_retry(error, attempt)
                if delay and error.status_code == 429:  # the limit is on all requests alike
                    self.meter.hold_all(delay)
            except openai.OpenAIError as error:
                reason, delay = f"{self._base_url}: {error}", backoff(attempt)
            if delay is None or attempt == self._retries:
                break
            self.meter.sleep(delay)
        raise JudgeError(self._without_key(reason))

    def check(self) -> None:
        """Ask for the list of models, which is free. A server need not have one."""
        try:
            self._client.with_options(timeout=CHECK_SECONDS).get("/models", cast_to=str)
        except openai.APIConnectionError:
            raise InputError(
                f"The judge at {self._base_url} does not answer. Start it, or correct the URL."
            ) from None
        except openai.APIStatusError as error:
            if error.status_code == 401:
                self._stop_if_hopeless(error)

    def _complete(self, messages: list[Any], estimate: Usage, options: dict[str, Any]) -> str:
        with self.meter.request(estimate) as count:
            try:
                completion = self._client.chat.completions.create(
                    model=self._model, messages=messages, **options
                )
            except openai.APITimeoutError:
                count(estimate)  # the server may have finished, and charged for it
                raise
            except ValueError:
                completion = None
            count(_usage(completion) or estimate)
        return self._without_key(_text(completion))

    def _stop_if_hopeless(self, error: openai.APIStatusError) -> None:
        if is_out_of_quota(error):
            remedy = "The account's quota is used up. Add credit, and run the same command again."
        elif is_refused(error):
            remedy = f"Check {self._key_variable}, the model's name and the base URL."
        else:
            return
        said = Failure.of(self._without_key(words_of(error))).reason
        raise InputError(
            f"{self._base_url} refused the judge {self._model}: {said}. {remedy}"
        ) from None

    def _without_key(self, said: object) -> str:
        """Some servers quote the key back."""
        secret = len(self._key) >= MIN_SECRET_LENGTH
        return str(said).replace(self._key, "<key>") if secret else str(said)


def _usage(completion: Any) -> Usage | None:
    try:
        sent, written = int(completion.usage.prompt_tokens), int(completion.usage.completion_tokens)
        # Some servers count reasoning in the total alone.
        written = max(written, int(completion.usage.total_tokens or 0) - sent)
    except (AttributeError, TypeError, ValueError):
        return None
    return Usage(1, sent, written) if sent > 0 else None


def _text(completion: Any) -> str:
    try:  # the SDK does not check that a 200 holds a completion
        choice = completion.choices[0]
        text, refusal = choice.message.content, choice.message.refusal
    except (AttributeError, IndexError, KeyError, TypeError):
        raise BadReply("the reply is not a chat completion") from None
    if refusal:
        raise BadReply(f"the judge refused: {refusal}")
    if choice.finish_reason in ("length", "content_filter", "abort"):
        raise BadReply(f"the reply was cut off ({choice.finish_reason})")
    if not text or not isinstance(text, str):
        raise BadReply("the reply is empty")
    return str(text)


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
