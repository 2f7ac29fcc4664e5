"""Prepare the copy of a video that a rater sees."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from labinstruct.video.cutting import cut_clip, duration, frame_rate
from labinstruct.video.sampling import MAX_SECONDS


@dataclass(frozen=True)
class BlindCopy:
    mp4: bytes
    fps: float


def blind_copy(video: Path) -> BlindCopy:
    """Encode the frames again as H.264, which browsers play. A damaged video raises VideoError.

    Only the frames are kept, because tags, sound and messages inside the video stream can all name
    the model.
    """
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "video.mp4")
        cut_clip(video, 0, duration(video) or MAX_SECONDS, copy)
        return BlindCopy(copy.read_bytes(), frame_rate(video))
