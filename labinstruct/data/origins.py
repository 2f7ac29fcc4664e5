"""Identify the source videos of tasks by URL and content, since their numbers differ by folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from labinstruct.data.addresses import Address
from labinstruct.data.groups import source_name, source_of, stated
from labinstruct.data.source_files import place_files
from labinstruct.data.sources import SOURCE_LIST, VIDEOS, read_source_list
from labinstruct.data.task import Task
from labinstruct.files import sampled_digest
from labinstruct.video.cutting import duration, picture_at
from labinstruct.video.decoding import VideoError
from labinstruct.video.likeness import Thumbnail, is_near_copy

SAME_LENGTH_SECONDS = 0.5
# Where frames are compared, as fractions of the length. The first is fastest and rejects most.
SAMPLE_POSITIONS = (0, 0.3, 0.6, 0.9)


@dataclass(eq=False)
class Origin:
    """One source video, and the tasks that were cut from it."""

    tasks: list[Task]
    address: Address | None
    digest: str
    file: Path | None
    _thumbnails: dict[float, Thumbnail] = field(default_factory=dict)

    @cached_property
    def seconds(self) -> float:
        """The video's length, or 0 if its file is missing or unreadable."""
        with suppress(VideoError):
            return duration(self.file) if self.file else 0
        return 0

    def looks_like(self, other: "Origin") -> bool:
        """Whether both files show the same footage, such as two downloads of different quality."""
        if not self.seconds or abs(self.seconds - other.seconds) > SAME_LENGTH_SECONDS:
            return False
        # Use the same times for both videos, although their lengths may differ a little.
        times = (share * int(min(self.seconds, other.seconds)) for share in SAMPLE_POSITIONS)
        with suppress(VideoError):
            return all(
                is_near_copy(self._thumbnail_at(time), other._thumbnail_at(time)) for time in times
            )
        return False

    def _thumbnail_at(self, time: float) -> Thumbnail:
        if time not in self._thumbnails and self.file:
            self._thumbnails[time] = Thumbnail.of(picture_at(self.file, time))
        return self._thumbnails[time]


def origins_of(tasks: Sequence[Task], folder: Path | None) -> list[Origin]:
    """Group tasks by source video, using their specs and the folder's list and video files."""
    listed = _urls_and_notes(folder) if folder else {}
    sources = dict.fromkeys(map(source_of, tasks), ("", "")) | listed
    files = place_files(folder / VIDEOS, sources).videos if folder else {}
    addresses = {name: Address.of(*written) for name, written in listed.items()}
    by_source = defaultdict(list)
    for task in tasks:
        keys = ("source_url", "source_file", "source_digest")
        by_source[source_of(task), *(stated(task, key) for key in keys)].append(task)

    origins = []
    for (name, url, path, digest), own in by_source.items():
        file = files.get(name) or (Path(path) if path and Path(path).is_file() else None)
        address = Address.of(url, path) if url else addresses.get(name)
        origins.append(Origin(own, address, digest or (sampled_digest(file) if file else ""), file))
    return origins


def shared_origins(
    ours: Sequence[Origin], theirs: Sequence[Origin]
) -> Iterator[tuple[Origin, Origin, str]]:
    """Each pair that is the same video, with the evidence: content, address or footage."""
    by_digest, by_location, by_length = defaultdict(list), defaultdict(list), defaultdict(list)
    for other in theirs:
        by_digest[other.digest].append(other)
        by_location[other.address and other.address.location].append(other)
        if other.seconds:
            by_length[round(other.seconds)].append(other)

    for origin in ours:
        if origin.digest:
            yield from ((origin, other, "content") for other in by_digest[origin.digest])
        for other in by_location[origin.address.location] if origin.address else ():
            if origin.address and other.address and origin.address.is_same(other.address):
                yield origin, other, "address"
        if by_length and origin.seconds:
            similar_length = (
                o for n in (-1, 0, 1) for o in by_length.get(round(origin.seconds) + n, ())
            )
            others = (other for other in similar_length if other.digest != origin.digest)
            yield from ((origin, other, "footage") for other in others if origin.looks_like(other))


def _urls_and_notes(folder: Path) -> dict[str, tuple[str, str]]:
    if not (folder / SOURCE_LIST).exists():
        return {}
    rows = read_source_list(folder).values()
    return {
        source_name(row.get("source_video_id", "")): (url, row.get("note", ""))
        for row in rows
        if (url := row.get("source_url"))
    }
