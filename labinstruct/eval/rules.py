"""The table of the differences that each operation refuses. No command has a check of its own."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import combinations
from typing import TYPE_CHECKING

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

MIN_SHARE_LEFT = Fraction(2, 3)
"""A difference or a choice needs this share of its tasks to be judged on all sides."""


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
        """Check every pair, because two specs may differ in what a third does not state."""
        distinct: dict[object, tuple[object, EvalSpec]] = {}
        for name, spec in named:  # a folder has thousands of equal specs without tasks
            distinct.setdefault(id(spec) if spec.tasks else repr(spec), (name, spec))
        for (first, wanted), (name, found) in combinations(distinct.values(), 2):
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
    free=("seed", "samples"),
    consequence="so one score cannot mix them",
)
JUDGE_AGAIN = replace(AVERAGE, free=(*AVERAGE.free, "votes"))
"""A video may be judged again with other votes, because the cache keeps the earlier ones."""
POOL = Rule(
    equal=("system", "measure", "tasks"),
    free=("seed", "adapter", "renames_loras", "video"),
    consequence="so they are not seeds of one method",
)
COMPARE = Rule(
    equal=("measure", "checklist", "instruction", "first_frame"),
    consequence="so they cannot be compared",
)
"""A difference then rests on the tasks that both sides have."""
RANK = Rule(equal=(*COMPARE.equal, "ids"), consequence="so they cannot be ranked together")
"""It applies to each level that two results both have."""
AGREE = Rule(
    equal=("checklist", "video", "content"), consequence="so their verdicts cannot be paired"
)

# The model and its sampling are what a benchmark compares, so they are no part of the protocol.
FOLLOW_PROTOCOL: dict[str, Callable[["EvalResult"], bool]] = {
    "judge": lambda r: any(all(is_papers_judge(j, by) for j in r.judges) for by in (VLM, HUMAN)),
    "prompt": lambda r: all(map(has_papers_prompt, r.judges)),
    "tasks": lambda r: is_whole_benchmark(r.tasks),
    "unjudged": lambda r: not r.unjudged,
    "size": lambda r: all(map(has_papers_size, r.samples)),
    "length": lambda r: all(map(has_papers_length, r.samples)),
    "instructions": lambda r: not r.has_other_instructions,
    "best_of": lambda r: "best_of" not in r.system,
    "leaks": lambda r: not r.is_contaminated,
}
"""A result that breaks one of these is not refused. It stands apart from the paper's table."""


def are_enough(left: int, total: int) -> bool:
    return left > 0 and left >= MIN_SHARE_LEFT * total


def shared_tasks(judged: Mapping[str, Collection[str]], total: int, remedy: str) -> set[str]:
    """Return the ids that every side has judged, or refuse if too few of `total` are left."""
    shared = set.intersection(*map(set, judged.values()))
    if not are_enough(len(shared), total):
        raise InputError(
            f"Only {len(shared):,} of {total:,} tasks are judged in each of {', '.join(judged)}, "
            f"and a comparison needs {MIN_SHARE_LEFT} of them. {remedy}"
        )
    return shared
