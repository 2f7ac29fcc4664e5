"""Single requests to a vendor. Each error says whether it is safe to ask again."""

import json
import os
from typing import Any
from urllib.parse import quote

import httpx2

from labinstruct.errors import InputError
from labinstruct.models.base import GenerationFailed
from labinstruct.models.hosted.mp4 import is_whole_mp4
from labinstruct.models.hosted.vendors import Reply, Request, State, Vendor

# Anything shorter is a placeholder, and hiding it would garble ordinary words.
MIN_SECRET_LENGTH = 8
# A message must leave room for the remedy.
MAX_QUOTED_LENGTH = 200
NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


class Outage(GenerationFailed):
    """The service is at fault, not the task."""


class TryAgain(Outage):
    """The request had no effect, and may succeed later."""

    def __init__(self, reason: str, retry_after: str = "") -> None:
        super().__init__(reason)
        self.seconds = float(retry_after) if retry_after.isdecimal() else 0.0


class MaybeSubmitted(Outage):
    """There may be a job, and a bill, whose id never arrived."""


class Client:
    def __init__(self, vendor: Vendor, base_url: str, http: httpx2.Client) -> None:
        self.base_url = base_url
        self._vendor, self._http = vendor, http
        self._key = os.environ.get(vendor.key_variable, "").strip()
        if not self._key:
            raise InputError(f"{vendor.key_variable} is not set. Set it to your key for {base_url}")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{vendor.key_variable} holds characters that no key has.")
        self._login = {"Authorization": f"Bearer {self._key}"}

    def submit(self, request: Request) -> str:
        """The new job's id. Any error of ours but MaybeSubmitted means that there is no job."""
        try:
            response = self._http.post(
                self.base_url + self._vendor.submit_path,
                json=self._vendor.body(request),
                headers={**self._login, **self._vendor.submit_headers},
            )
        except NEVER_SENT as error:
            raise TryAgain(f"{self.base_url} cannot be reached ({self._quote(error)})") from None
        except httpx2.HTTPError as error:
            raise MaybeSubmitted(self._quote(error)) from None

        reply, status = self._read(response), response.status_code
        if response.is_success and reply.job_id:
            return reply.job_id
        said = _said(response, reply)
        # A server or a gateway may fail, time out or find a conflict after it has made the job.
        if not response.is_client_error or status in (408, 409):
            raise MaybeSubmitted(said)
        if status in (401, 402, 403, 404) or reply.code in self._vendor.account_codes:
            raise self._refusal(said)
        if status == 429 or reply.code.startswith("Throttling"):
            raise TryAgain(f"The vendor is busy ({said})", response.headers.get("Retry-After", ""))
        raise GenerationFailed(f"The vendor refused this task ({said})")

    def poll(self, job_id: str) -> tuple[State, Reply]:
        url = f"{self.base_url}{self._vendor.jobs_path}/{quote(job_id, safe='')}"
        try:
            response = self._http.get(url, headers=self._login)
        except httpx2.HTTPError as error:
            raise TryAgain(f"its state cannot be read ({self._quote(error)})") from None

        reply, status = self._read(response), response.status_code
        if response.is_success and reply.status:
            return self._vendor.final_states.get(reply.status, State.WAITING), reply
        said = _said(response, reply)
        if status in (401, 402, 403) or reply.code in self._vendor.account_codes:
            raise self._refusal(said)
        if status == 404:
            return State.FORGOTTEN, reply
        raise TryAgain(
            f"its state cannot be read ({said})", response.headers.get("Retry-After", "")
        )

    def download(self, url: str) -> bytes:
        """The file lies on another host, which must not see the key."""
        try:
            response = self._http.get(url, follow_redirects=True)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise TryAgain(f"its video cannot be fetched ({type(error).__name__})") from None
        if response.status_code in (403, 404, 410):
            raise GenerationFailed(f"its video's link has expired (HTTP {response.status_code})")
        if not response.is_success:
            raise TryAgain(f"its video cannot be fetched (HTTP {response.status_code})")
        if not is_whole_mp4(response.content):
            raise TryAgain("its video is not a whole MP4 file")
        return response.content

    def account_refusal(self, reply: Reply) -> InputError | None:
        """An account can also run dry between the start of a job and its end."""
        return self._refusal(complaint(reply)) if reply.code in self._vendor.account_codes else None

    def _refusal(self, said: str) -> InputError:
        return InputError(
            f"{self.base_url} refused ({said}). Check {self._vendor.key_variable}, the account's "
            "balance, --hosted.base-url and --hosted.model-id. The same command collects the "
            "jobs already submitted, whose videos the vendor keeps for 24 hours."
        )

    def _read(self, response: httpx2.Response) -> Reply:
        try:
            document: Any = json.loads(self._without_key(response.text))
        except ValueError:
            document = None
        return self._vendor.read(document)

    def _quote(self, error: Exception) -> str:
        return self._without_key(f"{type(error).__name__}: {error}")[:MAX_QUOTED_LENGTH]

    def _without_key(self, text: str) -> str:
        """Some servers quote the key back."""
        return text.replace(self._key, "<key>") if len(self._key) >= MIN_SECRET_LENGTH else text


def complaint(reply: Reply) -> str:
    """The vendor's own words, fit for a terminal."""
    words = ": ".join(filter(None, (reply.code, reply.message))) or "no reason given"
    return "".join(char if char.isprintable() else " " for char in words[:MAX_QUOTED_LENGTH])


def _said(response: httpx2.Response, reply: Reply) -> str:
    return f"HTTP {response.status_code}, {complaint(reply)}"
