"""What made a result, and the checks that keep results of different origins apart.

The chain has four links. A video's meta.json names its *maker* (model, adapter and settings) and
holds the video's fingerprint. A verdict file repeats both. A score is computed only from verdicts
of one maker whose videos are unchanged, and scores.json names that maker. A run's scores are used
only if their maker is the checkpoint beside them.

A file that lacks a fingerprint is believed, because older releases and other tools write none.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias

from labinstruct.caveats import Caveat
from labinstruct.errors import InputError
from labinstruct.files import digest, read_json, sampled_digest
from labinstruct.schema import Record

META = "meta.json"
# The keys of meta.json that differ between the videos of one maker.
PER_VIDEO = (
    *("format", "video", "caveats", "seed", "task_seed", "instruction", "first_frame"),
    *("height", "width", "frames", "seconds", "renames_loras"),
)

Maker: TypeAlias = dict[str, Any]
"""A model with its adapter and settings. It is empty for a video that labinstruct did not make."""


class VideoOrigin(Record):
    """What a verdict file records about its video."""

    file: str
    """The video's path, relative to the verdict file's folder."""
    fingerprint: str
    maker: Maker
    instruction: str | None = None
    """A fingerprint of the instruction that the model was given."""
    caveats: tuple[Caveat, ...] = ()

    @classmethod
    def of(cls, video: Path, verdicts: Path) -> Self:
        fingerprint, meta = sampled_digest(video), read_meta(video) or {}
        if meta.get("video", fingerprint) != fingerprint:
            meta = {}  # it describes the video that was there before
        return cls(
            file=os.path.relpath(video.parent.resolve() / video.name, verdicts.resolve()),
            fingerprint=fingerprint,
            maker=maker_in(meta),
            instruction=digest(meta["instruction"]) if "instruction" in meta else None,
            caveats=meta.get("caveats", ()),
        )

    def video_in(self, verdicts: Path) -> Path:
        return verdicts / self.file

    def is_outdated_by(self, video: Path) -> bool:
        """Verdicts outlive a video that was deleted, but not one that was replaced."""
        return video.is_file() and sampled_digest(video) != self.fingerprint


def read_meta(video: Path) -> dict[str, Any] | None:
    """Return the meta.json that labinstruct wrote beside a generated video, if there is one."""
    file = video.with_name(META)
    meta = read_json(file) if video.stem == "video" and file.exists() else None
    if isinstance(meta, dict) and isinstance(meta.get("format"), int):
        return meta
    return None


def was_replaced(video: Path, meta: Mapping[str, Any]) -> bool:
    return meta.get("video") not in (None, sampled_digest(video))


def maker_in(meta: Mapping[str, Any]) -> Maker:
    return {key: value for key, value in meta.items() if key not in PER_VIDEO and value is not None}


def differences(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Describe how a stored record differs in the keys of `wanted`. Return "" if it does not."""
    changed = [key for key in wanted if found.get(key) != wanted[key]]
    if wanted.get("revision") and "revision" not in changed:  # the same weights, in any folder
        changed = [key for key in changed if key != "model"]
    return "; ".join(f"{key} {found.get(key)!r}, not {wanted[key]!r}" for key in changed)


def one_maker(makers: Iterable[tuple[object, Maker]], remedy: str) -> Maker:
    """Return the maker that all the named results share, or refuse to treat them as one model's."""
    first_name, first = None, None
    for name, maker in makers:
        if first is None:
            first_name, first = name, maker
        elif bool(maker) != bool(first):
            ours, foreign = (name, first_name) if maker else (first_name, name)
            raise InputError(
                f"{foreign} was replaced or comes from another tool, unlike {ours}. One score "
                f"cannot mix them. {remedy}"
            )
        elif changed := differences(maker, dict.fromkeys(maker) | first):
            raise InputError(
                f"{name} was made with {changed} like {first_name}. One score cannot mix them. "
                f"{remedy}"
            )
    return first or {}
