"""The leak guard: find the tasks, videos and first frames that training shares with dev or test."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from labinstruct.data.folder import short_list
from labinstruct.data.origins import Origin, origins_of, shared_origins
from labinstruct.data.task import Task
from labinstruct.progress import track
from labinstruct.schema import fold
from labinstruct.video.likeness import Gallery, Thumbnail, thumbnails

if TYPE_CHECKING:  # OpenCV is slow to import, and the smallest pictures do not need it
    from labinstruct.video.features import Features

EDITED_COPY = "the first frame is a cropped, mirrored, letterboxed or recoloured copy"
SAME_VIEW = "much the same view"
PAIRS_SHOWN = 20
# The Jaccard similarity of word bigrams from which two instructions count as nearly the same.
MIN_INSTRUCTION_SIMILARITY = 0.6
# A shorter instruction, such as "fill the red beaker", fits any bench.
MIN_IDENTIFYING_WORDS = 30


@dataclass(frozen=True)
class Split:
    tasks: Sequence[Task]
    folder: Path | None = None
    """The data folder, which may hold video_sources.csv and source_videos/."""

    @cached_property
    def with_first_frame(self) -> list[Task]:
        return [task for task in self.tasks if task.first_frame.is_file()]

    @cached_property
    def first_frames(self) -> list[Thumbnail]:
        return thumbnails([task.first_frame for task in self.with_first_frame])

    @cached_property
    def features(self) -> dict[Task, "Features"]:
        """The local features of each first frame that is large enough to have any."""
        pictures = zip(self.with_first_frame, self.first_frames, strict=True)
        if not (tasks := [task for task, picture in pictures if picture.is_detailed]):
            return {}
        from labinstruct.video.features import features_of

        return dict(zip(tasks, features_of([task.first_frame for task in tasks]), strict=True))

    @cached_property
    def origins(self) -> list[Origin]:
        return origins_of(self.tasks, self.folder)


@dataclass(frozen=True)
class Match:
    task: Task
    other: Task
    reason: str
    """A leak's reason is stored in CONTAMINATED.txt, and compared as text when a run resumes."""
    is_leak: bool = True
    """False for a weaker match, which causes only a warning."""


@dataclass
class Leaks:
    pairs: list[str] = field(default_factory=list)
    """One line for each pair of a training task and a held-out split that share material."""
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = self.pairs[:PAIRS_SHOWN]
        if (rest := len(self.pairs) - PAIRS_SHOWN) > 0:
            lines.append(f"and {rest:,} more")
        return "\n".join(f"  {line}" for line in lines)


def find_leaks(training: Split, held_out: Mapping[str, Split]) -> Leaks:
    found, index = Leaks(), Index(training)
    for name, split in held_out.items():
        leaks: dict[str, Match] = {}
        weak_matches: dict[str, dict[str, Match]] = defaultdict(dict)
        for match in index.matches(split):
            if match.is_leak:
                leaks.setdefault(match.task.id, match)
            else:
                weak_matches[match.reason].setdefault(match.task.id, match)
        found.pairs += [f"{id_} and {name}'s {m.other.id}: {m.reason}" for id_, m in leaks.items()]
        for reason, matches in weak_matches.items():
            if pairs := [
                f"{id_} and {m.other.id}" for id_, m in matches.items() if id_ not in leaks
            ]:
                found.warnings.append(
                    f"Warning: training tasks with {reason} as a {name} task: {len(pairs):,}, "
                    f"such as {pairs[0]}."
                )
        if unseen := [task.id for task in split.tasks if not task.first_frame.is_file()]:
            found.warnings.append(
                f"Warning: these {name} tasks have no first frame to compare, so a copy of it in "
                f"the training data would not be found: {short_list(unseen, 3)}."
            )
    return found


