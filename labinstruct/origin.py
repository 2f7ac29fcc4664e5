"""A video file as it is on disk, and what a verdict file records about its video.

A generated video has a meta.json beside it, which names the system that made it and holds its
fingerprint. A verdict file repeats both, so that verdicts are never taken for another video's.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from labinstruct import migrations
from labinstruct.caveats import Caveat
from labinstruct.files import both_digests, digest
from labinstruct.schema import Record

META = "meta.json"
OF_TASK = ("instruction", "first_frame", "height", "width", "frames", "seconds", "renames_loras")
"""The keys of meta.json that decide one video, and may differ between the videos of one system."""
BOOKKEEPING = (
    "format",
    "video",
    "video_content",
    "caveats",
    "seed",
    "task_seed",
    "plan",
    "same_area_families",
    "cuts_inputs",
)


def system_in(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model with its adapter and settings."""
    others = (*OF_TASK, *BOOKKEEPING)
    return {key: value for key, value in meta.items() if key not in others and value is not None}


@dataclass(frozen=True)
class VideoFile:
    path: Path
    fingerprint: str
    """Of its size, start, middle and end."""
    content: str
    """The fingerprint of all its bytes."""
    meta: Mapping[str, Any]
    """It is empty if labinstruct did not generate this very video."""

    @classmethod
    def read(cls, path: Path, record: Path | None = None) -> Self | None:
        """Return None if there is no such file. `record` names its meta.json, if it has another."""
        if not path.is_file():
            return None
        fingerprint, content = both_digests(path)
        record = record or (path.with_name(META) if path.stem == "video" else None)
        meta = migrations.video_meta(record) if record and record.exists() else {}
        recorded = meta.get("video", fingerprint), meta.get("video_content", content)
        is_replaced = recorded != (fingerprint, content)
        return cls(path, fingerprint, content, {} if is_replaced else meta)


class VideoOrigin(Record):
    """What a verdict file records about its video."""

    file: str
    """The video's path, relative to the verdict file's folder."""
    fingerprint: str
    content: str | None = None
    """Without it, only a look at the frames proves that the verdicts are about a video."""
    maker: dict[str, Any]
    """The system. It is empty for a video that labinstruct did not generate."""
    instruction: str | None = None
    """A fingerprint of the instruction that the model was given."""
    caveats: tuple[Caveat, ...] = ()

    @classmethod
    def of(cls, video: VideoFile, verdicts: Path) -> Self:
        path, meta = video.path, video.meta
        return cls(
            file=os.path.relpath(path.parent.resolve() / path.name, verdicts.resolve()),
            fingerprint=video.fingerprint,
            content=video.content,
            maker=system_in(meta),
            instruction=digest(meta["instruction"]) if "instruction" in meta else None,
            caveats=meta.get("caveats", ()),
        )

    def is_outdated_by(self, video: VideoFile | None) -> bool:
        """Verdicts outlive a video that was deleted, but not one that was replaced."""
        if video is None:
            return False
        return video.fingerprint != self.fingerprint or self.content not in (None, video.content)
