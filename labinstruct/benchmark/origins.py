"""The videos that tasks come from, told apart by address and content rather than by number."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from labinstruct.benchmark.addresses import Address
from labinstruct.benchmark.groups import source_name, source_of, stated
from labinstruct.benchmark.sources import LIST, VIDEO_SUFFIXES, VIDEOS
from labinstruct.benchmark.task import Task
from labinstruct.files import sampled_digest
from labinstruct.sheets import read_records
from labinstruct.video.cutting import duration, picture_at
from labinstruct.video.decoding import VideoError
from labinstruct.video.likeness import Thumbnail, is_near_copy

SAME_LENGTH_SECONDS = 0.5
# As shares of the length. The first is the quickest to reach, and rules out most.
GLIMPSES = (0, 0.3, 0.6, 0.9)


@dataclass(eq=False)
class Origin:
    tasks: list[Task]
    address: Address | None
    digest: str
    file: Path | None
    _glimpses: dict[float, Thumbnail] = field(default_factory=dict)

    @cached_property
    def seconds(self) -> float:
        """0 where the video is not at hand."""
        with suppress(VideoError):
            return duration(self.file) if self.file else 0
        return 0

    def looks_like(self, other: "Origin") -> bool:
        """The same footage in another file, such as a download of another quality."""
        if not self.seconds or abs(self.seconds - other.seconds) > SAME_LENGTH_SECONDS:
            return False
        # Both are looked at at one time, though their lengths differ a little.
        times = (share * int(min(self.seconds, other.seconds)) for share in GLIMPSES)
        with suppress(VideoError):
            return all(is_near_copy(self._at(time), other._at(time)) for time in times)
        return False

    def _at(self, time: float) -> Thumbnail:
        if time not in self._glimpses and self.file:
            self._glimpses[time] = Thumbnail.of(picture_at(self.file, time))
        return self._glimpses[time]


def origins_of(tasks: Sequence[Task], folder: Path | None) -> list[Origin]:
    """From the folder's list and files of source videos, or else from what the specs say."""
    listed, files = (_addresses(folder), _videos(folder)) if folder else ({}, {})
    by_source = defaultdict(list)
    for task in tasks:
        keys = ("source_url", "source_file", "source_digest")
        by_source[source_of(task), *(stated(task, key) for key in keys)].append(task)

    origins = []
    for (name, url, path, digest), own in by_source.items():
        file = files.get(name) or (Path(path) if path and Path(path).is_file() else None)
        address = Address.of(url, path) if url else listed.get(name)
        origins.append(Origin(own, address, digest or (sampled_digest(file) if file else ""), file))
    return origins


def shared_origins(
    ours: Sequence[Origin], theirs: Sequence[Origin]
) -> Iterator[tuple[Origin, Origin, str]]:
    """The pairs that are one video, and how that is known."""
    by_digest, by_place, by_length = defaultdict(list), defaultdict(list), defaultdict(list)
    for other in theirs:
        by_digest[other.digest].append(other)
        by_place[other.address and other.address.place].append(other)
        if other.seconds:
            by_length[round(other.seconds)].append(other)

    for origin in ours:
        if origin.digest:
            yield from ((origin, other, "content") for other in by_digest[origin.digest])
        for other in by_place[origin.address.place] if origin.address else ():
            if origin.address and other.address and origin.address.is_same(other.address):
                yield origin, other, "address"
        if by_length and origin.seconds:
            about = (o for n in (-1, 0, 1) for o in by_length.get(round(origin.seconds) + n, ()))
            others = (other for other in about if other.digest != origin.digest)
            yield from ((origin, other, "footage") for other in others if origin.looks_like(other))


def _addresses(folder: Path) -> dict[str, Address]:
    if not (folder / LIST).exists():
        return {}
    rows = read_records(folder / LIST, ["source_video_id", "source_url"]).values()
    return {
        source_name(row.get("source_video_id", "")): Address.of(url, row.get("note", ""))
        for row in rows
        if (url := row.get("source_url"))
    }


def _videos(folder: Path) -> dict[str, Path]:
    files = (folder / VIDEOS).glob("[!.]*")
    videos = (file for file in files if file.suffix.lower() in VIDEO_SUFFIXES and file.is_file())
    return {source_name(video.stem.strip()): video for video in videos}
