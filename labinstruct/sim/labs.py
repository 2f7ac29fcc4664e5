"""The two simulated labs. The easy one shows that training works, and the hard one compares
methods."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from pathlib import Path
from random import Random

from labinstruct.data.task import Level
from labinstruct.sim.demonstrations import FORGETFUL, SET_IN_BAD_WAYS, Worker
from labinstruct.sim.world import FRAMES_PER_STEP, GLASS


@dataclass(frozen=True)
class Effort:
    """The amount of pretraining."""

    clips: int = 6000
    vae_steps: int = 350
    text_steps: int = 0
    transformer_steps: int = 2200
    transformer_muon_rate: float = 0


@dataclass(frozen=True)
class Lab:
    name: str
    steps: Mapping[Level, int]
    """The number of steps in a procedure."""
    beakers: Callable[[int, str, Random], list[str]]
    """Chooses the beaker of each step, given the number of steps and the split."""
    worker: Worker
    """The base model learns this worker's mistakes."""
    effort: Effort
    layers: int
    sampling_steps: int
    guidance: float
    has_student: bool = False
    """Whether its demo goes on to train a student on the trained model's best videos."""

    @property
    def recipe(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.toml")

    @property
    def frames(self) -> dict[Level, int]:
        return {level: 1 + FRAMES_PER_STEP * steps for level, steps in self.steps.items()}

    @property
    def text_tokens(self) -> int:
        return 5 * self.steps[Level.L2]


def _distinct_beakers(steps: int, split: str, random: Random) -> list[str]:
    return random.sample(list(GLASS), steps)


def _held_out_order(steps: int, split: str, random: Random) -> list[str]:
    if steps == 1:
        return [random.choice(list(GLASS))]
    orders = _orders_that_return(steps)
    of_split = {"test": orders[:18], "dev": orders[18:28]}
    return list(random.choice(of_split.get(split, orders[28:])))


@cache
def _orders_that_return(steps: int) -> list[tuple[str, ...]]:
    """The orders that come back to a beaker, so that a step needs an earlier step's result."""
    orders = [
        order
        for order in product(GLASS, repeat=steps)
        if len(set(order)) < steps and all(one != other for one, other in pairwise(order))
    ]
    return Random(0).sample(orders, len(orders))


EASY = Lab(
    name="easy",
    steps={Level.L1: 1, Level.L2: 2},
    beakers=_distinct_beakers,
    worker=FORGETFUL,
    effort=Effort(),
    layers=2,
    sampling_steps=8,
    guidance=1.0,
)
HARD = Lab(
    name="hard",
    steps={Level.L1: 1, Level.L2: 4},
    beakers=_held_out_order,
    worker=SET_IN_BAD_WAYS,
    effort=Effort(text_steps=200, transformer_steps=1800, transformer_muon_rate=1e-2),
    layers=3,
    sampling_steps=12,
    guidance=2.0,
    has_student=True,
)
LABS = {lab.name: lab for lab in (EASY, HARD)}
