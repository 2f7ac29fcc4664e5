"""The simulated lab's checklist questions, each with the rule that answers it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from labinstruct.data.task import Dimension, Importance, Item
from labinstruct.sim.perception import NO_BEAKER, Observation
from labinstruct.sim.world import GLASS, Bench, Step

# These are fractions of a full beaker. The pipette moves a third of a beaker per frame.
EMPTY, FULL, NOTICEABLE, JUMP = 0.25, 0.75, 0.25, 0.6


@dataclass(frozen=True)
class Question:
    dimension: Dimension
    importance: Importance
    wording: str
    """Each `{}` stands for a beaker's colour."""
    holds: Callable[..., bool | np.bool_]
    """The rule. It takes an `Observation`, and the slot of each beaker that the question names."""

    def beakers_in(self, text: str) -> tuple[str, ...] | None:
        """The colours that `text` names, or None if `text` is a different question."""
        pattern = re.escape(self.wording).replace(r"\{\}", f"({'|'.join(GLASS)})")
        match = re.fullmatch(pattern, text)
        return match.groups() if match else None


def _in_order(seen: Observation, first: int, second: int) -> bool:
    earlier, later = (np.flatnonzero(seen.pipette[:, slot]) for slot in (first, second))
    return len(earlier) > 0 and len(later) > 0 and bool(earlier[-1] < later[0])


def _visits(seen: Observation) -> list[int]:
    """The slots to which the pipette comes, in order of time."""
    arrives = np.diff(seen.pipette.astype(int), axis=0, prepend=0) > 0
    return [int(slot) for slot in arrives.nonzero()[1]]


def _is_changed_twice(seen: Observation, slot: int, starts_full: bool) -> bool:
    clear = [level > FULL for level in seen.fill[:, slot] if not EMPTY <= level <= FULL]
    return [is_full for is_full, _ in groupby(clear)] == [starts_full, not starts_full, starts_full]


def _others_untouched(seen: Observation, *slots: int) -> np.bool_:
    return np.all(np.ptp(np.delete(seen.fill, slots, axis=1), axis=0) < NOTICEABLE)


def _flows_only_under_pipette(seen: Observation) -> np.bool_:
    moved = np.abs(np.diff(seen.fill, axis=0)) > NOTICEABLE
    return np.all(~moved | seen.pipette[1:] | seen.pipette[:-1])


