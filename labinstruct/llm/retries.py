"""The retry policy of judges, drafting and hosted video models.

A client decides which of its errors are safe to repeat, and raises RetryableError for them. This
module decides how often to repeat a request, and how long to wait.
"""

import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import TypeVar

import tenacity

from labinstruct.liveness import waiting
from labinstruct.progress import printable

logger = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 120
MAX_RETRY_AFTER_SECONDS = 600
LONG_WAIT_SECONDS = 10

T = TypeVar("T")


class RetryableError(Exception):
    """A request failed, and it is safe to send it again. The message is logged: redact the key."""

    def __init__(
        self,
        message: str,
        *,
        retry_after: float | None = None,
        rate_limited: bool = False,
        max_retries: int | None = None,
    ) -> None:
        """`max_retries` limits the retries after failures of this kind, within the policy's."""
        super().__init__(message)
        self.retry_after = retry_after
        self.rate_limited = rate_limited
        self.max_retries = max_retries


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
        failures_by_limit: Counter[int | None] = Counter()

        def should_retry(error: BaseException) -> bool:
            if not isinstance(error, RetryableError):
                return False
            return error.retry_after is None or error.retry_after <= MAX_RETRY_AFTER_SECONDS

        def wait(state: tenacity.RetryCallState) -> float:
            # tenacity also calls this after the last attempt, whose rate limit counts as well.
            delay = self._delay(state)
            if pause_all and _error_of(state).rate_limited:
                pause_all(delay)
            return delay

        def should_stop(state: tenacity.RetryCallState) -> bool:
            limit = _error_of(state).max_retries
            failures_by_limit[limit] += 1
            if limit is not None and failures_by_limit[limit] > limit:
                return True
            return state.attempt_number > self.retries

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(should_retry),
            stop=should_stop,
            wait=wait,
            sleep=sleep,
            before_sleep=self._log,
            reraise=True,
        )(request)

    def _delay(self, state: tenacity.RetryCallState) -> float:
        """The server's delay is a minimum. Were it all, "1 second" would use up the retries."""
        asked = _error_of(state).retry_after
        first = self.first_delay if asked is None else min(asked, self.first_delay)
        backoff = tenacity.wait_exponential(first, max=MAX_BACKOFF_SECONDS)
        # The jitter keeps requests that failed together from being retried together.
        return max(asked or 0.0, backoff(state) * random.uniform(0.75, 1))

    def _log(self, state: tenacity.RetryCallState) -> None:
        logger.log(
            logging.WARNING if state.upcoming_sleep >= LONG_WAIT_SECONDS else logging.DEBUG,
            f"Retry {state.attempt_number} of {self.retries} in {state.upcoming_sleep:.1f} "
            f"seconds: {printable(str(_error_of(state)))}",
        )


def _error_of(state: tenacity.RetryCallState) -> RetryableError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, RetryableError)
    return error


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds for which the server asks to wait, if it says so."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
