"""Measure the state of the simulated lab from the pixels of a video."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from labinstruct.sim import world

# The greatest distance in RGB at which two colours count as the same.
GLASS_TOLERANCE = 110
WALL_TOLERANCE = 45
NO_BEAKER = -1


class NotInView(Exception):
    """The beaker that a question asks about is not in the first frame."""


class Observation:
    """What a judge sees in a video. Each attribute is an array of shape [frames, slots]."""

    def __init__(self, images: Sequence[Image.Image]) -> None:
        size = (world.WIDTH, world.HEIGHT)
        pixels = np.stack([np.asarray(i.resize(size, Image.Resampling.BOX)) for i in images])
        slots = np.stack(np.split(pixels.astype(np.float32), world.SLOTS, axis=2), axis=1)

        def colour(region: tuple[Any, Any]) -> NDArray[np.float32]:
            return np.asarray(slots[:, :, *region].mean(axis=(2, 3)))

        wall = colour(world.TILE_BESIDE_PIPETTE)
        self.wall_unchanged = np.linalg.norm(wall - wall[0], axis=-1) < WALL_TOLERANCE

        sides = colour(world.BEAKER_SIDES)[:, :, None]
        distances = np.linalg.norm(sides - list(world.GLASS.values()), axis=-1)
        recognised = distances.min(axis=-1) < GLASS_TOLERANCE
        self.beaker = np.where(recognised, distances.argmin(axis=-1), NO_BEAKER)

        self.fill = _between(colour(world.INSIDE), world.SHADE, world.LIQUID)
        self.pipette = _between(colour(world.PIPETTE), wall, world.STEEL) > 0.5
        self.puddle = _between(colour(world.PUDDLE), world.WOOD, world.LIQUID) > 0.4

    def slot_of(self, colour: str) -> int:
        slots = np.flatnonzero(self.beaker[0] == list(world.GLASS).index(colour))
        if len(slots) != 1:
            raise NotInView(f"The first frame does not show one {colour} beaker.")
        return int(slots[0])


def _between(colour: NDArray[np.float32], start: Any, end: world.Rgb) -> NDArray[np.float64]:
    """The position of `colour` on the line from `start` (0) to `end` (1)."""
    way = np.subtract(end, start, dtype=np.float64)
    return np.asarray(((colour - start) * way).sum(-1) / np.maximum((way * way).sum(-1), 1))
