"""Estimate what a command will cost before it starts.

There are two estimates. `JudgeCost` counts requests and tokens. `ComputeCost` gives hours and
memory, from a rehearsal without weights in a dry run, or from a few timed videos in a smoke run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from labinstruct.progress import printable


@dataclass(frozen=True)
class Printout:
    """What a dry run or a smoke run prints, or a part of that."""

    document: dict[str, Any]
    """For --json."""
    lines: Sequence[str] = ()
    unjudged: Mapping[str, str] = field(default_factory=dict)
    """Why a video that exists cannot be judged, by its name."""

    def __add__(self, other: "Printout") -> "Printout":
        return Printout(
            self.document | other.document,
            [*self.lines, *other.lines],
            {**self.unjudged, **other.unjudged},
        )

    @property
    def text(self) -> str:
        return "\n".join(map(printable, self.lines))
