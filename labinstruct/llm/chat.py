"""A client for OpenAI-compatible chat endpoints. Every request is metered and may be retried."""

import base64
import json
from collections.abc import Callable
from typing import Any, TypeVar

import httpx2
import openai

from labinstruct.errors import InputError
from labinstruct.llm.credentials import ApiKey, is_plain_url
from labinstruct.llm.meter import Meter
from labinstruct.llm.replies import BadReply, Declined, answer_of, usage_of
from labinstruct.llm.retries import RetryableError, RetryPolicy
from labinstruct.llm.server_errors import ServerError
from labinstruct.llm.usage import Usage
from labinstruct.progress import printable

CHECK_TIMEOUT_SECONDS = 20
MAX_QUOTED_LENGTH = 600
MAX_PAID_RETRIES = 2
FEW_RETRIES = 4  # for a failure that is unlikely to end, or that may have been charged
LOOPBACK = ("all://localhost", "all://127.0.0.1", "all://[::1]")
NO_JSON_REQUEST = (
    "If the server does not support response_format, leave that out with --no-json-request. For "
    "eval and train, pass --judge.no-json-request, or set no_json_request = true for that judge."
)

T = TypeVar("T")


class ChatError(Exception):
    """This request got no usable reply. Other requests may still succeed."""

    def __init__(self, message: str, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


class FormatRefused(InputError):
    """The server does not take the request's `response_format`."""


class Unreachable(InputError):
    """No server answers at the base URL."""


def image_part(jpeg: bytes, detail: str | None) -> dict[str, Any]:
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}
    if detail:
        image["detail"] = detail
    return {"type": "image_url", "image_url": image}


