"""Single requests to a vendor. The type of each error says whether the request may be repeated."""

import json
from typing import Any
from urllib.parse import quote

import httpx2

from labinstruct.errors import InputError
from labinstruct.llm.credentials import ApiKey
from labinstruct.llm.retries import RetryableError, retry_after
from labinstruct.models.base import GenerationFailed
from labinstruct.models.hosted.mp4 import is_complete_mp4
from labinstruct.models.hosted.vendors import JobState, Submission, Vendor, VendorReply
from labinstruct.progress import printable

# Quotes are short, so that a message that is cut off still includes what to do.
MAX_QUOTED_LENGTH = 200
NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


class Outage(GenerationFailed):
    """The failure is caused by the service, not by the task."""


class MaybeSubmitted(Outage):
    """The vendor may have created and charged for a job whose id never arrived."""


class VendorClient:
    def __init__(self, vendor: Vendor, base_url: str, http: httpx2.Client) -> None:
        self.base_url = base_url
        self._vendor, self._http = vendor, http
        self._key = ApiKey(vendor.key_variable)
        if not self._key.secret:
            raise InputError(f"{vendor.key_variable} is not set. Set it to your key for {base_url}")
        self._authorization = {"Authorization": f"Bearer {self._key.secret}"}

    def submit(self, submission: Submission) -> str:
        """Return the new job's id.

        After MaybeSubmitted a job may exist. After any other error that this raises, none does.
        """
        try:
            response = self._http.post(
                self.base_url + self._vendor.submit_path,
                json=self._vendor.body(submission),
                headers={**self._authorization, **self._vendor.submit_headers},
            )
        except NEVER_SENT as error:
            reason = f"{self.base_url} cannot be reached ({self._quote(error)})"
            raise RetryableError(reason) from None
        except httpx2.HTTPError as error:
            raise MaybeSubmitted(self._quote(error)) from None

        reply, status = self._parse(response), response.status_code
        if response.is_success and reply.job_id:
            return reply.job_id
        message = f"HTTP {status}, {error_text(reply)}"
        # A server or a gateway may fail, time out or report a conflict after it created the job.
        if not response.is_client_error or status in (408, 409):
            raise MaybeSubmitted(message)
        if status in (401, 402, 403, 404) or reply.code in self._vendor.account_codes:
            raise self._refusal(message)
        if status == 429 or reply.code.startswith("Throttling"):
            raise RetryableError(
                f"The vendor is busy ({message})", retry_after=retry_after(response.headers)
            )
        raise GenerationFailed(f"The vendor refused this task ({message})")

    def poll(self, job_id: str) -> tuple[JobState, VendorReply]:
        url = f"{self.base_url}{self._vendor.jobs_path}/{quote(job_id, safe='')}"
        try:
            response = self._http.get(url, headers=self._authorization)
        except httpx2.HTTPError as error:
            raise RetryableError(f"its state cannot be read ({self._quote(error)})") from None

        reply, status = self._parse(response), response.status_code
        if response.is_success and reply.status:
            return self._vendor.final_states.get(reply.status, JobState.WAITING), reply
        message = f"HTTP {status}, {error_text(reply)}"
        if status in (401, 402, 403) or reply.code in self._vendor.account_codes:
            raise self._refusal(message)
        if status == 404:
            return JobState.NOT_FOUND, reply
        raise RetryableError(
            f"its state cannot be read ({message})", retry_after=retry_after(response.headers)
        )

    def download(self, url: str) -> bytes:
        """The video is on another host, so this request does not carry the key."""
        try:
            response = self._http.get(url, follow_redirects=True)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise RetryableError(f"its video cannot be fetched ({type(error).__name__})") from None
        status = response.status_code
        if status in (403, 404, 410):
            raise GenerationFailed(f"its video's link has expired (HTTP {status})")
        if not response.is_success:
            reason = f"its video cannot be fetched (HTTP {status})"
            raise RetryableError(reason, retry_after=retry_after(response.headers))
        if not is_complete_mp4(response.content):
            raise RetryableError("its video is not a whole MP4 file")
        return response.content

    def account_refusal(self, reply: VendorReply) -> InputError | None:
        """An account can also run out of credit while a job is running."""
        if reply.code in self._vendor.account_codes:
            return self._refusal(error_text(reply))
        return None

    def _refusal(self, message: str) -> InputError:
        return InputError(
            f"{self.base_url} refused the request ({message}). Check {self._key.variable}, the "
            "account's balance, --hosted.base-url and --hosted.model-id. Then run the same command "
            "again to collect the submitted jobs. The vendor keeps their videos for 24 hours."
        )

    def _parse(self, response: httpx2.Response) -> VendorReply:
        try:
            document: Any = json.loads(self._key.redact(response.text))
        except ValueError:
            document = None
        return self._vendor.parse(document)

    def _quote(self, error: Exception) -> str:
        return self._key.redact(f"{type(error).__name__}: {error}")[:MAX_QUOTED_LENGTH]


def error_text(reply: VendorReply) -> str:
    """Return the vendor's error code and message as one printable line."""
    text = ": ".join(filter(None, (reply.code, reply.message))) or "no reason given"
    return printable(text[:MAX_QUOTED_LENGTH])
