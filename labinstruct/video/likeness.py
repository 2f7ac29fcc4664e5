"""Detect a picture that is a recompressed or resized copy of another.

Each picture is reduced to a grid of cells, and the largest difference between cells decides. The
average would not work, because two photos of one bench differ only in a few objects.
docs/measurements.md has the error rates.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from labinstruct.video.pictures import read_photo

# The number of cells along each side. JPEG preserves colour less well than brightness.
BRIGHTNESS_CELLS, COLOUR_CELLS, DETAIL_CELLS = 8, 4, 32
OUTLINE_VALUES = BRIGHTNESS_CELLS**2 + 2 * COLOUR_CELLS**2
# In a smaller picture, resizing changes a cell of the fine grid as much as moving an object does.
MIN_DETAILED_SIDE = 96
# On a scale of 0 to 255. The outline's tolerance grows with the picture's contrast, because all
# low-contrast pictures would otherwise match each other.
MIN_OUTLINE_TOLERANCE, MAX_OUTLINE_TOLERANCE, DETAIL_TOLERANCE = 2, 17, 20


@dataclass(frozen=True)
class Thumbnail:
    outline: NDArray[np.int16]
    """The coarse grids of brightness and colour."""
    detail: NDArray[np.int16]
    """The fine grid of brightness."""
    is_detailed: bool

    @classmethod
    def of(cls, picture: Image.Image) -> Self:
        brightness, *colours = picture.convert("YCbCr").split()
        planes = [_cells(brightness, BRIGHTNESS_CELLS), *(_cells(c, COLOUR_CELLS) for c in colours)]
        detail = _cells(brightness, DETAIL_CELLS, Image.Resampling.BILINEAR)
        return cls(np.concatenate(planes), detail, min(picture.size) >= MIN_DETAILED_SIDE)

    @property
    def tolerance(self) -> float:
        contrast = float(self.outline[: BRIGHTNESS_CELLS**2].std())
        return min(MAX_OUTLINE_TOLERANCE, MIN_OUTLINE_TOLERANCE + contrast / 2)


def thumbnails(photos: Sequence[Path]) -> list[Thumbnail]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda p: Thumbnail.of(read_photo(p, MIN_DETAILED_SIDE)), photos))


class Gallery:
    """Pictures that can be searched for copies of another picture."""

    def __init__(self, pictures: Sequence[Thumbnail]) -> None:
        self._pictures = pictures
        self._outlines = np.array([picture.outline for picture in pictures])
        self._details = np.array([picture.detail for picture in pictures])
        self._is_detailed = np.array([picture.is_detailed for picture in pictures])

    def find(self, picture: Thumbnail) -> tuple[list[int], list[int]]:
        """The indices of near copies, and the indices of pictures that match only in outline."""
        if not len(self._outlines):
            return [], []
        alike = np.flatnonzero(
            _largest_difference(self._outlines, picture.outline) <= picture.tolerance
        )
        differs = _largest_difference(self._details[alike], picture.detail) > DETAIL_TOLERANCE
        differs &= self._is_detailed[alike] & picture.is_detailed
        return alike[~differs].tolist(), alike[differs].tolist()

    def copied_in(self, frames: "Gallery") -> list[int]:
        """The indices of the pictures that have a near copy among the frames of one clip."""
        if not (self._pictures and frames._pictures):
            return []
        # A copy lies within the range that each cell spans in the clip, and few others do.
        near = np.flatnonzero(_beyond(self._outlines, frames._outlines) <= MAX_OUTLINE_TOLERANCE)
        differs = _beyond(self._details[near], frames._details) > DETAIL_TOLERANCE
        differs &= self._is_detailed[near] & frames._is_detailed.all()
        return [n for n in near[~differs].tolist() if frames.find(self._pictures[n])[0]]


def is_near_copy(first: Thumbnail, second: Thumbnail) -> bool:
    copies, _ = Gallery([first]).find(second)
    return bool(copies)


def _cells(
    plane: Image.Image, count: int, how: Image.Resampling = Image.Resampling.BOX
) -> NDArray[np.int16]:
    return np.asarray(plane.resize((count, count), how), np.int16).ravel()


def _largest_difference(many: NDArray[np.int16], one: NDArray[np.int16]) -> NDArray[np.int16]:
    return np.asarray(np.abs(many - one).max(axis=1))


def _beyond(many: NDArray[np.int16], others: NDArray[np.int16]) -> NDArray[np.int16]:
    """How far each of `many` lies outside the range of `others`, in its worst cell."""
    return np.asarray(np.maximum(others.min(0) - many, many - others.max(0)).max(axis=1))
