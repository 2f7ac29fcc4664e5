"""Each vendor's limits, and its words for a request, a job and an error."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol


@dataclass(frozen=True)
class Request:
    model_id: str
    instruction: str
    photo_url: str
    resolution: str
    seconds: int
    seed: int


class State(Enum):
    WAITING = auto()
    DONE = auto()
    FAILED = auto()
    FORGOTTEN = auto()


@dataclass(frozen=True)
class Reply:
    """What any answer of a vendor may hold. What it lacks is empty."""

    job_id: str
    status: str
    video_url: str
    code: str
    message: str


class Vendor(Protocol):
    key_variable: str
    base_url: str | None
    """None where each account has its own."""
    model_id: str
    fps: int
    seconds: range
    submit_path: str
    submit_headers: Mapping[str, str]
    jobs_path: str
    final_states: Mapping[str, State]
    account_codes: tuple[str, ...]
    """Errors that every other task would meet too."""

    def body(self, request: Request) -> dict[str, Any]: ...

    def read(self, document: Any) -> Reply: ...


class Seedance:
    key_variable = "ARK_API_KEY"
    base_url: str | None = "https://ark.ap-southeast.bytepluses.com/api/v3"
    model_id = "dreamina-seedance-2-0-260128"
    fps = 24
    seconds = range(4, 16)
    submit_path = jobs_path = "/contents/generations/tasks"
    submit_headers: Mapping[str, str] = {}
    final_states: Mapping[str, State] = {
        "succeeded": State.DONE,
        "failed": State.FAILED,
        "cancelled": State.FAILED,
        "expired": State.FAILED,
    }
    account_codes: tuple[str, ...] = (
        "AuthenticationError",
        "AccountOverdueError",
        "ModelNotOpen",
        "SetLimitExceeded",
    )

    def body(self, request: Request) -> dict[str, Any]:
        return {
            "model": request.model_id,
            "content": [
                {"type": "text", "text": request.instruction},
                {
                    "type": "image_url",
                    "image_url": {"url": request.photo_url},
                    "role": "first_frame",
                },
            ],
            "resolution": request.resolution,
            "ratio": "adaptive",
            "duration": request.seconds,
            "seed": request.seed,
            "generate_audio": False,
            "watermark": False,
        }

    def read(self, document: Any) -> Reply:
        return Reply(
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
    final_states: Mapping[str, State] = {
        "SUCCEEDED": State.DONE,
        "FAILED": State.FAILED,
        "CANCELED": State.FAILED,
        "UNKNOWN": State.FORGOTTEN,
    }
    account_codes: tuple[str, ...] = ("InvalidApiKey", "Arrearage")

    def body(self, request: Request) -> dict[str, Any]:
        return {
            "model": request.model_id,
            "input": {
                "prompt": request.instruction,
                "media": [{"type": "first_frame", "url": request.photo_url}],
            },
            "parameters": {
                "resolution": request.resolution.upper(),
                "ratio": "adaptive",
                "duration": request.seconds,
                "seed": request.seed,
                "audio": False,
                "watermark": False,
                "prompt_extend": False,  # it would rewrite the instruction
            },
        }

    def read(self, document: Any) -> Reply:
        return Reply(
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
