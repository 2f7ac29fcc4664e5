"""The leak guard: find the tasks that two sets share, by their text, source, photo or clip."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from labinstruct.data.folder import reference_clip
from labinstruct.data.groups import recording_name
from labinstruct.data.origins import Origin, origins_of, shared_origins
from labinstruct.data.task import Task
from labinstruct.files import digest, sampled_digest
from labinstruct.liveness import note_progress
from labinstruct.progress import track
from labinstruct.schema import fold
from labinstruct.video.cache import read_all
from labinstruct.video.footage import frames_of, probes_of
from labinstruct.video.likeness import Gallery, Thumbnail, thumbnails

if TYPE_CHECKING:  # OpenCV is slow to import, and the smallest pictures do not need it
    from labinstruct.video.features import Features

SAME_TASK = "the same task"
NEAR_COPY = "the first frame is a near copy"
EDITED_COPY = "the first frame is a cropped, mirrored, letterboxed or recoloured copy"
PHOTO_IN_CLIP = "the reference clip of one holds the first frame of the other"
SAME_FOOTAGE = "the reference clips share footage"
SAME_VIEW = "much the same view"
PAIRS_SHOWN = 20
# A shorter instruction, such as "fill the red beaker", fits any bench.
MIN_IDENTIFYING_WORDS = 30
# One shared frame could be a title card.
MIN_SHARED_PROBES = 2

T = TypeVar("T")


@dataclass(frozen=True)
class Split:
    """Tasks, with what the guard has read of their files."""

    tasks: Sequence[Task]
    folder: Path | None = None
    """The data folder, which may hold video_clips/, video_sources.csv and source_videos/."""
    clips: Mapping[str, Path] | None = None
    """The reference clips by task id, if they are not in that folder."""
    whole: "Split | None" = None
    """The split that this one is a part of. Its files are read once for all its parts."""

    def part(self, tasks: Iterable[Task]) -> "Split":
        ids = {task.id for task in tasks}
        return replace(self, tasks=[t for t in self.tasks if t.id in ids], whole=self.whole or self)

    @cached_property
    def first_frames(self) -> dict[Task, Thumbnail]:
        if self.whole:
            return self._own(self.whole.first_frames)
        tasks = [task for task in self.tasks if task.first_frame.is_file()]
        return dict(zip(tasks, thumbnails([task.first_frame for task in tasks]), strict=True))

    @cached_property
    def features(self) -> dict[Task, "Features"]:
        """The local features of each first frame that is large enough to have any."""
        if self.whole:
            return self._own(self.whole.features)
        if not (tasks := [task for task, seen in self.first_frames.items() if seen.is_detailed]):
            return {}
        from labinstruct.video.features import features_of

        return dict(zip(tasks, features_of([task.first_frame for task in tasks]), strict=True))

    @cached_property
    def clip_files(self) -> dict[Task, Path]:
        named = {t.id: reference_clip(self.folder, t) for t in self.tasks} if self.folder else {}
        files = ((task, (self.clips or named).get(task.id)) for task in self.tasks)
        return {task: file for task, file in files if file and file.is_file()}

    @cached_property
    def probes(self) -> dict[Task, list[Thumbnail]]:
        if self.whole:
            return self._own(self.whole.probes)
        found = read_all(probes_of, [*self.clip_files.values()], "Reading reference clips")
        return dict(zip(self.clip_files, found, strict=True))

    @cached_property
    def endings(self) -> dict[Task, "Features"]:
        """The local features of the end of each clip that is large enough to have any."""
        if self.whole:
            return self._own(self.whole.endings)
        if not (tasks := [task for task, own in self.probes.items() if own and own[0].is_detailed]):
            return {}
        from labinstruct.video.features import features_at_end

        clips = [self.clip_files[task] for task in tasks]
        found = zip(tasks, read_all(features_at_end, clips, "Reading clips' ends"), strict=True)
        return {task: features for task, features in found if features}

    @cached_property
    def origins(self) -> list[Origin]:
        if not self.whole:
            return origins_of(self.tasks, self.folder)
        ids = {task.id for task in self.tasks}
        parts = ((each, [t for t in each.tasks if t.id in ids]) for each in self.whole.origins)
        return [replace(origin, tasks=tasks) for origin, tasks in parts if tasks]

    @cached_property
    def keys(self) -> dict[Task, dict[str, str]]:
        """Fingerprints that give a task away, each with the reason. They hold no readable text."""
        keys: dict[Task, dict[str, str]] = {}
        for task in self.tasks:
            # Ids are unique only within a folder, so an equal id alone is not a leak.
            texts = filter(None, (_words(task), _questions(task)))
            keys[task] = {digest(fold(task.id), text): SAME_TASK for text in texts}
        for origin in self.origins:
            for task in origin.tasks:
                if origin.digest:
                    keys[task][origin.digest] = "the same source video, by its content"
                if origin.address and origin.address.is_same(origin.address):
                    address = digest(origin.address.location, origin.address.file)
                    keys[task][address] = "the same source video, by its address"
                elif name := recording_name(task):
                    keys[task][digest(name)] = f"the same source video, by its name {name!r}"
        for task, clip in self.clip_files.items():
            keys[task].setdefault(sampled_digest(clip), "the same video file")
        return keys

    def _own(self, of_whole: Mapping[Task, T]) -> dict[Task, T]:
        return {task: of_whole[task] for task in self.tasks if task in of_whole}


@dataclass(frozen=True)
class Match:
    task: Task
    other: Task
    reason: str

    @property
    def is_leak(self) -> bool:
        """A laboratory may film all its recordings at one bench."""
        return self.reason != SAME_VIEW


@dataclass(frozen=True)
class Leaks:
    pairs: list[str]
    """One line for each pair of a task and a held-out split that share material."""

    def __str__(self) -> str:
        lines = self.pairs[:PAIRS_SHOWN]
        if (rest := len(self.pairs) - PAIRS_SHOWN) > 0:
            lines.append(f"and {rest:,} more")
        return "\n".join(f"  {line}" for line in lines)


def find_leaks(ours: Split, held_out: Mapping[str, Split]) -> Leaks:
    lines: dict[tuple[str, str], str] = {}
    for name, split in held_out.items():
        for match in leaks_between(ours, split):
            line = f"{match.task.id} and {name}'s {match.other.id}: {match.reason}"
            lines.setdefault((name, match.task.id), line)
    return Leaks(list(lines.values()))


def leaks_between(ours: Split, theirs: Split) -> Iterator[Match]:
    return (match for match in matches_between(ours, theirs) if match.is_leak)


def matches_between(ours: Split, theirs: Split) -> Iterator[Match]:
    """The leaks and the like views, with the strongest evidence first. A pair can recur."""
    if not (ours.tasks and theirs.tasks):
        return
    yield from _same_keys(ours, theirs)
    yield from same_sources(ours, theirs)
    yield from _thumbnail_matches(ours, theirs, with_views=True)
    yield from _feature_matches(ours, theirs)
    yield from _in_clips(ours, theirs)
    yield from (Match(match.other, match.task, match.reason) for match in _in_clips(theirs, ours))


def same_sources(ours: Split, theirs: Split) -> Iterator[Match]:
    for origin, other, how in shared_origins(ours.origins, theirs.origins):
        for task in origin.tasks:
            yield Match(task, other.tasks[0], f"the same source video, by its {how}")


def near_copies(ours: Split, theirs: Split) -> Iterator[Match]:
    return _thumbnail_matches(ours, theirs, with_views=False)


def edited_copies(ours: Split, theirs: Split) -> Iterator[Match]:
    return (match for match in _feature_matches(ours, theirs) if match.is_leak)


def continuations(ours: Split, theirs: Split) -> Iterator[Match]:
    """The pairs in which one clip ends with the view that the other task begins with."""
    for own, others in ((ours.endings, theirs.features), (ours.features, theirs.endings)):
        yield from (replace(match, reason=SAME_VIEW) for match in _aligned(own, others))


def _feature_matches(ours: Split, theirs: Split) -> Iterable[Match]:
    return _aligned(ours.features, theirs.features) if theirs.features else ()


def _aligned(ours: Mapping[Task, "Features"], theirs: Mapping[Task, "Features"]) -> Iterator[Match]:
    """Edited copies and like views. The result for one of our tasks depends on no other of ours."""
    if not (ours and theirs):
        return
    from labinstruct.video.edited_copies import FeatureIndex

    others, index = list(theirs), FeatureIndex(list(theirs.values()))
    for task, features in track(ours.items(), "Comparing first frames"):
        note_progress()
        originals, same_view = index.find(features)
        yield from (Match(task, others[n], EDITED_COPY) for n in originals)
        yield from (Match(task, others[n], SAME_VIEW) for n in same_view)


def key_of_words(task: Task) -> str | None:
    """What identifies a task whose first frame cannot be compared, if its text is long enough."""
    words = _words(task)
    return digest(words, _questions(task)) if len(words.split()) >= MIN_IDENTIFYING_WORDS else None


def _same_keys(ours: Split, theirs: Split) -> Iterator[Match]:
    owners: dict[str | None, Task] = {}
    for other, keys in theirs.keys.items():
        words = None if other in theirs.first_frames else key_of_words(other)
        owners |= {key: other for key in (*keys, words) if key and key not in owners}
    for task, keys in ours.keys.items():
        reasons = [*keys.items(), (key_of_words(task), SAME_TASK)]
        yield from (Match(task, owners[key], reason) for key, reason in reasons if key in owners)


def _thumbnail_matches(ours: Split, theirs: Split, with_views: bool) -> Iterator[Match]:
    tasks, gallery = list(ours.first_frames), Gallery([*ours.first_frames.values()])
    for other, picture in theirs.first_frames.items():
        copies, similar = gallery.find(picture)
        yield from (Match(tasks[n], other, NEAR_COPY) for n in copies)
        if with_views:
            yield from (Match(tasks[n], other, SAME_VIEW) for n in similar)


def _in_clips(ours: Split, theirs: Split) -> Iterator[Match]:
    """Look for our first frames and probes among all frames of their clips, one clip at a time."""
    if not theirs.probes:  # which also reads the clips in parallel, and so fills the cache
        return
    with_photo, photos = list(ours.first_frames), Gallery([*ours.first_frames.values()])
    with_probe = [task for task, own in ours.probes.items() for _ in own]
    probes = Gallery([probe for own in ours.probes.values() for probe in own])
    for other, clip in track(theirs.clip_files.items(), "Comparing reference clips"):
        frames = Gallery(frames_of(clip))
        yield from (Match(with_photo[n], other, PHOTO_IN_CLIP) for n in photos.copied_in(frames))
        for task, count in Counter(with_probe[n] for n in probes.copied_in(frames)).items():
            if count >= MIN_SHARED_PROBES:
                yield Match(task, other, SAME_FOOTAGE)


def _words(task: Task) -> str:
    return " ".join(re.findall(r"\w+", task.instruction.casefold()))


def _questions(task: Task) -> str:
    return "\n".join(sorted({fold(item.question) for item in task.checklist}))
