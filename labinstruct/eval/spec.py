"""What made a result, and the one function that says how two such values differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from labinstruct.data.folder import short_list
from labinstruct.eval.protocol import VLM, is_papers_judge
from labinstruct.migrations import NOT_ALWAYS_RECORDED
from labinstruct.origin import OF_TASK, system_in
from labinstruct.plugins import same_code
from labinstruct.reward.judges import Identity

OF_TASKS = {
    "checklist": "was judged on different checklists",
    "first_frame": "was made from a different first_frame",
    "instruction": "was made with a different instruction",
    "rewritten": "was made with a different instruction",
    "video": "has different videos",
    "content": "has different videos",
}
"""A task's fields whose values are too long or too opaque to show."""
CHOOSERS = {"planner": ("planned", "planner"), "picker": ("picked", "judge")}
"""The fields of a system that are known as a judge is, each with its verb and its table."""


@dataclass(frozen=True)
class EvalSpec:
    """A spec may state only some of its parts. What one side does not state is not compared."""

    system: Mapping[str, Any] | None = None
    """What made the videos: the model, its adapter and its settings. It is empty for another
    tool's videos."""
    folder: Path | None = None
    """Where another tool's videos lie, which is all that tells two such models apart."""
    seed: int | None = None
    samples: int | None = None
    judges: Sequence[Identity] = ()
    """The measure: what scored the videos."""
    tasks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What is known of each task, by its id, such as its instruction, checklist and video."""

    @classmethod
    def of_video(cls, task_id: str, meta: Mapping[str, Any]) -> Self:
        own = {key: meta[key] for key in OF_TASK if key in meta}
        return cls(system_in(meta), seed=meta.get("seed"), tasks={task_id: own})


class Difference(NamedTuple):
    part: Literal["system", "measure", "tasks"]
    field: str
    found: Any
    wanted: Any
    task: str | None = None


def differences(found: EvalSpec, wanted: EvalSpec) -> Iterator[Difference]:
    if found.system is not None and wanted.system is not None:
        yield from _of_systems(found.system, wanted.system)
    for name in ("seed", "samples", "folder"):
        one, other = getattr(found, name), getattr(wanted, name)
        if one != other and None not in (one, other):
            yield Difference("system", name, one, other)
    if found.judges and wanted.judges and not _are_one_measure(found.judges, wanted.judges):
        sides = (found.judges, wanted.judges)
        one, other = ([judge.model_copy(update={"votes": 1}) for judge in side] for side in sides)
        yield Difference("measure", "votes" if one == other else "judge", *sides)
    if found.tasks and wanted.tasks and found.tasks.keys() != wanted.tasks.keys():
        yield Difference("tasks", "ids", set(found.tasks), set(wanted.tasks))
    for id_, task in found.tasks.items():
        for name, value in wanted.tasks.get(id_, {}).items():
            if task.get(name, value) != value:
                yield Difference("tasks", name, task[name], value, id_)


def _are_one_measure(found: Sequence[Identity], wanted: Sequence[Identity]) -> bool:
    """The official tools record no prompt, and ask as the paper does."""
    both = [*found, *wanted]
    if any(not judge.prompt for judge in both) and all(is_papers_judge(j, VLM) for j in both):
        return True
    return list(found) == list(wanted)


def _of_systems(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[Difference]:
    if not (found and wanted) and "model" in {*found, *wanted}:
        yield Difference("system", "tool", bool(found), bool(wanted))
        return
    has_same_weights = "revision" in found and found["revision"] == wanted.get("revision")
    for name in {**wanted, **found}:
        if name in NOT_ALWAYS_RECORDED and not (name in found and name in wanted):
            continue
        if name == "family_code" and same_code(found.get(name), wanted.get(name)):
            continue
        if name in CHOOSERS and name in found and name in wanted:
            one, other = (Identity.model_validate(side[name]) for side in (found, wanted))
            if one != other:
                yield Difference("system", name, one, other)
        elif name in CHOOSERS:  # `stepwise` or `candidates` then differs too
            continue
        elif found.get(name) != wanted.get(name) and not (name == "model" and has_same_weights):
            yield Difference("system", name, found.get(name), wanted.get(name))


def describe(changes: Sequence[Difference]) -> str:
    """Return the rest of a sentence that begins with the name of what was found."""
    clauses, values = [], []
    for name in dict.fromkeys(change.field for change in changes):
        first, *_ = alike = [change for change in changes if change.field == name]
        if name == "tool":
            clauses.append(
                "is as labinstruct generated it, and not replaced or from another tool"
                if first.found
                else "was replaced or comes from another tool"
            )
        elif first.part == "measure":
            clauses.append(f"was judged by {first.found[0].why_not(first.wanted[0])}")
        elif name in CHOOSERS:
            verb, table = CHOOSERS[name]
            clauses.append(f"was {verb} by {first.found.why_not(first.wanted, table)}")
        elif name == "model_content":
            clauses.append("was made by a model with other weights, configuration or tokenizer")
        elif name == "ids":
            ids = short_list(sorted(first.found ^ first.wanted))
            clauses.append(f"was evaluated on different tasks ({ids})")
        elif name == "folder":
            clauses.append(f"is about a video in {first.found}, not in {first.wanted}")
        elif name in OF_TASKS:
            ids = short_list([str(change.task) for change in alike])
            clauses.append(f"{OF_TASKS[name]} for {ids}")
        else:
            values.append(f"{name} {first.found!r}, not {first.wanted!r}")
    if values:
        clauses.append(f"was made with {'; '.join(values)}")
    return " and ".join(dict.fromkeys(clauses))
