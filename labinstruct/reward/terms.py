"""The training reward: a weighted sum of terms, each built in or a user's own function."""

import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import Field, field_validator, model_validator

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.plugins import code_fingerprint, is_import_path, load_object
from labinstruct.reward import scoring
from labinstruct.reward.verdicts import Answer, Failure
from labinstruct.schema import Settings, fold

logger = logging.getLogger(__name__)

MAX_TERMS = 64

Pixels: TypeAlias = NDArray[np.uint8]
"""A video in RGB, [frames, height, width, 3]."""
TermFunction: TypeAlias = Callable[[Task, Pixels, Sequence[Answer]], float]


def motion(task: Task, video: Pixels, answers: Sequence[Answer]) -> float:
    """Return the mean absolute difference of consecutive frames, from 0 to 1."""
    if len(video) < 2:
        return 0.0
    return fmean(_distance(frame, following) for frame, following in pairwise(video))


def first_frame_similarity(task: Task, video: Pixels, answers: Sequence[Answer]) -> float:
    """Return 1 minus the mean absolute difference between the frames and the task's photo."""
    _, height, width, _ = video.shape
    photo = np.asarray(ImageOps.fit(task.photo(), (width, height), Image.Resampling.LANCZOS))
    return 1 - fmean(_distance(frame, photo) for frame in video)


def _distance(first: Pixels, second: Pixels) -> float:
    return float(np.abs(first.astype(np.int16) - second).mean()) / 255


def _metric(name: str, answers: Sequence[Answer]) -> float:
    return float(getattr(scoring.score(answers), name))


OF_VERDICTS: dict[str, Callable[[Sequence[Answer]], float]] = {
    **{name: partial(_metric, name) for name in scoring.METRICS},
    "passed_share": scoring.passed_share,
}
OF_PIXELS: dict[str, TermFunction] = {
    "motion": motion,
    "first_frame_similarity": first_frame_similarity,
}


class TermSettings(Settings):
    """Each of these tables adds one term to the reward."""

    function: str
    """The name of a built-in term, or your own function as file.py:name or package.module:name."""
    weight: float = 1
    """The term is multiplied by this weight, which may be negative. With 0, it is only logged."""

    @field_validator("function")
    @classmethod
    def _is_built_in_or_an_import_path(cls, function: str) -> str:
        if is_import_path(function):
            return function
        if fold(function) not in OF_VERDICTS | OF_PIXELS:
            raise ValueError(
                f"{function!r} is not a built-in term. Use one of "
                f"{', '.join(OF_VERDICTS | OF_PIXELS)}, or name your own as file.py:function."
            )
        return fold(function)

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2].strip()


class RewardSettings(Settings):
    """The reward is a weighted sum of terms. Evaluation always uses the paper's score instead."""

    overall: float = Field(1, ge=0)
    """Weight of the paper's Overall score, which is from 0 to 1. With 0, it is left out."""
    dense: float = Field(0, ge=0, le=1)
    """Where Overall is 0, its term becomes minus this value times the missed share of the
    checklist. That ranks the videos that would otherwise tie."""
    terms: tuple[TermSettings, ...] = Field((), max_length=MAX_TERMS)
    """Further terms. As a flag, write them as FUNCTION=WEIGHT, separated by commas."""
    max_failure_share: float = Field(0.25, ge=0, lt=1)
    """The run stops if more than this share of a step's or an evaluation's videos get no score."""
    shuffle: bool = False
    """Shuffle the rewards within each group. This is a control experiment that should gain
    nothing."""

    @model_validator(mode="after")
    def _terms_are_distinct_and_one_counts(self) -> Self:
        names = Counter(term.name for term in self.all_terms)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(
                f"reward has two terms named {repeated[0]}, and a term is logged under its name. "
                "Remove or rename one. The weight of Overall is the key reward.overall."
            )
        if not any(term.weight for term in self.all_terms):
            raise ValueError(
                "reward.overall is 0, and no other term has a weight, so nothing would be learnt. "
                "Add a [[reward.terms]] table."
            )
        return self

    @property
    def all_terms(self) -> list[TermSettings]:
        if not self.overall:
            return list(self.terms)
        return [TermSettings(function="overall", weight=self.overall), *self.terms]


@dataclass(frozen=True)
class Reward:
    total: float
    terms: dict[str, float]
    """Each term's value before weighting, by name."""
    refusal: str | None = None
    """Why the video was refused for its content, if it has its group's lowest reward for that."""


def refusals_last(group: Sequence[Reward | Failure]) -> list[Reward | Failure]:
    """Give a refused video its group's lowest reward. Left out, it would escape its penalty."""
    known = [reward for reward in group if isinstance(reward, Reward)]
    lowest = min(known, key=lambda reward: reward.total, default=None)
    return [
        replace(lowest, refusal=each.reason)
        if lowest and isinstance(each, Failure) and each.is_refusal
        else each
        for each in group
    ]


class RewardFunction:
    def __init__(self, settings: RewardSettings) -> None:
        """Import the user's functions, so that a wrong path is found before any weights load."""
        self.settings = settings
        self.weights = {term.name: term.weight for term in settings.all_terms}
        self._of_verdicts: dict[str, Callable[[Sequence[Answer]], float]] = {}
        self._of_pixels: dict[str, TermFunction] = {}
        self.code: dict[str, str] = {}
        """The fingerprints of the user's functions, by name."""
        for term in settings.all_terms:
            if term.function == "overall":
                self._of_verdicts[term.name] = partial(scoring.reward, dense=settings.dense)
            elif term.function in OF_VERDICTS:
                self._of_verdicts[term.name] = OF_VERDICTS[term.function]
            elif term.function in OF_PIXELS:
                self._of_pixels[term.name] = OF_PIXELS[term.function]
            else:
                self._of_pixels[term.name] = _load_function(term.function)
                self.code[term.name] = code_fingerprint(term.function, "reward.terms")

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process imports the user's functions by itself."""
        return RewardFunction, (self.settings,)

    def __call__(
        self, task: Task, read_video: Callable[[], Pixels], answers: Sequence[Answer]
    ) -> Reward | Failure:
        """The video is read only if a term needs it. A term that fails is never counted as 0."""
        values = {name: term(answers) for name, term in self._of_verdicts.items()}
        if self._of_pixels:
            video = read_video()
            video.flags.writeable = False  # so that no term changes what the next one sees
            for name, function in self._of_pixels.items():
                value = _call(name, function, task, video, answers)
                if isinstance(value, Failure):
                    return value
                values[name] = value
        return Reward(math.fsum(self.weights[name] * values[name] for name in values), values)


def _call(
    name: str, function: TermFunction, task: Task, video: Pixels, answers: Sequence[Answer]
) -> float | Failure:
    try:
        value = function(task, video, list(answers))
    except Exception as error:  # a user's function may raise anything
        logger.debug(f"The reward term {name} failed on {task.id}.", exc_info=True)
        return Failure.of(f"the reward term {name} raised {type(error).__name__}: {error}")
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, RuntimeError):  # it is not one number
        pass
    return Failure.of(f"the reward term {name} returned {value!r}, which is not a finite number")


def _load_function(path: str) -> Any:
    function = load_object(path, "reward.terms")
    try:
        inspect.signature(function).bind("task", "video", "answers")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"reward.terms has {path!r}, which cannot be called as function(task, video, "
            f"answers): {error}. Give it those three parameters."
        ) from None
    return function
