"""The `--hosted.*` settings."""

from typing import Literal

from pydantic import Field, field_validator

from labinstruct.llm.credentials import is_plain_url
from labinstruct.schema import Settings


class Hosting(Settings):
    base_url: str | None = None
    """URL of the vendor's API, in the region of your key."""
    model_id: str | None = Field(None, min_length=1)
    """The vendor's name for the model, if it differs from the default."""
    resolution: Literal["480p", "720p", "1080p"] = "480p"
    """Resolution of the video. Its aspect ratio is that of the first frame."""
    jobs: int = Field(4, ge=1, le=64)
    """Number of jobs that run at the vendor at the same time."""
    poll_seconds: float = Field(10, gt=0, le=600)
    """Seconds between status checks of a job. It is also the delay before the first retry."""
    wait_minutes: float = Field(120, gt=0)
    """Minutes to wait for a job. An unfinished job is left for the next run to collect."""
    timeout: float = Field(120, gt=0, le=3600)
    """Seconds without a response after which a request fails."""
    retries: int = Field(4, ge=0, le=20)
    """Maximum number of retries of a request that is safe to repeat."""

    @field_validator("base_url")
    @classmethod
    def _url_cannot_hold_a_key(cls, base_url: str) -> str:
        if not is_plain_url(base_url):
            raise ValueError(
                "base_url must look like https://host/api/v1, with no login or query in it. "
                "Put the key in the vendor's environment variable."
            )
        return base_url.rstrip("/")
