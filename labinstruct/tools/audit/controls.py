"""Negative controls: ways to corrupt a clip so that a reliable judge must lower its score."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

MIN_FRAMES = 4
SHUFFLES = 20
POSTER_STEP = 64  # four levels of each colour channel

Pixels: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True)
class Control:
    description: str
    corrupt: Callable[[Pixels, Pixels, Random], Pixels]
    """Takes the clip's frames [T, H, W, 3], and another task's frames of the same size."""


def _shuffled(own: Pixels, _: Pixels, random: Random) -> Pixels:
    """Use the most disordered of several shuffles, because a mild one may leave a clip correct."""
    orders = [[0, *random.sample(range(1, len(own)), len(own) - 1)] for _ in range(SHUFFLES)]
    return own[max(orders, key=lambda order: np.abs(np.diff(order)).sum())]


def _looped(own: Pixels, *_: object) -> Pixels:
    return own[np.arange(len(own)) % math.ceil(len(own) / 2)]


def _restyled(own: Pixels, *_: object) -> Pixels:
    """Keep the first frame, as a video model does. Posterising changes even a grey scene."""
    restyled = np.roll(own, 1, axis=-1) // POSTER_STEP * POSTER_STEP + POSTER_STEP // 2
    return np.concatenate([own[:1], restyled[1:]], dtype=np.uint8)


CONTROLS = {
    "frozen": Control("only the first frame", lambda own, *_: own[[0] * len(own)]),
    "reversed": Control("played backwards", lambda own, *_: own[::-1]),
    "shuffled": Control("frames out of order", _shuffled),
    "cut": Control("only the first third", lambda own, *_: own[: math.ceil(len(own) / 3)]),
    "scene_cut": Control(
        "the second half is from another clip",
        lambda own, other, _: np.concatenate([own[: len(own) // 2], other[len(other) // 2 :]]),
    ),
    "other_task": Control("another task's clip", lambda _, other, __: other),
    "looped": Control("the first half, played twice", _looped),
    "restyled": Control("other colours after the first frame", _restyled),
}
