"""Find the tasks to drop: those that leak a held-out task, and invented ones that repeat others."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from labinstruct.data.folder import load_tasks
from labinstruct.data.leaks import Split, leaks_between, near_copies
from labinstruct.data.task import Level, Task
from labinstruct.errors import InputError
from labinstruct.tools.author.documents import Bench
from labinstruct.tools.author.draft import CLIP, FIRST_FRAME, Draft
from labinstruct.tools.author.publishing import origin_keys, split_of

# The Jaccard similarity of word bigrams from which two benches count as the same.
MIN_BENCH_SIMILARITY = 0.6


class HeldOut:
    """The data folders of --held-out."""

    def __init__(self, folders: Sequence[Path], out: Path) -> None:
        if own := [folder for folder in folders if folder.resolve().parent == out.resolve()]:
            raise InputError(
                f"--held-out names {own[0]}, which is in --out, so its tasks would match "
                "themselves. Name only other data folders."
            )
        self._splits = [Split(load_tasks(folder), folder) for folder in folders]
        self._leak_by_recording: dict[Path | str, str] = {}

    def leaks(self, drafts: Sequence[Draft]) -> dict[str, str]:
        """The reason for each draft that leaks, or is from a recording that does, by its id."""
        if not (self._splits and drafts):
            return {}
        ours, reasons = as_split(drafts), dict[str, str]()
        for split in self._splits:
            for match in leaks_between(ours, split):
                reason = f"It leaks {match.other.id} of {split.folder}: {match.reason}."
                reasons.setdefault(match.task.id, reason)
        for draft in drafts:
            if draft.input.id in reasons:
                self._leak_by_recording |= dict.fromkeys(_recordings(draft), draft.input.id)
        return self.from_leaking_recordings(drafts) | reasons

    def from_leaking_recordings(self, drafts: Sequence[Draft]) -> dict[str, str]:
        """A recording that holds a held-out task is its source, so its other cuts go too."""
        return {
            draft.input.id: f"It is from the same recording as {leak}, which leaks a held-out task."
            for draft in drafts
            for recording in _recordings(draft)
            if (leak := self._leak_by_recording.get(recording))
        }


class SeenBenches:
    def __init__(self) -> None:
        self._word_pairs: dict[str, set[tuple[str, str]]] = {}

    def add(self, task_id: str, bench: Bench) -> None:
        self._word_pairs[task_id] = _word_pairs(bench)

    def repeated_by(self, bench: Bench) -> str | None:
        """The id of a bench that is described in nearly the same words."""
        pairs = _word_pairs(bench)
        for task_id, others in self._word_pairs.items():
            shared = len(pairs & others)
            if shared and shared >= MIN_BENCH_SIMILARITY * (len(pairs) + len(others) - shared):
                return task_id
        return None


def repeated_pictures(drafts: Sequence[Draft]) -> dict[str, str]:
    """The reason for each draft whose picture copies another's. A published draft is kept."""
    ordered = sorted(drafts, key=lambda draft: (not split_of(draft), draft.input.id))
    if all(map(split_of, ordered)):
        return {}
    rank, split = {draft.input.id: n for n, draft in enumerate(ordered)}, as_split(ordered)
    reasons: dict[str, str] = {}
    for match in near_copies(split, split):
        first, later = sorted((match.task.id, match.other.id), key=rank.__getitem__)
        if first != later and not split_of(ordered[rank[later]]):
            reasons.setdefault(later, f"Its picture is a near copy of that of {first}.")
    return reasons


def as_split(drafts: Sequence[Draft]) -> Split:
    clips = {draft.input.id: draft.folder / CLIP for draft in drafts}
    return Split([_known_so_far(draft) for draft in drafts], clips=clips)


def _recordings(draft: Draft) -> Iterator[Path | str]:
    yield draft.input.file
    if draft.input.source_stated:
        yield draft.input.source


def _known_so_far(draft: Draft) -> Task:
    """The part of a task that exists before any request. In a dry run, nothing has been cut."""
    task_input, photo = draft.input, draft.folder / FIRST_FRAME
    return Task(
        id=task_input.id,
        level=task_input.level or Level.L1,
        instruction=task_input.instruction,
        checklist=task_input.checklist.checklist if task_input.checklist else (),
        first_frame=photo if photo.exists() or task_input.has_clip else task_input.file,
        spec=origin_keys(draft),
    )


def _word_pairs(bench: Bench) -> set[tuple[str, str]]:
    return set(pairwise(re.findall(r"\w+", f"{bench.picture} {bench.procedure}".casefold())))
