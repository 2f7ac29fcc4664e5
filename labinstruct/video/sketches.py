"""A sketch finds the near copies of a picture as its thumbnail does, but cannot be looked at.

It keeps the coarse outline, and folds the fine grid: each value is a signed sum of 16 cells that
lie far apart. A small object changes one cell of each sum that it touches, so it still shows.
"""

from base64 import b64decode, b64encode

import numpy as np

from labinstruct.video.likeness import DETAIL_CELLS, OUTLINE_VALUES, Thumbnail

TILES = 4
SIDE = DETAIL_CELLS // TILES
# They add up to 0, so that a slight change of brightness cancels out.
SIGNS = np.reshape([1, -1, -1, 1, 1, 1, -1, -1, -1, 1, 1, -1, -1, 1, -1, 1], (TILES, 1, TILES, 1))
# The errors of compression add up in a sum. This keeps them within a thumbnail's tolerance.
SCALE = 2 / 3
SKETCH = np.dtype(
    [("outline", "u1", OUTLINE_VALUES), ("detail", "<i2", SIDE**2), ("is_detailed", "?")]
)
TEXT_PATTERN = rf"^[A-Za-z0-9+/]{{{SKETCH.itemsize * 4 // 3}}}$"


def sketch_of(picture: Thumbnail) -> Thumbnail:
    folded = (picture.detail.reshape(TILES, SIDE, TILES, SIDE) * SIGNS).sum((0, 2)).ravel()
    return Thumbnail(picture.outline, np.rint(SCALE * folded).astype(np.int16), picture.is_detailed)


def to_text(sketch: Thumbnail) -> str:
    row = np.array((sketch.outline, sketch.detail, sketch.is_detailed), SKETCH)
    return b64encode(row.tobytes()).decode()


def from_text(text: str) -> Thumbnail:
    [row] = np.frombuffer(b64decode(text), SKETCH)
    return Thumbnail(row["outline"].astype(np.int16), row["detail"], bool(row["is_detailed"]))
