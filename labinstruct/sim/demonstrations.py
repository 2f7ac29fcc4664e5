"""The base model's training data: videos that look plausible, but mostly contain a mistake."""

from dataclasses import replace
from enum import Enum, auto
from random import Random

from labinstruct.sim.world import GLASS, Step


class Fault(Enum):
    NONE = auto()
    OMITTED = auto()
    WRONG_BEAKER = auto()
    MISORDERED = auto()
    NO_RESULT = auto()
    NO_PIPETTE = auto()
    SPILL = auto()
    VANISHED = auto()


# One fault is more common than the correct action. Otherwise the base model's most likely video
# would already be correct, and training would only have to make the model less random.
PERCENT = {
    Fault.NONE: 22,
    Fault.OMITTED: 56,
    Fault.WRONG_BEAKER: 4,
    Fault.MISORDERED: 4,
    Fault.NO_RESULT: 4,
    Fault.NO_PIPETTE: 4,
    Fault.SPILL: 3,
    Fault.VANISHED: 3,
}


def add_fault(steps: list[Step], fault: Fault, random: Random) -> list[Step]:
    """Add a fault to the steps. MISORDERED does not change a procedure of one step."""
    *before, last = steps
    match fault:
        case Fault.MISORDERED:
            return steps[::-1]
        case Fault.OMITTED:
            last = replace(last, pipette=False, result=False)
        case Fault.WRONG_BEAKER:
            last = Step(random.choice([c for c in GLASS if all(c != s.beaker for s in steps)]))
        case Fault.NO_RESULT:
            last = replace(last, result=False)
        case Fault.NO_PIPETTE:
            last = replace(last, pipette=False)
        case Fault.SPILL:
            last = replace(last, spill=True)
        case Fault.VANISHED:
            last = replace(last, vanish=True)
    return [*before, last]


def demonstrate(steps: list[Step], random: Random) -> list[Step]:
    """Add a random fault, or none, with the probabilities in PERCENT."""
    [fault] = random.choices(list(PERCENT), list(PERCENT.values()))
    return add_fault(steps, fault, random)
