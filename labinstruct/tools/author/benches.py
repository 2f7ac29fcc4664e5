"""Tasks from no footage: plan their mix, have each bench invented, and have its picture checked."""

import json
import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from labinstruct.data.coverage import BENCHMARK_SIZE
from labinstruct.data.task import Level
from labinstruct.schema import Record, validate
from labinstruct.tools.author import prompts
from labinstruct.tools.author.documents import ACTIONS, Bench
from labinstruct.tools.author.draft import FIRST_FRAME
from labinstruct.tools.author.inputs import TaskInput
from labinstruct.tools.author.model_requests import REPLY
from labinstruct.tools.author.writer import Writer

MAX_BENCHES = 5000
MAX_TITLES_SHOWN = 60
# The paper's numbers of tasks. Nothing else of the test set reaches the model.
LEVELS = {level: tasks for level, (tasks, _) in BENCHMARK_SIZE.items()}
DISCIPLINES = {
    "physics": 73,
    "chemistry": 51,
    "biology": 44,
    "agronomy": 23,
    "materials_science": 13,
}
DOMAINS = {
    "instrument_operations": 60,
    "liquid_handling": 59,
    "solid_handling": 42,
    "container_operations": 42,
    "measurement": 33,
    "filtration_separation": 8,
    "heating_cooling": 7,
}
SECONDS = {Level.L1: 4, Level.L2: 12}

T = TypeVar("T")


class PictureCheck(Record):
    seen: str = ""
    missing: list[str]
    begun: bool
    realistic: bool


def plan_benches(count: int, out: Path, level: Level | None, discipline: str) -> list[TaskInput]:
    """A bench's kind depends only on its number, so a larger count keeps the earlier benches."""
    return [
        TaskInput(
            id=(id_ := f"bench_{number:04}"),
            source=id_,
            file=out.resolve() / "drafts" / id_ / FIRST_FRAME,
            level=level or _choose(LEVELS, number * math.sqrt(2)),
            discipline=discipline or _choose(DISCIPLINES, number * math.sqrt(3)),
            domain=_choose(DOMAINS, number * math.sqrt(5)),
            synthetic=True,
        )
        for number in range(1, count + 1)
    ]


def request_bench(writer: Writer, task_input: TaskInput, titles: Sequence[str]) -> dict[str, Any]:
    def accept(reply: dict[str, Any]) -> dict[str, Any]:
        return validate(Bench, reply, REPLY).model_dump() | {"drafted_by": writer.model}

    level, shown = task_input.level or Level.L1, "; ".join(titles[-MAX_TITLES_SHOWN:])
    prompt = prompts.BENCH.format(
        number=task_input.id.rpartition("_")[2],
        discipline=task_input.discipline.replace("_", " "),
        domain=task_input.domain.replace("_", " "),
        least=ACTIONS[level][0],
        most=ACTIONS[level][-1],
        seconds=SECONDS[level],
        earlier=prompts.EARLIER_BENCHES.format(titles=shown) if shown else "",
    )
    return writer.write(prompt, [], accept)


def request_picture_faults(writer: Writer, bench: Bench, picture: bytes) -> str:
    """Why the picture cannot be the bench's first frame. The text is empty if it can."""
    objects = json.dumps(bench.objects, ensure_ascii=False)
    prompt = prompts.PICTURE_CHECK.format(procedure=bench.procedure, objects=objects)
    check = writer.write(prompt, [picture], lambda reply: validate(PictureCheck, reply, REPLY))
    faults = []
    if check.missing:
        faults.append(f"It lacks {', '.join(check.missing)}.")
    if check.begun:
        faults.append("The work has already begun.")
    if not check.realistic:
        faults.append("It does not look like a photo of a real bench.")
    return " ".join(faults)


def _choose(weights: Mapping[T, int], position: float) -> T:
    """The multiples of an irrational number fill 0 to 1 more evenly than random numbers do."""
    ends = list(accumulate(weights.values()))
    return list(weights)[bisect(ends, position % 1 * ends[-1])]