class ChatClient:
    NAME = "The judge"

    def __init__(
        self,
        model: str,
        base_url: str,
        timeout: float,
        retries: int,
        key_variable: str,
        no_json_request: bool = False,
    ) -> None:
        if not is_plain_url(base_url):  # the message must not quote it, since it may hold a key
            raise InputError(
                "The base URL must look like http://localhost:8000/v1, with no login or query "
                f"in it. Put the key in the environment variable {key_variable}."
            )
        self._model = model
        self._base_url = base_url
        self._format = {} if no_json_request else {"response_format": {"type": "json_object"}}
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
        # What the client has learnt about the server.
        self._has_replied = False
        self._seems_down = False
        self._option_names: dict[str, str] = {}

    def ask(
        self, messages: list[Any], parse: Callable[[str], T], estimate: Usage, **options: Any
    ) -> T:
        """Return the parsed answer, or raise ChatError. `parse` raises BadReply to ask again."""

        def attempt() -> T:
            completion = self._complete(messages, estimate, self._format | options)
            answer = ""
            try:
                answer = self._key.redact(answer_of(completion))
                return parse(answer)
            except BadReply as error:
                reason = f"{str(error).rstrip('.')}. It reads: {answer}" if answer else str(error)
                # The server is healthy, so waiting would not help.
                raise RetryableError(
                    self._quote(reason), retry_after=0, max_retries=MAX_PAID_RETRIES
                ) from error

        return self._with_retries(attempt)

    def check(self) -> None:
        """Test the URL and the key with a free request for the list of models."""
        try:
            self._client.with_options(timeout=CHECK_TIMEOUT_SECONDS).get("/models", cast_to=str)
        except openai.APIConnectionError as error:
            raise Unreachable(
                f"{self.NAME} at {self._base_url} does not answer ({self._cause(error)}). "
                "Start it, or correct the URL."
            ) from None
        except openai.APIStatusError as failure:
            _, refusal = _read_response(failure.response)
            # Any other status may only mean that there is no list.
            if refusal and refusal.status == 401 and not refusal.forbids_only_the_model_list:
                raise self._classify(refusal) from None

    def _with_retries(self, attempt: Callable[[], T]) -> T:
        try:
            return self._retry_policy.call(attempt, self.meter.sleep, self.meter.pause_all)
        except RetryableError as error:
            self._seems_down |= error.max_retries is None
            raise ChatError(str(error), isinstance(error.__cause__, Declined)) from None

    def _send(
        self, request: Callable[[], Any], estimate: Usage, used: Callable[[Any], Usage | None]
    ) -> tuple[Any, ServerError | None]:
        """Send one request, and record what it used: what its body says, or else the estimate."""
        with self.meter.request(estimate) as record_usage:
            try:
                response = request().http_response
            except openai.APIStatusError as failure:
                response = failure.response
            except openai.APIConnectionError as failure:
                if isinstance(failure, openai.APITimeoutError):
                    record_usage(estimate)  # the server may have finished, and charged for it
                raise self._no_response(failure) from None
            body, error = _read_response(response)
            if (usage := used(body)) or not error:
                record_usage(usage or estimate)
        if not error:
            self._has_replied, self._seems_down = True, False
        return body, error

    def _complete(self, messages: list[Any], estimate: Usage, options: dict[str, Any]) -> Any:
        """Return the body of a successful response."""
        sent = {self._option_names.get(name, name): value for name, value in options.items()}
        was_accepted = self._has_replied
        create = self._client.chat.completions.with_raw_response.create
        body, error = self._send(
            lambda: create(model=self._model, messages=messages, **sent), estimate, usage_of
        )
        if not error:
            return body
        if "max_completion_tokens" in sent and error.rejects_max_completion_tokens:
            self._option_names["max_completion_tokens"] = "max_tokens"  # as Mistral calls it
            return self._complete(messages, estimate, options)
        # Once the server has accepted it, an error that mentions the format is about this request.
        if error.rejects_json_request and self._format and not was_accepted:
            raise FormatRefused(f"{self._refusal(error)} {NO_JSON_REQUEST}")
        raise self._classify(error, was_charged=usage_of(body) is not None)

    def _no_response(self, failure: openai.APIConnectionError) -> RetryableError:
        message = f"{self._base_url}: {self._cause(failure)}"
        if isinstance(failure, openai.APITimeoutError):
            message = f"{self._base_url}: no reply within the timeout, {self._client.timeout} s"
            return RetryableError(message, max_retries=FEW_RETRIES)
        # A server that was never reached has no outage. More likely, the URL is wrong.
        never_reached = isinstance(failure.__cause__, httpx2.ConnectError) and not self._has_replied
        is_hopeless = never_reached or self._seems_down
        return RetryableError(message, max_retries=FEW_RETRIES if is_hopeless else None)

    def _classify(self, error: ServerError, was_charged: bool = False) -> Exception:
        """InputError stops the command, RetryableError is retried, ChatError fails this request."""
        words, refusal = self._quote(str(error)), self._refusal(error)
        if error.is_out_of_quota:
            return InputError(
                f"{refusal} The account's quota is used up. Add credit or wait until the quota is "
                "renewed, and run the same command again."
            )
        if error.is_refusal:
            return ChatError(f"{self._base_url}: {words}", is_refusal=True)
        if error.is_wrong_key_or_model:
            return InputError(
                f"{refusal} Check {self._key.variable}, the model's name and the base URL."
            )
        if not error.is_transient:
            return ChatError(f"{self._base_url}: {words}")

        max_retries = None
        if was_charged:
            max_retries = MAX_PAID_RETRIES
        elif self._seems_down or (error.status < 300 and not error.is_rate_limit):
            max_retries = FEW_RETRIES
        return RetryableError(
            f"{self._base_url}: {words}",
            retry_after=error.retry_after,
            rate_limited=error.is_rate_limit,
            max_retries=max_retries,
        )

    def _refusal(self, error: ServerError) -> str:
        words = self._quote(str(error)).rstrip(".")
        return f"{self._base_url} refused the request for {self._model}: {words}."

    def _cause(self, failure: openai.APIConnectionError) -> str:
        """The SDK's own message is only "Connection error"."""
        return self._quote(str(failure.__cause__ or "") or str(failure))

    def _quote(self, words: str) -> str:
        """The key is hidden first, because cutting the text might leave half of it."""
        return " ".join(printable(self._key.redact(words)).split())[:MAX_QUOTED_LENGTH]


def _read_response(response: httpx2.Response) -> tuple[Any, ServerError | None]:
    """Return the body, as JSON if it is that, and the error that the response reports."""
    try:
        body = json.loads(response.content)
    except (ValueError, RecursionError):
        body = response.text
    return body, ServerError.find(response.status_code, body, response.headers)
