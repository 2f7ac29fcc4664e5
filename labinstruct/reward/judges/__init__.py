"""The judge protocol. A judge gets frames and a checklist, and gives a verdict on each item."""

from typing import Any, Protocol, runtime_checkable

from pydantic import model_validator

from labinstruct.caveats import CaveatKind, kind_in_format_1
from labinstruct.data.task import Task
from labinstruct.llm.meter import Meter
from labinstruct.reward.verdicts import Answer
from labinstruct.schema import Record
from labinstruct.video.sampling import Frames as Frames  # public through labinstruct.reward

# The paper's prompt, as verdicts know it that do not record `papers_prompt`.
PAPERS_PROMPT_FILE = "file-95004ca0dfa3b28c"


class Identity(Record):
    """Everything that makes one judge's verdicts differ from another's.

    It is saved with every verdict. `model`, `prompt` and `options` are part of the cache key.
    """

    model: str
    """The judge's name in tables and reports."""
    prompt: str = ""
    """A fingerprint or version of the prompt."""
    options: dict[str, str | int | float] = {}  # noqa: RUF012 - pydantic copies defaults
    """Any other settings that affect the verdicts."""
    votes: int = 1
    """Number of answers behind each verdict. The evaluator sets it."""
    caveat: str = ""
    """A note that is shown under every table of this judge's scores."""
    simulated: bool = False
    """Whether it judges the simulated lab, whose scores are not benchmark results."""
    papers_prompt: bool = False
    """Whether the prompt has the words of the paper's. It follows from `prompt`."""

    @model_validator(mode="before")
    @classmethod
    def _read_format_1(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and "simulated" not in stored:
            kind = kind_in_format_1(str(stored.get("caveat")))
            return stored | {"simulated": kind is CaveatKind.SIMULATED}
        return stored

    @model_validator(mode="before")
    @classmethod
    def _know_the_papers_prompt(cls, stored: Any) -> Any:
        is_known = isinstance(stored, dict) and stored.get("prompt") == PAPERS_PROMPT_FILE
        return stored | {"papers_prompt": True} if is_known else stored

    def __eq__(self, other: object) -> bool:
        """Verdicts that do not record `papers_prompt` are still those of the same judge."""
        unrecorded = {"papers_prompt": False}
        return isinstance(other, Identity) and dict(self) | unrecorded == dict(other) | unrecorded

    def __str__(self) -> str:
        details = {
            "prompt": self.prompt,
            **self.options,
            "votes": self.votes if self.votes > 1 else "",
        }
        listed = ", ".join(f"{name} {value}" for name, value in details.items() if value != "")
        return f"{self.model} ({listed})" if listed else self.model


class Judge(Protocol):
    """Any object with these two members is a judge. It need not inherit from this class."""

    @property
    def identity(self) -> Identity: ...

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        """Return one Answer for each item of `task.checklist`, in order, or raise JudgeError.

        Several threads may call this method at the same time.
        """


@runtime_checkable
class Metered(Protocol):
    """A judge whose requests are paid for, and therefore subject to limits."""

    def report_to(self, meter: Meter) -> None: ...
