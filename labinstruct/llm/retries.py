"""The retry policy of judges, drafting and hosted video models.

A client decides which of its errors are safe to repeat, and raises RetryableError for them. This
module decides how often to repeat a request, and how long to wait.
"""

import logging
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import TypeVar

import tenacity

from labinstruct.liveness import waiting
from labinstruct.progress import printable

logger = logging.getLogger(__name__)

MAX_DELAY_SECONDS = 120
MAX_PAID_RETRIES = 2

T = TypeVar("T")


class RetryableError(Exception):
    """A request failed, and it is safe to send it again. The message is logged: redact the key."""

    def __init__(
        self,
        message: str,
        *,
        headers: Mapping[str, str] | None = None,
        rate_limited: bool = False,
        paid: bool = False,
    ) -> None:
        """`headers` are the response's. `paid` means that an unusable reply was charged for."""
        super().__init__(message)
        self.retry_after = _retry_after(headers or {})
        self.rate_limited = rate_limited
        self.paid = paid


@dataclass(frozen=True)
class RetryPolicy:
    retries: int
    first_delay: float = 0.5
    """Seconds before the first retry. The delay doubles with each retry."""

    @waiting()
    def call(
        self,
        request: Callable[[], T],
        sleep: Callable[[float], None] = time.sleep,
        pause_all: Callable[[float], None] | None = None,
    ) -> T:
        """Return the result of `request`, or raise its last error.

        After a rate limit, `pause_all` gets the seconds for which other threads must wait too.
        """
        paid_failures = 0

        def should_retry(error: BaseException) -> bool:
            nonlocal paid_failures
            if not isinstance(error, RetryableError):
                return False
            if error.paid:
                paid_failures += 1
                return paid_failures <= MAX_PAID_RETRIES
            return error.retry_after is None or error.retry_after <= MAX_DELAY_SECONDS

        def wait(state: tenacity.RetryCallState) -> float:
            # tenacity also calls this after the last attempt, whose rate limit counts as well.
            delay = self._delay(state)
            if pause_all and _error_of(state).rate_limited:
                pause_all(delay)
            return delay

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(should_retry),
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=wait,
            sleep=sleep,
            before_sleep=self._log,
            reraise=True,
        )(request)

    def _delay(self, state: tenacity.RetryCallState) -> float:
        error = _error_of(state)
        if error.paid:  # the server is healthy, so waiting would not help
            return 0.0
        if error.retry_after is not None:
            return max(0.0, error.retry_after)
        backoff = tenacity.wait_exponential(self.first_delay, max=MAX_DELAY_SECONDS)
        # The jitter keeps requests that failed together from being retried together.
        return backoff(state) * random.uniform(0.75, 1)

    def _log(self, state: tenacity.RetryCallState) -> None:
        logger.debug(
            f"Retry {state.attempt_number} of {self.retries} in {state.upcoming_sleep:.1f} "
            f"seconds: {printable(str(_error_of(state)))}"
        )


def _error_of(state: tenacity.RetryCallState) -> RetryableError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, RetryableError)
    return error


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds for which the server asks to wait, if it says so."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
