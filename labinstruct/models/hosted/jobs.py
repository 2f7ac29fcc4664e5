"""Keep several jobs running at the vendor, and never pay for one twice.

All requests come from one thread, so an interruption leaves at most one submission in doubt.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from labinstruct.errors import InputError
from labinstruct.llm.retries import RetryableError, RetryPolicy
from labinstruct.models.base import GenerationFailed, VideoRequest, VideoResult
from labinstruct.models.hosted.client import MaybeSubmitted, Outage, VendorClient, error_text
from labinstruct.models.hosted.job_file import JobFile
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.hosted.vendors import JobState, Submission
from labinstruct.progress import printable

logger = logging.getLogger(__name__)

# Without this limit, a service that accepts jobs and returns nothing would be paid for every task.
MAX_OUTAGES_IN_A_ROW = 3

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    request: VideoRequest
    file: JobFile
    id: str
    deadline: float


class JobQueue:
    def __init__(
        self,
        client: VendorClient,
        settings: Hosting,
        to_submission: Callable[[VideoRequest], Submission],
    ) -> None:
        self._client, self._settings, self._to_submission = client, settings, to_submission
        self._retry_policy = RetryPolicy(settings.retries, first_delay=settings.poll_seconds)
        self._unsubmitted: deque[tuple[VideoRequest, JobFile]] = deque()
        self._running: list[Job] = []
        self._outages = 0
        self._refusal: InputError | None = None

    def run(self, requests: Sequence[tuple[VideoRequest, JobFile]]) -> Iterator[VideoResult]:
        yield from self._resume(requests)
        while True:
            yield from self._collect()
            yield from self._submit_more()
            if not self._running:
                break
            time.sleep(self._settings.poll_seconds)
        if self._refusal:
            raise self._refusal

    def _resume(self, requests: Sequence[tuple[VideoRequest, JobFile]]) -> Iterator[VideoResult]:
        for request, file in requests:
            if not (record := file.read()):
                self._unsubmitted.append((request, file))
            elif record.id:
                self._track(request, file, record.id)
            else:
                yield request, GenerationFailed(_in_doubt(file, record.submitted))

    def _submit_more(self) -> Iterator[VideoResult]:
        while self._unsubmitted and len(self._running) < self._settings.jobs:
            request, file = self._unsubmitted.popleft()
            if self._outages >= MAX_OUTAGES_IN_A_ROW:
                reason = f"Not submitted, since the service failed {self._outages} tasks in a row."
                yield request, GenerationFailed(reason)
                continue
            submit = partial(self._submit, self._to_submission(request), file)
            try:
                self._track(request, file, self._with_retries(submit))
            except GenerationFailed as failure:
                if isinstance(failure, Outage):
                    self._outages += 1
                yield request, failure
            except InputError as refusal:
                self._stop_submitting(refusal)

    def _stop_submitting(self, refusal: InputError) -> None:
        """Running jobs are still collected: they are paid for, and their links last only a day."""
        self._refusal = refusal
        self._unsubmitted.clear()

    def _collect(self) -> Iterator[VideoResult]:
        for job in self._running.copy():
            outcome: bytes | GenerationFailed | None
            try:
                outcome = self._with_retries(partial(self._fetch_video, job))
            except Outage as outage:
                self._outages += 1
                outcome = Outage(
                    f"Job {job.id}: {outage}. Run the same command again to collect it."
                )
            except GenerationFailed as failure:
                reason = f"Job {job.id}: {failure}."
                if job.file.path.exists():
                    reason += f" To pay for another, remove {job.file.path}"
                outcome = GenerationFailed(reason)
            if isinstance(outcome, bytes):
                self._outages = 0
            if outcome is not None:
                self._running.remove(job)
                yield job.request, outcome

    def _track(self, request: VideoRequest, file: JobFile, job_id: str) -> None:
        logger.debug(f"Waiting for job {printable(job_id)} of {request.task.id}.")
        deadline = time.monotonic() + 60 * self._settings.wait_minutes
        self._running.append(Job(request, file, job_id, deadline))

    def _submit(self, submission: Submission, file: JobFile) -> str:
        record = file.claim()
        try:
            job_id = self._client.submit(submission)
        except MaybeSubmitted as error:
            raise MaybeSubmitted(f"{_in_doubt(file, record.submitted)} ({error})") from None
        except (RetryableError, GenerationFailed, InputError):
            file.release()
            raise
        file.confirm(record, job_id)
        return job_id

    def _fetch_video(self, job: Job) -> bytes | None:
        """Return None while the job is still running."""
        state, reply = self._client.poll(job.id)
        match state:
            case JobState.DONE:
                return self._client.download(reply.video_url)
            case JobState.FAILED:
                job.file.release()
                if refusal := self._client.account_refusal(reply):
                    self._stop_submitting(refusal)
                raise GenerationFailed(f"{reply.status.lower()} ({error_text(reply)})")
            case JobState.NOT_FOUND:
                raise GenerationFailed("it has expired, or it belongs to another account")
            case JobState.WAITING if time.monotonic() > job.deadline:
                raise Outage(f"it is unfinished after {self._settings.wait_minutes:g} minutes")
        return None

    def _with_retries(self, request: Callable[[], T]) -> T:
        try:
            return self._retry_policy.call(request)
        except RetryableError as error:
            raise Outage(str(error)) from None


def _in_doubt(file: JobFile, submitted: str) -> str:
    return (
        f"The submission at {submitted} may have been charged, so it is not sent again. If the "
        f'vendor\'s console lists that job, set "id" in {file.path} to its id; if not, remove '
        "that file."
    )
