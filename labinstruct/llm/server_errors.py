"""Find the error in a chat server's response, and tell what it means.

Servers agree on little but the HTTP status. So the other signs are looked for in all the words of
an error, whichever field they are in.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from labinstruct.llm.replies import as_text
from labinstruct.llm.retries import retry_after

# OpenAI sends these with 429, like a rate limit, and Anthropic with 400.
NO_QUOTA = (
    "insufficient_quota|credit_balance_exhausted|billing_not_active|billing_hard_limit_reached"
    '|spend_limit_exceeded|credit balance is too low|"quotaId": "[^"]*PerDay'
)
# Gemini reports a wrong key with 400, and LM Studio a wrong path with 200.
WRONG_KEY_OR_URL = "API_KEY_INVALID|API key not valid|pass a valid API key|Unexpected endpoint"
# The codes of OpenAI, Azure, DashScope, Gemini and MiniMax. A gateway may give them any status.
CONTENT_FILTER = re.compile(
    'content_policy_violation|"content_filter"|ResponsibleAIPolicyViolation'
    "|data_?inspection_?failed|PROHIBITED_CONTENT|new_sensitive",
    re.IGNORECASE,
)
# OpenRouter and xAI send these with 403, like a wrong key.
MODERATED = "flagged|moderation|guardrail|content.policy|request blocked|usage guidelines"
# Anthropic's list of models needs another header, and a restricted OpenAI key may not read it.
LIST_FORBIDDEN = "invalid bearer token|x-api-key header|missing scopes"
UNKNOWN_FIELD = "extra_forbidden|extra inputs|unknown|unrecognized|unsupported parameter"
RETRY_DELAY = re.compile(r"retryDelay\W+(\d+(?:\.\d+)?)s")  # Gemini


@dataclass(frozen=True)
class ServerError:
    status: int
    words: str
    """The server's message, and then the error's other fields. It may quote the API key."""
    headers: Mapping[str, str]

    @classmethod
    def find(cls, status: int, body: Any, headers: Mapping[str, str]) -> Self | None:
        """A gateway that has already sent 200 puts the error, with its status, in the body."""
        match body:
            case {"error": error} | [{"error": error}, *_] if error:
                pass
            case {"choices": [{"error": error}, *_]} if error:
                pass
            case _ if status >= 300:
                error = body
            case _:
                return None
        if not isinstance(error, dict):
            return cls(status, as_text(error), headers)
        if status < 300 and re.fullmatch("[45][0-9][0-9]", str(error.get("code"))):
            status = int(error["code"])
        message = as_text(error.get("message") or "")
        details = as_text(error | {"message": None}).removeprefix("{}")
        return cls(status, f"{message} {details}", headers)

    def __str__(self) -> str:
        return f"HTTP {self.status} {self.words}"

    @property
    def retry_after(self) -> float | None:
        if delay := RETRY_DELAY.search(self.words):
            return float(delay[1])
        return retry_after(self.headers)

    @property
    def is_out_of_quota(self) -> bool:
        if self.status == 402:
            return not self.is_rate_limit
        return self._says(NO_QUOTA)

    @property
    def is_rate_limit(self) -> bool:
        if self.status == 402:  # OpenRouter reserves credit for the requests in flight
            return self.retry_after is not None or self._says("in_flight_budget")
        return self.status == 429 or (self.status < 300 and self._says("rate.limit"))

    @property
    def is_refusal(self) -> bool:
        """Whether a server that works has turned away what this request holds.

        Filters have too many wordings to list, so a plain "bad request" counts as well.
        """
        if self.status in (400, 413, 422, 451) or CONTENT_FILTER.search(self.words):
            return not self._says(WRONG_KEY_OR_URL)
        return (self.status == 403 or self.status < 300) and self._says(MODERATED)

    @property
    def is_wrong_key_or_model(self) -> bool:
        return self.status in (401, 403, 404) or self._says(WRONG_KEY_OR_URL)

    @property
    def forbids_only_the_model_list(self) -> bool:
        return self._says(LIST_FORBIDDEN)

    @property
    def is_transient(self) -> bool:
        if self.headers.get("x-should-retry") == "false":
            return False
        return self.is_rate_limit or self.status in (408, 409) or not 300 <= self.status < 500

    @property
    def rejects_json_request(self) -> bool:
        return self.status in (400, 422) and self._says(
            "response_format|json_object|json_schema|json mode"
        )

    @property
    def rejects_max_completion_tokens(self) -> bool:
        is_named = self.status in (400, 422) and self._says("max_completion_tokens")
        return is_named and self._says(UNKNOWN_FIELD)

    def _says(self, pattern: str) -> bool:
        """A gateway's 5xx may quote another server, whose words are not about this account."""
        return self.status < 500 and bool(re.search(pattern, self.words, re.IGNORECASE))
