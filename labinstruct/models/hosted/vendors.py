"""Each vendor's limits, and the format of its requests, job states and errors."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol


@dataclass(frozen=True)
class Submission:
    model_id: str
    instruction: str
    photo_url: str
    resolution: str
    seconds: int
    seed: int


class JobState(Enum):
    WAITING = auto()
    DONE = auto()
    FAILED = auto()
    NOT_FOUND = auto()


@dataclass(frozen=True)
class VendorReply:
    """The fields of any reply from a vendor. A field that the reply lacks is empty."""

    job_id: str
    status: str
    video_url: str
    code: str
    message: str


class Vendor(Protocol):
    key_variable: str
    base_url: str | None
    """None if each account has its own URL."""
    model_id: str
    fps: int
    seconds: range
    submit_path: str
    submit_headers: Mapping[str, str]
    jobs_path: str
    final_states: Mapping[str, JobState]
    account_codes: tuple[str, ...]
    """Error codes about the account, which would fail every other task too."""

    def body(self, submission: Submission) -> dict[str, Any]: ...

    def parse(self, document: Any) -> VendorReply: ...


class Seedance:
    key_variable = "ARK_API_KEY"
    base_url: str | None = "https://ark.ap-southeast.bytepluses.com/api/v3"
    model_id = "dreamina-seedance-2-0-260128"
    fps = 24
    seconds = range(4, 16)
    submit_path = jobs_path = "/contents/generations/tasks"
    submit_headers: Mapping[str, str] = {}
    final_states: Mapping[str, JobState] = {
        "succeeded": JobState.DONE,
        "failed": JobState.FAILED,
        "cancelled": JobState.FAILED,
        "expired": JobState.FAILED,
    }
    account_codes: tuple[str, ...] = (
        "AuthenticationError",
        "AccountOverdueError",
        "ModelNotOpen",
        "SetLimitExceeded",
    )

    def body(self, submission: Submission) -> dict[str, Any]:
        return {
            "model": submission.model_id,
            "content": [
                {"type": "text", "text": submission.instruction},
                {
                    "type": "image_url",
                    "image_url": {"url": submission.photo_url},
                    "role": "first_frame",
                },
            ],
            "resolution": submission.resolution,
            "ratio": "adaptive",
            "duration": submission.seconds,
            "seed": submission.seed,
            "generate_audio": False,
            "watermark": False,
        }

    def parse(self, document: Any) -> VendorReply:
        return VendorReply(
            job_id=_text(document, "id"),
            status=_text(document, "status"),
            video_url=_text(document, "content", "video_url"),
            code=_text(document, "error", "code"),
            message=_text(document, "error", "message"),
        )


class Wan3:
    key_variable = "DASHSCOPE_API_KEY"
    base_url: str | None = None
    model_id = "wan3.0-video"
    fps = 30
    seconds = range(2, 31)
    submit_path = "/services/aigc/video-generation/video-synthesis"
    submit_headers: Mapping[str, str] = {"X-DashScope-Async": "enable"}
    jobs_path = "/tasks"
    final_states: Mapping[str, JobState] = {
        "SUCCEEDED": JobState.DONE,
        "FAILED": JobState.FAILED,
        "CANCELED": JobState.FAILED,
        "UNKNOWN": JobState.NOT_FOUND,
    }
    account_codes: tuple[str, ...] = ("InvalidApiKey", "Arrearage")

    def body(self, submission: Submission) -> dict[str, Any]:
        return {
            "model": submission.model_id,
            "input": {
                "prompt": submission.instruction,
                "media": [{"type": "first_frame", "url": submission.photo_url}],
            },
            "parameters": {
                "resolution": submission.resolution.upper(),
                "ratio": "adaptive",
                "duration": submission.seconds,
                "seed": submission.seed,
                "audio": False,
                "watermark": False,
                "prompt_extend": False,  # it would rewrite the instruction
            },
        }

    def parse(self, document: Any) -> VendorReply:
        return VendorReply(
            job_id=_text(document, "output", "task_id"),
            status=_text(document, "output", "task_status"),
            video_url=_text(document, "output", "video_url"),
            code=_text(document, "output", "code") or _text(document, "code"),
            message=_text(document, "output", "message") or _text(document, "message"),
        )


VENDORS: dict[str, Vendor] = {"seedance2.0": Seedance(), "wan3.0": Wan3()}


def _text(document: Any, *keys: str) -> str:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, str) else ""
