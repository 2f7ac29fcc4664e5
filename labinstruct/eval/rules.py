"""The table of the differences that each operation refuses. No command has a check of its own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from labinstruct.caveats import CaveatKind
from labinstruct.data.coverage import is_whole_benchmark
from labinstruct.errors import InputError
from labinstruct.eval.protocol import (
    HUMAN,
    VLM,
    has_papers_length,
    has_papers_prompt,
    has_papers_size,
    is_papers_judge,
)
from labinstruct.eval.spec import Difference, EvalSpec, describe, differences

if TYPE_CHECKING:
    from labinstruct.eval.result import EvalResult


@dataclass(frozen=True)
class Rule:
    equal: tuple[str, ...]
    """The parts of a spec, or the fields, that must be equal."""
    free: tuple[str, ...] = ()
    """The fields within those parts that may differ."""
    consequence: str = ""

    def broken_by(self, found: EvalSpec, wanted: EvalSpec) -> list[Difference]:
        return [
            each
            for each in differences(found, wanted)
            if (each.part in self.equal or each.field in self.equal) and each.field not in self.free
        ]

    def require(self, name: object, found: EvalSpec, wanted: EvalSpec, remedy: str) -> None:
        if changes := self.broken_by(found, wanted):
            raise InputError(f"{name} {describe(changes)}, {self.consequence}. {remedy}")

    def require_alike(self, named: Iterable[tuple[object, EvalSpec]], remedy: str) -> None:
        """Refuse any of these specs that is not like the first."""
        specs = list(named)
        for name, found in specs[1:]:
            first, wanted = specs[0]
            self.require(f"Unlike {first}, {name}", found, wanted, remedy)


REUSE_VIDEO = Rule(
    equal=("system", "tasks"),
    free=("samples", "ids", "checklist"),
    consequence="so it cannot be reused",
)
REUSE_VERDICT = Rule(equal=("measure", "video", "checklist"))
"""Verdicts that break it are not refused. The video is judged again."""
REUSE_RESULT = Rule(equal=("measure", "samples", "checklist"))
"""Each of its videos must also meet REUSE_VIDEO."""
AVERAGE = Rule(
    equal=("system", "measure"),
    free=("seed", "samples", "votes"),  # with other votes, the cache keeps the earlier ones
    consequence="so one score cannot mix them",
)
POOL = Rule(
    equal=("system", "measure", "tasks"),
    free=("seed", "adapter", "renames_loras", "video"),
    consequence="so they are not seeds of one method",
)
COMPARE = Rule(equal=("checklist",), consequence="so they cannot be compared")

# The model and its sampling are what a benchmark compares, so they are no part of the protocol.
FOLLOW_PROTOCOL: dict[str, Callable[["EvalResult"], bool]] = {
    "judge": lambda r: any(all(is_papers_judge(j, by) for j in r.judges) for by in (VLM, HUMAN)),
    "prompt": lambda r: all(map(has_papers_prompt, r.judges)),
    "tasks": lambda r: is_whole_benchmark(r.tasks),
    "unjudged": lambda r: not r.unjudged,
    "size": lambda r: all(map(has_papers_size, r.samples)),
    "length": lambda r: all(map(has_papers_length, r.samples)),
    "instructions": lambda r: all(c.kind is not CaveatKind.OTHER_INSTRUCTIONS for c in r.caveats),
    "best_of": lambda r: all(c.kind is not CaveatKind.BEST_OF for c in r.caveats),
}
"""A result that breaks one of these is not refused. Its scores.json lists the name."""

# A comparison allows these differences, and names them under its table.
OTHER_JUDGES = Rule(equal=("measure",))
OTHER_INSTRUCTIONS = Rule(equal=("instruction",))
OTHER_SETTINGS = Rule(
    equal=(
        *("height", "width", "frames", "fps", "steps", "guidance", "shift", "solver"),
        *("negative_prompt", "text_tokens"),
    )
)
