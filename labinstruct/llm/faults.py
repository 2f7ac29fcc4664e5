"""What an endpoint's error means: stop everything, ask again later, or give up on this request."""

import random
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import openai

MAX_DELAY_SECONDS = 120
FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30
BILLING = (
    "insufficient_quota",
    "credit_balance_exhausted",
    "billing_not_active",
    "spend_limit_exceeded",
)


def words_of(error: openai.APIStatusError) -> str:
    """The SDK's own message leaves out any body that is not shaped as OpenAI's."""
    return f"HTTP {error.status_code} {' '.join(error.response.text.split())}".strip()


def is_out_of_quota(error: openai.APIStatusError) -> bool:
    """It comes as a 429, like a rate limit, but no wait ends it."""
    return error.status_code == 402 or any(
        str(n).endswith(BILLING) for n in (error.type, error.code)
    )


def is_refused(error: openai.APIStatusError) -> bool:
    # Gemini answers a wrong key with 400.
    return error.status_code in (401, 403, 404) or "API_KEY_INVALID" in error.response.text


def delay_before_retry(error: openai.APIStatusError, attempt: int) -> float | None:
    """None where asking again is of no use."""
    passing = error.status_code in (408, 409, 429) or error.status_code >= 500
    if not passing or error.response.headers.get("x-should-retry") == "false":
        return None
    asked = _requested_delay(error)
    if asked is None:
        return backoff(attempt)
    return max(0, asked) if asked <= MAX_DELAY_SECONDS else None


def backoff(attempt: int) -> float:
    # The jitter keeps requests that failed together from returning together.
    return min(MAX_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2.0**attempt) * random.uniform(0.75, 1)


def _requested_delay(error: openai.APIStatusError) -> float | None:
    headers = error.response.headers
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
