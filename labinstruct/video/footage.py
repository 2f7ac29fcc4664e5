"""The frames of a clip as thumbnails, among which the leak guard looks for other pictures."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from labinstruct.files import sampled_digest
from labinstruct.video.cache import cached
from labinstruct.video.decoding import VideoError, decode, filtered, opened, pixel_aspect
from labinstruct.video.likeness import DETAIL_CELLS, OUTLINE_VALUES, Thumbnail

# Raise the number with any change to what `_stored_frames` returns.
CACHE = "frames-v1"
REDUCED = [("scale", "w='min(iw,128)':h='min(ih,128)':flags=area"), ("format", "rgb24")]
FRAME = np.dtype(
    [("outline", "u1", OUTLINE_VALUES), ("detail", "u1", DETAIL_CELLS**2), ("is_detailed", "?")]
)
# On a scale of 0 to 255. A frame that differs less from the one before it adds nothing.
MIN_CHANGE = 4
# A frame with less contrast, as in a fade, could be from any video.
MIN_CONTRAST = 4
PROBES = 6


def frames_of(clip: Path) -> list[Thumbnail]:
    """Every frame that shows something new. A damaged clip gives those that can be decoded."""
    data = cached(f"{CACHE}/{sampled_digest(clip)}", lambda: _stored_frames(clip))
    rows = np.frombuffer(data, FRAME)
    outlines, details = (rows[name].astype(np.int16) for name in ("outline", "detail"))
    return list(map(Thumbnail, outlines, details, rows["is_detailed"].tolist()))


def probes_of(clip: Path) -> list[Thumbnail]:
    """A few evenly spaced frames, which stand for the clip in a search of other clips."""
    frames = frames_of(clip)
    chosen = (frames[(2 * n + 1) * len(frames) // (2 * PROBES)] for n in range(PROBES) if frames)
    # The copies let go of the arrays that hold all frames.
    return [Thumbnail(each.outline.copy(), each.detail.copy(), each.is_detailed) for each in chosen]


def _stored_frames(clip: Path) -> bytes:
    kept: list[Thumbnail] = []
    with suppress(VideoError), opened(clip) as container:
        for frame in filtered(decode(container), [], REDUCED, pixel_aspect(container)):
            new = Thumbnail.of(frame.to_image())
            is_new = not kept or np.abs(new.detail - kept[-1].detail).max() >= MIN_CHANGE
            if is_new and new.detail.std() >= MIN_CONTRAST:
                kept.append(new)
    return np.array([(t.outline, t.detail, t.is_detailed) for t in kept], FRAME).tobytes()
