"""Whether two pictures are one, after saving and resizing. docs/held-out.md has the error rates.

Pictures are compared by their least similar cell, not on average: two photos of one bench differ
in little but the objects on it.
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

# Cells a side. JPEG keeps colour less well than brightness.
BRIGHTNESS_CELLS, COLOUR_CELLS, DETAIL_CELLS = 8, 4, 32
# In a smaller picture, resizing changes a cell of the detail as much as moving an object does.
MIN_DETAILED_SIDE = 96
# In levels of 255. The outline's grows with contrast, or all dull pictures would be alike.
MIN_OUTLINE_TOLERANCE, MAX_OUTLINE_TOLERANCE, DETAIL_TOLERANCE = 2, 17, 20


@dataclass(frozen=True)
class Thumbnail:
    outline: NDArray[np.int16]
    detail: NDArray[np.int16]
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
    def __init__(self, pictures: Sequence[Thumbnail]) -> None:
        self._outlines = np.array([picture.outline for picture in pictures])
        self._details = np.array([picture.detail for picture in pictures])
        self._is_detailed = np.array([picture.is_detailed for picture in pictures])

    def find(self, picture: Thumbnail) -> tuple[list[int], list[int]]:
        """The positions of its near copies, and of the pictures that only have its outline."""
        if not len(self._outlines):
            return [], []
        alike = np.flatnonzero(_worst(self._outlines, picture.outline) <= picture.tolerance)
        differs = _worst(self._details[alike], picture.detail) > DETAIL_TOLERANCE
        differs &= self._is_detailed[alike] & picture.is_detailed
        return alike[~differs].tolist(), alike[differs].tolist()


def is_near_copy(first: Thumbnail, second: Thumbnail) -> bool:
    copies, _ = Gallery([first]).find(second)
    return bool(copies)


def _cells(
    plane: Image.Image, count: int, how: Image.Resampling = Image.Resampling.BOX
) -> NDArray[np.int16]:
    return np.asarray(plane.resize((count, count), how), np.int16).ravel()


def _worst(many: NDArray[np.int16], one: NDArray[np.int16]) -> NDArray[np.int16]:
    return np.asarray(np.abs(many - one).max(axis=1))
