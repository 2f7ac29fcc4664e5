"""Cut reference clips and first frames from the source videos that have been collected."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from labinstruct.data.folder import reference_clip
from labinstruct.data.sources import Cut, Source
from labinstruct.errors import InputError, Problems
from labinstruct.files import locked, write_bytes
from labinstruct.progress import track
from labinstruct.video.cutting import cut_clip, first_frame
from labinstruct.video.decoding import VideoError


@dataclass(frozen=True)
class Prepared:
    new: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def prepare(folder: Path, sources: Sequence[Source]) -> Prepared:
    """Existing files are kept. An unreadable video fails only the tasks that come from it."""
    problems = Problems()
    jobs: list[tuple[Path, Cut]] = []
    for source in sources:
        if source.tasks and (video := source.video):
            with problems.collect():
                jobs += [(video, cut) for cut in source.cuts()]
    problems.raise_if_any()

    prepared = Prepared()
    with locked(folder):
        for video, cut in track(jobs, "Cutting"):
            try:
                if _write_missing(folder, video, cut):
                    prepared.new.append(cut.task.id)
            except VideoError as error:
                prepared.failures[cut.task.id] = str(error)
    return prepared


def _write_missing(folder: Path, video: Path, cut: Cut) -> bool:
    """Write the task's clip and first frame if they are missing. Return whether either was."""
    clip, photo = reference_clip(folder, cut.task), cut.task.first_frame
    if clip.exists() and photo.exists():
        return False
    if not (photo.exists() or photo.resolve().is_relative_to(folder.resolve())):
        raise InputError(
            f"The spec of {cut.task.id} puts its first frame outside {folder}. "
            "Set its initial_image to a path inside that folder."
        )
    with TemporaryDirectory() as scratch:  # a clip that is already there may be from elsewhere
        (fresh := Path(scratch, clip.name)).write_bytes(cut_clip(video, cut.start, cut.end))
        if not clip.exists():
            write_bytes(clip, fresh.read_bytes())
        if not photo.exists():
            write_bytes(photo, first_frame(fresh))
    return True
