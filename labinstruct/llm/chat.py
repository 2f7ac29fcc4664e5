"""A client for OpenAI-compatible chat endpoints. Every request is metered and may be retried."""

import base64
import json
from collections.abc import Callable
from typing import Any, TypeVar

import openai

from labinstruct.errors import InputError
from labinstruct.llm.credentials import ApiKey, is_plain_url
from labinstruct.llm.meter import Meter
from labinstruct.llm.retries import RetryableError, RetryPolicy
from labinstruct.llm.usage import Usage
from labinstruct.progress import printable

CHECK_TIMEOUT_SECONDS = 20
MAX_QUOTED_LENGTH = 500
LOOPBACK = ("all://localhost", "all://127.0.0.1", "all://[::1]")
BILLING_CODES = (
    "insufficient_quota",
    "credit_balance_exhausted",
    "billing_not_active",
    "spend_limit_exceeded",
)

T = TypeVar("T")


class ChatError(Exception):
    """This request got no usable reply. Other requests may still succeed."""


class BadReply(Exception):
    """The server replied, but the reply cannot be used. Asking again may help."""


def image_part(jpeg: bytes, detail: str | None) -> dict[str, Any]:
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}
    if detail:
        image["detail"] = detail
    return {"type": "image_url", "image_url": image}


def extract_json(text: str) -> Any:
    """Servers that ignore `response_format` put code fences or a sentence around the object."""
    try:
        return json.loads(text[text.find("{") : text.rfind("}") + 1])
    except (ValueError, RecursionError):
        raise BadReply(f"the reply is not JSON: {text[:80]!r}") from None


class ChatClient:
    def __init__(
        self, model: str, base_url: str, timeout: float, retries: int, key_variable: str
    ) -> None:
        if not is_plain_url(base_url):  # the message must not quote it, since it may hold a key
            raise InputError(
                "The base URL must look like http://localhost:8000/v1, with no login or query "
                f"in it. Put the key in the environment variable {key_variable}."
            )
        self._model = model
        self._base_url = base_url
        self._key = ApiKey(key_variable)
        self._client = openai.OpenAI(
            api_key=self._key.secret or "none",
            base_url=base_url,
            timeout=timeout,
            max_retries=0,  # the SDK's own retries would bypass the meter
            # A proxy from the environment cannot reach a server on this machine.
            http_client=openai.DefaultHttpxClient(mounts=dict.fromkeys(LOOPBACK)),
        )
        self._retry_policy = RetryPolicy(retries)
        self.meter = Meter()

    def ask(
        self, messages: list[Any], parse: Callable[[str], T], estimate: Usage, **options: Any
    ) -> T:
        """Return the parsed reply, or raise ChatError. `parse` raises BadReply to ask again."""

        def attempt() -> T:
            try:
                return parse(self._complete(messages, estimate, options))
            except BadReply as error:
                raise RetryableError(self._key.redact(str(error)), paid=True) from None
            except openai.APIStatusError as error:
                raise self._classify(error) from None
            except openai.OpenAIError as error:  # a timeout or a dropped connection
                raise RetryableError(self._key.redact(f"{self._base_url}: {error}")) from None

        try:
            return self._retry_policy.call(attempt, self.meter.sleep, self.meter.pause_all)
        except RetryableError as error:
            raise ChatError(str(error)) from None

    def check(self) -> None:
        """Test the URL and the key with a free request for the list of models."""
        try:
            self._client.with_options(timeout=CHECK_TIMEOUT_SECONDS).get("/models", cast_to=str)
        except openai.APIConnectionError:
            raise InputError(
                f"The judge at {self._base_url} does not answer. Start it, or correct the URL."
            ) from None
        except openai.APIStatusError as error:
            if error.status_code == 401:  # any other status may only mean that there is no list
                raise self._classify(error) from None

    def _complete(self, messages: list[Any], estimate: Usage, options: dict[str, Any]) -> str:
        with self.meter.request(estimate) as record_usage:
            try:
                completion = self._client.chat.completions.create(
                    model=self._model, messages=messages, **options
                )
            except openai.APITimeoutError:
                record_usage(estimate)  # the server may have finished, and charged for it
                raise
            except ValueError:
                completion = None
            record_usage(_usage(completion) or estimate)
        return self._key.redact(_text(completion))

    def _classify(self, error: openai.APIStatusError) -> Exception:
        """InputError stops the command, RetryableError is retried, ChatError fails this request."""
        status, response = error.status_code, error.response
        # The SDK's own message leaves out a body that is not in OpenAI's format.
        body = " ".join(self._key.redact(response.text).split())
        message = printable(f"HTTP {status} {body}".strip())[:MAX_QUOTED_LENGTH]
        refusal = f"{self._base_url} refused the request for {self._model}: {message}."

        # An empty quota comes as a 429, like a rate limit, but waiting does not end it.
        if status == 402 or any(str(c).endswith(BILLING_CODES) for c in (error.type, error.code)):
            return InputError(
                f"{refusal} The account's quota is used up. Add credit, and run the same command "
                "again."
            )
        if status in (401, 403, 404) or "API_KEY_INVALID" in body:  # Gemini sends that with a 400
            return InputError(
                f"{refusal} Check {self._key.variable}, the model's name and the base URL."
            )
        message = f"{self._base_url}: {message}"
        is_transient = status in (408, 409, 429) or status >= 500
        if is_transient and response.headers.get("x-should-retry") != "false":
            return RetryableError(message, headers=response.headers, rate_limited=status == 429)
        return ChatError(message)


def _usage(completion: Any) -> Usage | None:
    try:
        input_tokens = int(completion.usage.prompt_tokens)
        output_tokens = int(completion.usage.completion_tokens)
        # Some servers count reasoning tokens only in the total.
        output_tokens = max(output_tokens, int(completion.usage.total_tokens or 0) - input_tokens)
    except (AttributeError, TypeError, ValueError):
        return None
    return Usage(1, input_tokens, output_tokens) if input_tokens > 0 else None


def _text(completion: Any) -> str:
    try:  # the SDK does not check that a 200 response holds a completion
        choice = completion.choices[0]
        text, refusal = choice.message.content, choice.message.refusal
    except (AttributeError, IndexError, KeyError, TypeError):
        raise BadReply("the reply is not a chat completion") from None
    if refusal:
        raise BadReply(f"the model refused: {refusal}")
    if choice.finish_reason in ("length", "content_filter", "abort"):
        raise BadReply(f"the reply was cut off ({choice.finish_reason})")
    if not text or not isinstance(text, str):
        raise BadReply("the reply is empty")
    return str(text)
