"""The local features of a picture."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from labinstruct.files import digest, sampled_digest
from labinstruct.video.cache import cached, read_all
from labinstruct.video.cutting import duration, picture_at
from labinstruct.video.decoding import VideoError
from labinstruct.video.pictures import read_photo

# Raise the number with any change to what `Features.of` returns.
CACHE = f"features-v1-opencv-{cv2.__version__}"
# Keypoints are detected in a picture with the area of a square of this side.
WORKING_SIDE = 176
MINIATURE_SIDE = 80
MAX_KEYPOINTS = 96
# The keypoints are spread over a grid, so that a logo or a caption cannot take them all.
GRID_CELLS = 4
# A quarter of OpenCV's default, because a bench is often plain and evenly lit.
MIN_KEYPOINT_CONTRAST = 0.01
# A line of pixels belongs to a bar if it stays this close to one shade, on a scale of 0 to 255.
BAR_TOLERANCE = 16
# Compression blurs the edge of a bar, so this share of the rest is removed with it.
BAR_MARGIN = 0.03
# A bar ends in an edge along at least this share of its length.
MIN_BAR_EDGE = 0.5
# A file may be a little longer than its last frame.
END_SECONDS = 0.3

KEYPOINT = np.dtype([("position", "<f4", 2), ("descriptor", "u1", 128)])
MINIATURE_SIZE = (MINIATURE_SIDE, MINIATURE_SIDE)


@dataclass(frozen=True)
class Features:
    positions: NDArray[np.float32]
    """[keypoints, 2]: x and y, as fractions of the width and height."""
    descriptors: NDArray[np.uint8]
    """[keypoints, 128]: upright SIFT. The first ones are the best of each part."""
    miniature: Image.Image
    """The picture in RGB, reduced to a small square."""

    @classmethod
    def of(cls, picture: Image.Image) -> Self:
        picture = _without_bars(picture.convert("RGB"))
        scale = WORKING_SIDE / math.sqrt(picture.width * picture.height)
        width, height = (math.ceil(side * scale) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
        grey = np.asarray(picture.convert("L"))

        sift = cv2.SIFT.create(contrastThreshold=MIN_KEYPOINT_CONTRAST, enable_precise_upscale=True)
        keypoints = _spread(sift.detect(grey), width, height)
        descriptors = sift.compute(grey, keypoints)[1] if keypoints else np.empty(0)
        pixels = np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2))
        return cls(
            ((pixels + 0.5) / (width, height)).astype(np.float32),
            np.reshape(descriptors, (-1, 128)).astype(np.uint8),
            picture.resize(MINIATURE_SIZE, Image.Resampling.LANCZOS),
        )

    def mirrored(self) -> "Features":
        """A descriptor has 4 x 4 cells of 8 directions, and a mirror only changes their order."""
        cells = self.descriptors.reshape(-1, 4, 4, 8)
        descriptors = cells[:, :, ::-1, (4 - np.arange(8)) % 8].reshape(-1, 128)
        positions = np.column_stack([1 - self.positions[:, 0], self.positions[:, 1]])
        return Features(positions, descriptors, ImageOps.mirror(self.miniature))

    def to_bytes(self) -> bytes:
        keypoints = np.empty(len(self.positions), KEYPOINT)
        keypoints["position"], keypoints["descriptor"] = self.positions, self.descriptors
        return self.miniature.tobytes() + keypoints.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        end = 3 * MINIATURE_SIDE**2
        miniature = Image.frombytes("RGB", MINIATURE_SIZE, data[:end])
        keypoints = np.frombuffer(data[end:], KEYPOINT)
        return cls(keypoints["position"], keypoints["descriptor"], miniature)


def features_of(photos: Sequence[Path]) -> list[Features]:
    """Compute the features of each photo, unless the user's cache has them for the same bytes."""

    def of_one(photo: Path) -> Features:
        name = f"{CACHE}/{digest(photo.read_bytes())}"
        data = cached(name, lambda: Features.of(read_photo(photo, WORKING_SIDE)).to_bytes())
        return Features.from_bytes(data)

    return read_all(of_one, photos, "Reading first frames")


def features_at_end(clip: Path) -> Features | None:
    """Those of a frame just before the clip's end, unless that cannot be read."""

    def compute() -> bytes:
        return Features.of(picture_at(clip, max(0, duration(clip) - END_SECONDS))).to_bytes()

    with suppress(VideoError):
        return Features.from_bytes(cached(f"{CACHE}/end-{sampled_digest(clip)}", compute))
    return None


def _without_bars(picture: Image.Image) -> Image.Image:
    """Remove a letterbox: bars of one colour and of equal width on opposite sides."""
    grey = np.asarray(picture.convert("L"), np.int16)
    is_content = np.abs(grey - grey[0, 0]) > BAR_TOLERANCE
    left, top = _bar_width(is_content.mean(0)), _bar_width(is_content.mean(1))
    return picture.crop((left, top, picture.width - left, picture.height - top))


def _bar_width(content: NDArray[np.float64]) -> int:
    """`content` is the share of each line of pixels that differs from the bars' shade."""
    if not (bar := int(min((content > 0).argmax(), (content[::-1] > 0).argmax()))):
        return 0
    bar += int(BAR_MARGIN * (len(content) - 2 * bar))
    # A plain bench around an object has no such edge, and an object may appear there later.
    return bar if max(content[bar], content[-1 - bar]) >= MIN_BAR_EDGE else 0


def _spread(keypoints: Sequence[cv2.KeyPoint], width: int, height: int) -> list[cv2.KeyPoint]:
    """Take the best keypoint of every cell of the grid, then the second best, and so on."""
    # SIFT repeats a keypoint for each of its directions. Large ones survive resizing best.
    distinct = {keypoint.pt: keypoint for keypoint in keypoints}.values()
    taken: Counter[tuple[float, float]] = Counter()
    ranked = []
    for keypoint in sorted(distinct, key=lambda each: -each.response * each.size):
        x, y = keypoint.pt
        cell = (x * GRID_CELLS // width, y * GRID_CELLS // height)
        taken[cell] += 1
        keypoint.angle = 0
        ranked.append((taken[cell], keypoint))
    ranked.sort(key=lambda each: each[0])
    return [keypoint for _, keypoint in ranked[:MAX_KEYPOINTS]]
