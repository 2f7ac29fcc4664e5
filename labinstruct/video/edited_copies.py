"""Detect a picture that is a cropped, mirrored, letterboxed or recoloured copy of another.

Local features propose a few candidates and align each with the picture. That alone proves little,
because two photos of one bench, or with one logo, align too. So the aligned pictures must also
agree everywhere, apart from a change of colours. docs/measurements.md has the error rates.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import combinations_with_replacement

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from labinstruct.video.features import MINIATURE_SIDE, Features

Floats = NDArray[np.floating]
# The part that two pictures share, as [[left, top], [right, bottom]] in fractions of each.
Boxes = tuple[Floats, Floats]
Options = dict[str, bool | int | float | str]

# The search. A SIFT descriptor has a length of 512.
SEARCHED_KEYPOINTS = 48
NEIGHBOURS = 4
MAX_DESCRIPTOR_DISTANCE = 230
MAX_CANDIDATES = 2
KD_TREES: Options = {"algorithm": 1, "trees": 2}
SEARCH_EFFORT: Options = {"checks": 16}
SKETCH_SIDE = 24

# The alignment. Distances are fractions of a side.
MIN_MATCHES = 5
MAX_DISTANCE_RATIO = 0.8
MAX_POSITION_ERROR = 0.015
RANSAC_ITERATIONS = 200

# The comparison. A crop of 15 % on each side leaves 49 % of the area.
MIN_OVERLAP_OF_COPY, MIN_OVERLAP_OF_VIEW = 0.4, 0.2
MIN_CORRELATION = 0.7
CELLS = 32
# On a scale of 0 to 255. The tolerance grows with the contrast, which recolouring may change.
MIN_TOLERANCE, TOLERANCE_PER_CONTRAST = 4, 0.27
# The terms of a grey picture repeat each other, and would leave the regression without a solution.
RIDGE = 1e-6
WHOLE = np.array([[0.0, 0.0], [1.0, 1.0]])
LUMA = np.array([0.299, 0.587, 0.114])


class Likeness(Enum):
    COPY = auto()
    SAME_VIEW = auto()
    """The pictures align, but differ in some place or share only a small part."""
    NONE = auto()


class FeatureIndex:
    """Pictures that can be searched for the original of an edited copy."""

    def __init__(self, pictures: Sequence[Features]) -> None:
        self._views = [view for picture in pictures for view in (picture, picture.mirrored())]
        counts = [len(view.descriptors) for view in self._views]
        self._view_of_descriptor = np.repeat(np.arange(len(counts)), counts)
        self._sketches = np.array(
            [_sketch(view, WHOLE, (SKETCH_SIDE,) * 2) for view in self._views]
        )
        self._trees: cv2.flann.Index | None = None
        if sum(counts) >= MIN_MATCHES:
            descriptors = np.concatenate([view.descriptors for view in self._views], dtype="f4")
            cv2.setRNGSeed(0)  # the trees are random, and every process must find the same leaks
            self._trees = cv2.flann.Index(descriptors, KD_TREES)

    def find(self, picture: Features) -> tuple[list[int], list[int]]:
        """The indices of its originals, and of the other pictures that show much the same view."""
        found: dict[Likeness, set[int]] = {likeness: set() for likeness in Likeness}
        for view in self._candidates(picture):
            boxes = _shared_boxes(picture, self._views[view])
            likeness = _compare(picture, self._views[view], boxes)
            found[likeness].add(view // 2)
            # The frames of a fixed camera have nearly the same features, and all align alike.
            if boxes and likeness is Likeness.SAME_VIEW:
                closest = self._closest_in_place(picture, boxes)
                if closest != view:
                    found[_compare(picture, self._views[closest], boxes)].add(closest // 2)
        originals = found[Likeness.COPY]
        return sorted(originals), sorted(found[Likeness.SAME_VIEW] - originals)

    def _candidates(self, picture: Features) -> list[int]:
        if self._trees is None or len(picture.descriptors) < MIN_MATCHES:
            return []
        queries = picture.descriptors[:SEARCHED_KEYPOINTS].astype(np.float32)
        nearest, squares = self._trees.knnSearch(queries, NEIGHBOURS, params=SEARCH_EFFORT)
        distances = np.sqrt(squares)
        is_near = distances < MAX_DESCRIPTOR_DISTANCE
        views = self._view_of_descriptor[nearest[is_near].astype(int)]
        # A match counts by its lead over the last neighbour. What many pictures share, such as a
        # logo or the background of a fixed camera, then does not decide the order.
        scores = np.bincount(views, (distances[:, -1:] - distances)[is_near])
        matched = np.flatnonzero(np.bincount(views) >= MIN_MATCHES)
        best = matched[np.argsort(-scores[matched], kind="stable")]
        return [int(view) for view in best[:MAX_CANDIDATES]]

    def _closest_in_place(self, picture: Features, boxes: Boxes) -> int:
        """The view whose content in the second box correlates best with `picture` in the first."""
        ours, theirs = boxes[0], boxes[1] * SKETCH_SIDE
        cells = np.array([np.ceil(theirs[0]), np.floor(theirs[1])], int)
        (left, top), (right, bottom) = cells
        box = ours[0] + (cells - theirs[0]) / (theirs[1] - theirs[0]) * (ours[1] - ours[0])
        wanted = _sketch(picture, box.clip(0, 1), (right - left, bottom - top)).ravel()
        parts = self._sketches[:, top:bottom, left:right].reshape(len(self._views), -1)
        parts = parts - parts.mean(1, keepdims=True)
        lengths = np.sqrt(np.einsum("ij,ij->i", parts, parts))
        return int(np.argmax(parts @ (wanted - wanted.mean()) / np.maximum(lengths, 1)))


def _compare(first: Features, second: Features, boxes: Boxes | None) -> Likeness:
    if boxes is None:
        return Likeness.NONE
    overlap = min(np.prod(box[1] - box[0]) for box in boxes)
    if overlap < MIN_OVERLAP_OF_VIEW:
        return Likeness.NONE
    ours, theirs = _cells(first, boxes[0]), _cells(second, boxes[1])
    if _correlation(ours @ LUMA, theirs @ LUMA) < MIN_CORRELATION:
        return Likeness.NONE
    # In one direction alone, a new object could pass for a recolouring of the bench behind it.
    if overlap >= MIN_OVERLAP_OF_COPY and _explains(ours, theirs) and _explains(theirs, ours):
        return Likeness.COPY
    return Likeness.SAME_VIEW


def _matched_positions(first: Features, second: Features) -> tuple[Floats, Floats]:
    """The keypoints that pass Lowe's ratio test, and their nearest keypoints in `second`."""
    ours, theirs = (each.descriptors.astype(np.float32) for each in (first, second))
    squares = (ours**2).sum(1)[:, None] + (theirs**2).sum(1) - 2 * ours @ theirs.T
    best, runner_up = np.partition(squares, 1)[:, :2].T
    passed = best < MAX_DISTANCE_RATIO**2 * runner_up
    return first.positions[passed], second.positions[squares.argmin(1)[passed]]


