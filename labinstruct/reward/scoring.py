"""The paper's score of one video, and the reward that is built on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from labinstruct.data.task import Dimension as Dimension  # public through this package
from labinstruct.data.task import Importance as Importance
from labinstruct.reward.verdicts import Answer, Verdict

WEIGHTS = {Importance.CRITICAL: 1.0, Importance.STANDARD: 0.5, Importance.SUPPLEMENTARY: 0.25}
CORE_DIMENSIONS = (
    Dimension.OBJECT_CONSISTENCY,
    Dimension.ACTION_FIDELITY,
    Dimension.STATE_CORRECTNESS,
    Dimension.PHYSICAL_PLAUSIBILITY,
)


@dataclass(frozen=True)
class Score:
    """The paper's nine metrics for one video, each from 0 to 1."""

    object_consistency: float
    action_fidelity: float
    state_correctness: float
    physical_plausibility: float
    core: float
    completion: float
    scene_gate: float
    safety_gate: float
    overall: float


METRICS = tuple(metric.name for metric in fields(Score))


def score(answers: Sequence[Answer]) -> Score:
    """Compute the paper's metrics from the answers to one task's whole checklist."""
    objects, action, state, physics = (_dimension(answers, each) for each in CORE_DIMENSIONS)
    core = (objects * action * state * physics) ** (1 / 4)
    completion = max(0.0, 1 - sum(map(is_critical_miss, answers)) / 2)
    scene = _gate(answers, Dimension.SCENE_CONSISTENCY)
    safety = _gate(answers, Dimension.VISUAL_SAFETY)
    overall = core * completion * scene * safety
    return Score(objects, action, state, physics, core, completion, scene, safety, overall)


def reward(answers: Sequence[Answer], dense: float = 0.0) -> float:
    """Return Overall. If it is 0, return minus `dense` times the weighted share of missed items.

    The dense term is a penalty because Overall can be arbitrarily small: any bonus could rank a
    video whose Overall is 0 above one whose Overall is not.
    """
    overall = score(answers).overall
    if overall > 0:
        return overall
    penalty = dense * _weight(missed(answers)) / _weight(answers)
    return 0.0 - penalty  # `-penalty` would give -0.0 when `dense` is 0


def passed_share(answers: Sequence[Answer]) -> float:
    """Return the share of items with the verdict `yes`, weighted by importance, from 0 to 1."""
    passed = [answer for answer in answers if answer.verdict is Verdict.YES]
    return _weight(passed) / _weight(answers)


def merit(answers: Sequence[Answer]) -> tuple[float, float]:
    """Order videos by Overall. Many have 0, so the share of passed items breaks ties."""
    # Rounded, because equal scores may have been multiplied in different orders.
    return round(score(answers).overall, 9), passed_share(answers)


def missed(answers: Sequence[Answer]) -> list[Answer]:
    """An unjudgeable item counts as missed."""
    return [answer for answer in answers if answer.verdict is not Verdict.YES]


def is_critical_miss(answer: Answer) -> bool:
    return answer.item.importance is Importance.CRITICAL and answer.verdict is not Verdict.YES


def closes_gate(answer: Answer) -> bool:
    """Only `no` closes the scene or safety gate. An unjudgeable item leaves it open."""
    return answer.item.dimension not in CORE_DIMENSIONS and answer.verdict is Verdict.NO


def _dimension(answers: Sequence[Answer], dimension: Dimension) -> float:
    return 1 / (1 + _weight([a for a in missed(answers) if a.item.dimension is dimension]))


def _gate(answers: Sequence[Answer], dimension: Dimension) -> float:
    return float(not any(closes_gate(a) for a in answers if a.item.dimension is dimension))


def _weight(answers: Sequence[Answer]) -> float:
    return math.fsum(WEIGHTS[answer.item.importance] for answer in answers)
