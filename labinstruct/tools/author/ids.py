"""Give each row the id of the draft that was made from it, so that edits and decisions follow it.

Several rows can have one name: those of one photo, and files of one name in different folders.
They are numbered, as in `bench` and `bench.2`. The number says nothing about a row's position.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count, product
from pathlib import Path

from labinstruct.files import sampled_digest
from labinstruct.tools.author.inputs import Inputs, TaskInput, times_in_id
from labinstruct.tools.author.provenance import ProvenanceRecord

# The share of common letter triples from which an instruction is a rewording of another.
MIN_SIMILARITY = 0.6
DETAILS = ("level", "checklist", "note", "discipline", "domain", "extra")
# How a row's file is recognised, given its path and content: as it was, moved, or converted.
FILE_KEYS: tuple[Callable[[Path, str], Hashable], ...] = (
    lambda path, _: path,
    lambda _, content: content,
    lambda path, _: path.with_suffix(""),
)


def assign_ids(inputs: Inputs, stored: Sequence[ProvenanceRecord]) -> list[TaskInput]:
    """A row that has no draft gets an id that no draft has, so it inherits nothing."""
    rows: dict[str, dict[int, TaskInput]] = defaultdict(dict)
    for position, row in enumerate(inputs.tasks):
        rows[_numbered(row, 1).casefold()][position] = row
    drafts = defaultdict(list)
    for draft in sorted(stored, key=lambda d: (not d.listed, len(d.brief.id), d.brief.id)):
        if not (draft.brief.parent or draft.brief.synthetic):
            drafts[_numbered(draft.brief, 1).casefold()].append(draft)

    ids: dict[int, str] = {}
    taken = {draft.brief.id.casefold() for draft in stored}
    for name, own in rows.items():
        ids |= _matches(own, drafts[name], inputs.bad_instructions)
        numbers = count(1)
        for position in sorted(own.keys() - ids.keys()):
            candidates = (_numbered(own[position], number) for number in numbers)
            ids[position] = next(id_ for id_ in candidates if id_.casefold() not in taken)
    return [row.model_copy(update={"id": ids[n]}) for n, row in enumerate(inputs.tasks)]


def _matches(
    rows: dict[int, TaskInput], drafts: Sequence[ProvenanceRecord], reserved: set[str]
) -> dict[int, str]:
    """Unchanged instructions are matched first, and then reworded ones, the most alike first."""
    ids: dict[int, str] = {}
    free = {draft.brief.id: draft for draft in drafts}

    def pairs(file_key: Callable[[Path, str], Hashable], exact: bool) -> Iterator[tuple[int, str]]:
        by_key = defaultdict(list)
        for id_, draft in free.items():
            brief = draft.brief
            is_gone = not draft.listed or brief.instruction in reserved
            if exact or brief.has_clip or not is_gone:
                key = file_key(brief.file, draft.source_digest), exact and brief.instruction
                by_key[key].append(id_)
        for position in sorted(rows.keys() - ids.keys()) if by_key else ():
            row = rows[position]
            key = file_key(row.file, sampled_digest(row.file)), exact and row.instruction
            yield from ((position, id_) for id_ in by_key[key])

    for exact, file_key in product((True, False), FILE_KEYS):
        scores = {
            (n, id_): _likeness(rows[n], free[id_].brief) for n, id_ in pairs(file_key, exact)
        }
        for position, id_ in sorted(scores, key=scores.__getitem__, reverse=True):
            # A clip has only one task, whatever its instruction says.
            is_alike = rows[position].has_clip or scores[position, id_][0] >= MIN_SIMILARITY
            if is_alike and position not in ids and id_ in free:
                ids[position] = free.pop(id_).brief.id
    return ids


def _likeness(row: TaskInput, earlier: TaskInput) -> tuple[float, int]:
    """The similarity of the instructions, and the number of other cells that are equal."""
    ours, theirs = _triples(row.instruction), _triples(earlier.instruction)
    equal = sum(getattr(row, name) == getattr(earlier, name) for name in DETAILS)
    return 2 * len(ours & theirs) / (len(ours) + len(theirs)), equal


def _triples(text: str) -> set[str]:
    """Letters, because Chinese and Japanese have no spaces between their words."""
    text = text.casefold()
    return {text[start : start + 3] for start in range(max(1, len(text) - 2))}


def _numbered(task_input: TaskInput, number: int) -> str:
    times = times_in_id(task_input.cut)
    name = task_input.id.removesuffix(times).partition(".")[0]
    return f"{name}.{number}{times}" if number > 1 else name + times