def _shared_boxes(first: Features, second: Features) -> Boxes | None:
    """Align two pictures by their keypoints, if enough of them agree on one alignment."""
    if len(second.positions) < MIN_MATCHES:
        return None
    ours, theirs = _matched_positions(first, second)
    if len(ours) < MIN_MATCHES:
        return None
    _, inliers = cv2.estimateAffine2D(
        ours, theirs, ransacReprojThreshold=MAX_POSITION_ERROR, maxIters=RANSAC_ITERATIONS
    )
    if inliers is None or inliers.sum() < MIN_MATCHES:
        return None
    ours, theirs = (each[inliers.ravel() > 0].astype(float) for each in (ours, theirs))
    # Cropping and resizing only scale and shift each axis, so no rotation or shear is fitted.
    our_spread, their_spread = ours.std(0), theirs.std(0)
    if min(*our_spread, *their_spread) < MAX_POSITION_ERROR:
        return None
    scale = their_spread / our_spread
    shift = theirs.mean(0) - scale * ours.mean(0)
    return np.clip((WHOLE - shift) / scale, 0, 1), np.clip(WHOLE * scale + shift, 0, 1)


def _resampled(picture: Features, box: Floats, size: tuple[int, int]) -> Floats:
    left, top, right, bottom = (box.ravel() * MINIATURE_SIDE).tolist()
    part = picture.miniature.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))
    return np.asarray(part, float)


def _sketch(picture: Features, box: Floats, size: tuple[int, int]) -> NDArray[np.float32]:
    return np.asarray(_resampled(picture, box, size) @ LUMA, np.float32)


def _cells(picture: Features, box: Floats) -> Floats:
    """[rows, columns, 3]: the colours in a box, without the outer cells, which blur across it."""
    return _resampled(picture, box, (CELLS, CELLS))[1:-1, 1:-1]


def _correlation(first: Floats, second: Floats) -> float:
    first, second = (first - first.mean()).ravel(), (second - second.mean()).ravel()
    lengths = np.sqrt((first @ first) * (second @ second))
    return float(first @ second / lengths) if lengths else 0


def _explains(source: Floats, target: Floats) -> bool:
    """Whether one mapping of the colours of `source` gives the brightness of every target cell."""
    brightness = (target @ LUMA).ravel()
    terms = _regression_terms(source / 255)
    weights = np.linalg.solve(terms @ terms.T + RIDGE * np.eye(len(terms)), terms @ brightness)
    tolerance = MIN_TOLERANCE + TOLERANCE_PER_CONTRAST * brightness.std()
    return bool(np.abs(weights @ terms - brightness).max() <= tolerance)


def _regression_terms(cells: Floats) -> Floats:
    """[terms, cells]: what a recolouring and a slight misalignment can be composed of."""
    channels = cells.transpose(2, 0, 1).copy()
    grey = cells @ LUMA
    tone_curve = [np.ones_like(grey), grey * grey * grey]
    colour_mix = [*channels, *(a * b for a, b in combinations_with_replacement(channels, 2))]
    hue = [channels.max(0), channels.min(0)]
    (down, across), (row, column) = np.gradient(grey), np.indices(grey.shape)
    shift_and_scale = [down, across, down * row, across * column]
    return np.reshape([*tone_curve, *colour_mix, *hue, *shift_and_scale], (-1, grey.size))