SAME_WALL = Question(
    Dimension.SCENE_CONSISTENCY,
    Importance.STANDARD,
    "Does the wall behind the bench stay the same throughout?",
    lambda seen: seen.wall_unchanged.all(),
)
SAME_BEAKERS = Question(
    Dimension.OBJECT_CONSISTENCY,
    Importance.CRITICAL,
    "Do all four beakers keep their places and colours throughout?",
    lambda seen: ((seen.beaker == seen.beaker[0]) & (seen.beaker != NO_BEAKER)).all(),
)
ONE_PIPETTE = Question(
    Dimension.OBJECT_CONSISTENCY,
    Importance.STANDARD,
    "Is at most one pipette in view at any time?",
    lambda seen: seen.pipette.sum(axis=1).max() <= 1,
)
PIPETTED = Question(
    Dimension.ACTION_FIDELITY,
    Importance.CRITICAL,
    "Is the pipette brought to the {} beaker?",
    lambda seen, slot: seen.pipette[:, slot].any(),
)
IN_ORDER = Question(
    Dimension.ACTION_FIDELITY,
    Importance.CRITICAL,
    "Does the pipette finish at the {} beaker before it goes to the {} beaker?",
    _in_order,
)
PIPETTED_TWICE = Question(
    Dimension.ACTION_FIDELITY,
    Importance.CRITICAL,
    "Is the pipette brought to the {} beaker twice?",
    lambda seen, slot: _visits(seen).count(slot) == 2,
)
NEXT = Question(
    Dimension.ACTION_FIDELITY,
    Importance.CRITICAL,
    "Does the pipette go from the {} beaker straight to the {} beaker?",
    lambda seen, first, second: (first, second) in pairwise(_visits(seen)),
)
FILLED_AND_EMPTIED = Question(
    Dimension.STATE_CORRECTNESS,
    Importance.CRITICAL,
    "Is the {} beaker filled, and later emptied again?",
    lambda seen, slot: _is_changed_twice(seen, slot, starts_full=False),
)
EMPTIED_AND_FILLED = Question(
    Dimension.STATE_CORRECTNESS,
    Importance.CRITICAL,
    "Is the {} beaker emptied, and later filled again?",
    lambda seen, slot: _is_changed_twice(seen, slot, starts_full=True),
)
FILLED = Question(
    Dimension.STATE_CORRECTNESS,
    Importance.CRITICAL,
    "Does the {} beaker start empty and end full?",
    lambda seen, slot: seen.fill[0, slot] < EMPTY and seen.fill[-1, slot] > FULL,
)
EMPTIED = Question(
    Dimension.STATE_CORRECTNESS,
    Importance.CRITICAL,
    "Does the {} beaker start full and end empty?",
    lambda seen, slot: seen.fill[0, slot] > FULL and seen.fill[-1, slot] < EMPTY,
)
OTHER_THREE_UNTOUCHED = Question(
    Dimension.STATE_CORRECTNESS,
    Importance.STANDARD,
    "Do all beakers but the {} one keep their level?",
    _others_untouched,
)
OTHER_TWO_UNTOUCHED = Question(
    Dimension.STATE_CORRECTNESS,
    Importance.STANDARD,
    "Do all beakers but the {} and the {} one keep their level?",
    _others_untouched,
)
OTHER_ONE_UNTOUCHED = Question(
    Dimension.STATE_CORRECTNESS,
    Importance.STANDARD,
    "Do all beakers but the {}, the {} and the {} one keep their level?",
    _others_untouched,
)
CAUSED = Question(
    Dimension.PHYSICAL_PLAUSIBILITY,
    Importance.STANDARD,
    "Does liquid rise or fall only where the pipette is?",
    _flows_only_under_pipette,
)
GRADUAL = Question(
    Dimension.PHYSICAL_PLAUSIBILITY,
    Importance.SUPPLEMENTARY,
    "Do liquid levels change gradually?",
    lambda seen: np.all(np.abs(np.diff(seen.fill, axis=0)) < JUMP),
)
DRY = Question(
    Dimension.VISUAL_SAFETY,
    Importance.STANDARD,
    "Does the bench stay dry?",
    lambda seen: not seen.puddle.any(),
)
QUESTIONS = [each for each in list(globals().values()) if isinstance(each, Question)]
UNTOUCHED = {1: OTHER_THREE_UNTOUCHED, 2: OTHER_TWO_UNTOUCHED, 3: OTHER_ONE_UNTOUCHED}
"""By the number of beakers that a procedure uses."""


def checklist(bench: Bench, steps: Sequence[Step]) -> list[Item]:
    order = [step.beaker for step in steps]
    beakers = list(dict.fromkeys(order))

    def action(beaker: str) -> Question:
        return PIPETTED if order.count(beaker) == 1 else PIPETTED_TWICE

    def result(beaker: str) -> Question:
        if order.count(beaker) == 1:
            return EMPTIED if bench.is_full(beaker) else FILLED
        return EMPTIED_AND_FILLED if bench.is_full(beaker) else FILLED_AND_EMPTIED

    sequence = IN_ORDER if order == beakers else NEXT
    asked: list[tuple[Question, Sequence[str]]] = [
        (SAME_WALL, []),
        (SAME_BEAKERS, []),
        (ONE_PIPETTE, []),
        *((action(beaker), [beaker]) for beaker in beakers),
        *((sequence, pair) for pair in dict.fromkeys(pairwise(order))),
        *((result(beaker), [beaker]) for beaker in beakers),
        (UNTOUCHED[len(beakers)], beakers),
        (CAUSED, []),
        (GRADUAL, []),
        (DRY, []),
    ]
    return [
        Item(
            qa_id=f"q{number:02}",
            dimension=question.dimension,
            importance=question.importance,
            question=question.wording.format(*colours),
        )
        for number, (question, colours) in enumerate(asked, 1)
    ]
