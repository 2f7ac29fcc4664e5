"""Keep several jobs in flight, and never pay for one twice.

One thread does it all, so an interruption leaves at most one submission in doubt.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from labinstruct.errors import InputError
from labinstruct.models.base import GenerationFailed, VideoRequest, VideoResult
from labinstruct.models.hosted.client import Client, MaybeSubmitted, Outage, TryAgain, complaint
from labinstruct.models.hosted.job_file import JobFile
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.hosted.vendors import Request, State

# A service that takes jobs and returns nothing would otherwise be paid for every task.
MAX_OUTAGES_IN_A_ROW = 3
MAX_RETRY_SECONDS = 120

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    order: VideoRequest
    file: JobFile
    id: str
    deadline: float


class JobQueue:
    def __init__(
        self, client: Client, settings: Hosting, request: Callable[[VideoRequest], Request]
    ) -> None:
        self._client, self._settings, self._request = client, settings, request
        self._unsubmitted: deque[tuple[VideoRequest, JobFile]] = deque()
        self._in_flight: list[Job] = []
        self._outages = 0
        self._refusal: InputError | None = None

    def run(self, orders: Sequence[tuple[VideoRequest, JobFile]]) -> Iterator[VideoResult]:
        yield from self._resume(orders)
        while True:
            yield from self._collect()
            yield from self._top_up()
            if not self._in_flight:
                break
            time.sleep(self._settings.poll_seconds)
        if self._refusal:
            raise self._refusal

    def _resume(self, orders: Sequence[tuple[VideoRequest, JobFile]]) -> Iterator[VideoResult]:
        for order, file in orders:
            if not (stored := file.read()):
                self._unsubmitted.append((order, file))
            elif stored.id:
                self._watch(order, file, stored.id)
            else:
                yield order, GenerationFailed(_in_doubt(file, stored.submitted))

    def _top_up(self) -> Iterator[VideoResult]:
        while self._unsubmitted and len(self._in_flight) < self._settings.jobs:
            order, file = self._unsubmitted.popleft()
            if self._outages >= MAX_OUTAGES_IN_A_ROW:
                why = f"Not submitted, since the service failed {self._outages} tasks in a row."
                yield order, GenerationFailed(why)
                continue
            try:
                self._watch(order, file, self._retry(self._submit, self._request(order), file))
            except GenerationFailed as failure:
                self._outages += isinstance(failure, Outage)
                yield order, failure
            except InputError as refusal:
                self._wind_down(refusal)

    def _wind_down(self, refusal: InputError) -> None:
        """Submit no more, but collect what is paid for: its links last only a day."""
        self._refusal = refusal
        self._unsubmitted.clear()

    def _collect(self) -> Iterator[VideoResult]:
        for job in self._in_flight.copy():
            outcome: bytes | GenerationFailed | None
            try:
                outcome = self._retry(self._video, job)
            except Outage as outage:
                self._outages += 1
                outcome = Outage(f"Job {job.id}: {outage}. The same command collects it.")
            except GenerationFailed as failure:
                kept = job.file.path.exists()
                remedy = f" To pay for another, remove {job.file.path}" if kept else ""
                outcome = GenerationFailed(f"Job {job.id}: {failure}.{remedy}")
            if isinstance(outcome, bytes):
                self._outages = 0
            if outcome is not None:
                self._in_flight.remove(job)
                yield job.order, outcome

    def _watch(self, order: VideoRequest, file: JobFile, job_id: str) -> None:
        deadline = time.monotonic() + 60 * self._settings.wait_minutes
        self._in_flight.append(Job(order, file, job_id, deadline))

    def _submit(self, request: Request, file: JobFile) -> str:
        intent = file.claim()
        try:
            job_id = self._client.submit(request)
        except MaybeSubmitted as doubt:
            raise MaybeSubmitted(f"{_in_doubt(file, intent.submitted)} ({doubt})") from None
        except (GenerationFailed, InputError):
            file.release()
            raise
        file.confirm(intent, job_id)
        return job_id

    def _video(self, job: Job) -> bytes | None:
        """None while the vendor is at work."""
        state, reply = self._client.poll(job.id)
        match state:
            case State.DONE:
                return self._client.download(reply.video_url)
            case State.FAILED:
                job.file.release()
                if refusal := self._client.account_refusal(reply):
                    self._wind_down(refusal)
                raise GenerationFailed(f"{reply.status.lower()} ({complaint(reply)})")
            case State.FORGOTTEN:
                raise GenerationFailed("the vendor has forgotten it, or it is another account's")
            case State.WAITING if time.monotonic() > job.deadline:
                raise Outage(f"unfinished after {self._settings.wait_minutes:g} minutes")
        return None

    def _retry(self, attempt: Callable[..., T], *arguments: object) -> T:
        for tries in range(self._settings.retries):
            try:
                return attempt(*arguments)
            except TryAgain as delay:
                backoff = self._settings.poll_seconds * 2**tries
                time.sleep(min(max(backoff, delay.seconds), MAX_RETRY_SECONDS))
        return attempt(*arguments)


def _in_doubt(file: JobFile, submitted: str) -> str:
    return (
        f"The submission at {submitted} may have been charged, so it is not sent again. If the "
        f'vendor\'s console lists that job, set "id" in {file.path} to its id; if not, remove '
        "that file."
    )
