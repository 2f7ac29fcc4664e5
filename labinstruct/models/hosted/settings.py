"""What the user decides about a hosted model."""

from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from labinstruct.schema import Settings


class Hosting(Settings):
    base_url: str | None = None
    """The vendor's API in the region of your key."""
    model_id: str | None = Field(None, min_length=1)
    """The vendor's own name for the model, where it is not the usual one."""
    resolution: Literal["480p", "720p", "1080p"] = "480p"
    """480p, 720p or 1080p. The video takes the photo's shape."""
    jobs: int = Field(4, ge=1, le=64)
    """Jobs in flight at once."""
    poll_seconds: float = Field(10, gt=0, le=600)
    """Between looks at a job, and before the first retry."""
    wait_minutes: float = Field(120, gt=0)
    """After this long, an unfinished job is left for the next run to collect."""
    timeout: float = Field(120, gt=0, le=3600)
    """Seconds of silence after which a request is given up."""
    retries: int = Field(4, ge=0, le=20)
    """Further tries of a request that is safe to repeat."""

    @field_validator("base_url")
    @classmethod
    def _holds_no_secret(cls, base_url: str) -> str:
        """The URL is saved with each job, and is shown in messages."""
        try:
            url = urlsplit(base_url)
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid or not base_url.isprintable() or set(base_url) & set("@?#<> "):
            raise ValueError(
                "base_url must look like https://host/api/v1, with no login or query in it. "
                "The key goes in the environment."
            )
        return base_url.rstrip("/")
