"""The judge protocol. A judge gets frames and a checklist, and gives a verdict on each item."""

from collections.abc import Iterable
from typing import Protocol, Self, runtime_checkable

from labinstruct.caveats import Caveat, overruled
from labinstruct.data.task import Task
from labinstruct.llm.meter import Meter
from labinstruct.reward.verdicts import Answer
from labinstruct.schema import Record
from labinstruct.video.sampling import Frames as Frames  # public through labinstruct.reward

CODE_OPTION = "code"
CONTENT = {"weights": "other weights", "dtype": "another dtype", "code": "other code"}


class Identity(Record):
    """Everything that makes one judge's verdicts differ from another's.

    It is saved with every verdict, and `==` says whether two judges are one. A server, weights,
    dtype or code that one side does not state tells no two judges apart.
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
    """What a reader must know about this judge. Every result of it states this once."""
    simulated: bool = False
    """Whether it judges the simulated lab, whose scores are not benchmark results."""
    papers_prompt: bool = False
    """Whether the prompt has the words of the paper's. It follows from `prompt`."""
    weights: str = ""
    """A fingerprint of the model's files."""
    dtype: str = ""
    code: str = ""
    """A fingerprint of a user's judge, with the user's files that it imports."""
    servers: list[str] = []  # noqa: RUF012
    """Its server's address or command, or its Hub commit. If it has moved, the newest is last."""
    moved: bool = False
    """Whether the user has said that it moved, from a server that is not known."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identity):
            return False
        return self._is_asked_like(other) and not self._other_content(other)

    @property
    def in_place(self) -> Self:
        """A stored judge, as new work must match it: one move vouches for no further one."""
        return self.model_copy(update={"moved": False})

    def can_reuse(self, stored: "Identity") -> bool:
        return self == stored.in_place

    def why_not(self, other: "Identity", table: str = "judge") -> str:
        """Return the end of a sentence that begins with "It was judged by"."""
        if not self._is_asked_like(other):
            return f"{self}, not by {other}"
        if (field := self._other_content(other)) in CONTENT:
            values = ", not ".join(getattr(judge, field) or "built-in" for judge in (self, other))
            return f"{self.model} with {CONTENT[field]} ({values})"
        return (
            f"{self.model} at {' '.join(self.servers[-1:])}, not at {' '.join(other.servers[-1:])} "
            f"(if the judge has only moved, run its command with --{table.replace('_', '-')}.moved)"
        )

    def after(self, earlier: "Identity") -> Self:
        """Add what an earlier record of the same judge says about it."""
        servers = [*(each for each in earlier.servers if each not in self.servers), *self.servers]
        content = {name: getattr(self, name) or getattr(earlier, name) for name in CONTENT}
        moved = (self.moved or earlier.moved) and len(servers) == 1
        return self.model_copy(update={**content, "servers": servers, "moved": moved})

    def adds_to(self, stored: "Identity") -> bool:
        """Say whether a record of the same judge lacks something that is known now."""
        whole = self.after(stored)
        has_moved = len(whole.servers) > len(stored.servers) or whole.moved > stored.moved
        return has_moved or any(getattr(whole, name) != getattr(stored, name) for name in CONTENT)

    @property
    def marks(self) -> list[Caveat]:
        """What a result records of this judge."""
        if not (self.moved or len(self.servers) > 1):
            return []
        return [overruled(f"The judge {self.model} has moved, and is taken to be the same.")]

    def _is_asked_like(self, other: "Identity") -> bool:
        # The name of a model in a folder is only a path.
        by_weights = self.weights and other.weights and CODE_OPTION not in self.options
        names = ("prompt", "options", "votes", "caveat", "simulated")
        is_named_alike = bool(by_weights or self.model == other.model)
        return is_named_alike and all(getattr(self, n) == getattr(other, n) for n in names)

    def _other_content(self, other: "Identity") -> str | None:
        for name in CONTENT:
            if len({getattr(self, name), getattr(other, name)} - {""}) > 1:
                return name
        if self.servers and other.servers and self.code != other.code:
            return "code"  # one of them extends a built-in judge
        is_known = self.servers and other.servers and not (self.moved or other.moved)
        return "servers" if is_known and set(self.servers).isdisjoint(other.servers) else None

    def __str__(self) -> str:
        details = {
            "prompt": self.prompt,
            **self.options,
            "votes": self.votes if self.votes > 1 else "",
        }
        listed = ", ".join(f"{name} {value}" for name, value in details.items() if value != "")
        return f"{self.model} ({listed})" if listed else self.model


def distinct(judges: Iterable[Identity]) -> list[Identity]:
    """Merge the records of each judge. One that names no server must not hide two that do."""
    found: list[Identity] = []
    # Those that say most come first, since they may link two others.
    for judge in sorted(judges, key=lambda judge: (-len(judge.servers), judge.moved)):
        if judge in found:
            index = found.index(judge)
            found[index] = found[index].after(judge)
        else:
            found.append(judge)
    return found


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
