"""What every judge is: frames and a checklist in, a verdict for each item out."""

from typing import Any, Protocol, runtime_checkable

from pydantic import model_validator

from labinstruct.benchmark.task import Task
from labinstruct.caveats import CaveatKind, kind_in_format_1
from labinstruct.llm.meter import Meter
from labinstruct.reward.verdicts import Answer
from labinstruct.schema import Record
from labinstruct.video.sampling import Frames

KEY_VARIABLE = "OPENAI_API_KEY"


class Identity(Record):
    """All that makes one judge's verdicts differ from another's. It is saved with each of them."""

    model: str
    prompt: str = ""
    """A fingerprint of the wording."""
    options: dict[str, str | int | float] = {}  # noqa: RUF012 - pydantic copies defaults
    votes: int = 1
    caveat: str = ""
    """Shown under every table of this judge's scores."""
    simulated: bool = False
    """Whether it judges the simulated lab, whose scores are no benchmark results."""

    @model_validator(mode="before")
    @classmethod
    def _read_format_1(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and "simulated" not in stored:
            kind = kind_in_format_1(str(stored.get("caveat")))
            return stored | {"simulated": kind is CaveatKind.SIMULATED}
        return stored

    def __str__(self) -> str:
        details = {
            "prompt": self.prompt,
            **self.options,
            "votes": self.votes if self.votes > 1 else "",
        }
        listed = ", ".join(f"{name} {value}" for name, value in details.items() if value != "")
        return f"{self.model} ({listed})" if listed else self.model


class Judge(Protocol):
    @property
    def identity(self) -> Identity: ...

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        """Answer every item in order, or raise JudgeError. Called from several threads."""


@runtime_checkable
class Metered(Protocol):
    """A judge that is paid by the request."""

    def report_to(self, meter: Meter) -> None: ...
