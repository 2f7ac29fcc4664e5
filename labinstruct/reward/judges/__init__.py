"""The judge protocol. A judge gets frames and a checklist, and gives a verdict on each item."""

from typing import Protocol, runtime_checkable

from labinstruct.data.task import Task
from labinstruct.llm.meter import Meter
from labinstruct.reward.verdicts import Answer
from labinstruct.schema import Record
from labinstruct.video.sampling import Frames as Frames  # public through labinstruct.reward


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

    def __eq__(self, other: object) -> bool:
        """`papers_prompt` follows from `prompt`, so it tells no two judges apart."""
        ignored = {"papers_prompt": False}
        return isinstance(other, Identity) and dict(self) | ignored == dict(other) | ignored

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