class Index:
    """The tasks of one split, indexed for a fast search for matches with another split."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._gallery = Gallery(split.first_frames)

    def matches(self, others: Split) -> Iterator[Match]:
        """All matches, with the strongest evidence first."""
        yield from self._same_tasks(others)
        yield from self.same_material(others)
        yield from self._near_instructions(others)

    def same_material(self, others: Split) -> Iterator[Match]:
        """The matches by source video or by first frame."""
        yield from self.unedited_material(others)
        if others.features:
            yield from feature_matches(self._split.features, others.features)

    def unedited_material(self, others: Split) -> Iterator[Match]:
        """The matches that are found without local features."""
        for ours, other, how in shared_origins(self._split.origins, others.origins):
            for task in ours.tasks:
                yield Match(task, other.tasks[0], f"the same source video, by its {how}")

        alike: dict[int, Task] = {}
        for task, picture in zip(others.with_first_frame, others.first_frames, strict=True):
            copies, similar = self._gallery.find(picture)
            for position in copies:
                yield Match(
                    self._split.with_first_frame[position], task, "the first frame is a near copy"
                )
            alike |= dict.fromkeys(similar, task)
        for position, task in alike.items():
            yield Match(self._split.with_first_frame[position], task, SAME_VIEW, is_leak=False)

    def _same_tasks(self, others: Split) -> Iterator[Match]:
        """Ids are unique only within a folder, so an equal id alone is not a leak."""
        by_id = {fold(task.id): task for task in others.tasks}
        # Without a first frame, only a long instruction can identify a task's scene.
        by_words = {
            (_words(task), _questions(task)): task
            for task in others.tasks
            if not task.first_frame.is_file() and len(_words(task)) >= MIN_IDENTIFYING_WORDS
        }
        for task in self._split.tasks:
            if other := by_id.get(fold(task.id)):
                is_same = _words(task) == _words(other) or _questions(task) == _questions(other)
                yield Match(task, other, "the same task" if is_same else "the same id", is_same)
            if by_words and (other := by_words.get((_words(task), _questions(task)))):
                yield Match(task, other, "the same task")

    def _near_instructions(self, others: Split) -> Iterator[Match]:
        theirs = [_word_pairs(task) for task in others.tasks]
        sizes = np.array([len(pairs) for pairs in theirs])
        tasks_with_pair = defaultdict(list)
        for position, pairs in enumerate(theirs):
            for pair in pairs:
                tasks_with_pair[pair].append(position)
        arrays = {pair: np.array(positions) for pair, positions in tasks_with_pair.items()}

        for task in self._split.tasks:
            if len(_words(task)) < MIN_IDENTIFYING_WORDS:
                continue
            pairs = _word_pairs(task)
            if known := [arrays[pair] for pair in pairs if pair in arrays]:
                shared = np.bincount(np.concatenate(known), minlength=len(theirs))
                similarity = shared / (sizes + len(pairs) - shared)
                if similarity.max() >= MIN_INSTRUCTION_SIMILARITY:
                    other = others.tasks[int(similarity.argmax())]
                    yield Match(task, other, "nearly the same instruction", is_leak=False)


def feature_matches(
    ours: Mapping[Task, "Features"], theirs: Mapping[Task, "Features"]
) -> Iterator[Match]:
    """The result for one of our tasks does not depend on our other tasks."""
    if not (ours and theirs):
        return
    from labinstruct.video.edited_copies import FeatureIndex

    others, index = list(theirs), FeatureIndex(list(theirs.values()))
    for task, features in track(ours.items(), "Comparing first frames"):
        originals, same_view = index.find(features)
        yield from (Match(task, others[n], EDITED_COPY) for n in originals)
        yield from (Match(task, others[n], SAME_VIEW, is_leak=False) for n in same_view)


def _words(task: Task) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", task.instruction.casefold()))


def _word_pairs(task: Task) -> set[tuple[str, str]]:
    return set(pairwise(("", *_words(task))))


def _questions(task: Task) -> frozenset[str]:
    return frozenset(fold(item.question) for item in task.checklist)
