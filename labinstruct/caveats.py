"""What a reader must know before quoting a result. Code reads its kind, and people its text."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from labinstruct.schema import Record


class CaveatKind(StrEnum):
    CONTAMINATED = "contaminated"
    LABEL = "label"
    OVERRULED = "overruled"
    SIMULATED = "simulated"
    ALARM = "alarm"
    CHOSEN_BY_TEST = "chosen_by_test"
    NOT_LEARNING = "not_learning"
    BEST_OF = "best_of"
    OTHER_INSTRUCTIONS = "other_instructions"
    NOT_CHOSEN_BY_DEV = "not_chosen_by_dev"
    SYNTHETIC = "synthetic"
    TRAINED_ON_SYNTHETIC = "trained_on_synthetic"
    OTHER = "other"


class Caveat(Record):
    kind: CaveatKind = CaveatKind.OTHER
    text: str


CONTAMINATED = Caveat(
    kind=CaveatKind.CONTAMINATED,
    text="Contaminated: this model was trained on held-out tasks, or on their videos or pictures. "
    "Its scores do not measure new tasks.",
)
CHOSEN_BY_TEST = Caveat(
    kind=CaveatKind.CHOSEN_BY_TEST,
    text="Test chose the checkpoint: the run's dev set overlaps its test set, so the test scores "
    "are optimistic.",
)
NOT_CHOSEN_BY_DEV = Caveat(
    kind=CaveatKind.NOT_CHOSEN_BY_DEV,
    text="Dev did not choose this checkpoint: its round was named at the export. If test scores "
    "guided that choice, they are optimistic.",
)
OTHER_INSTRUCTIONS = Caveat(
    kind=CaveatKind.OTHER_INSTRUCTIONS,
    text="The model was given instructions from a file, and not the tasks' own.",
)
SYNTHETIC = Caveat(
    kind=CaveatKind.SYNTHETIC,
    text="Synthetic tasks: these scores include tasks whose first frame an image model drew.",
)
TRAINED_ON_SYNTHETIC = Caveat(
    kind=CaveatKind.TRAINED_ON_SYNTHETIC,
    text="Synthetic training data: the run's training tasks include some whose first frame an "
    "image model drew.",
)


def label(text: str) -> Caveat:
    """A few words about the system, such as "4 steps", which stand beside a result's name."""
    return Caveat(kind=CaveatKind.LABEL, text=text)


def overruled(text: str) -> Caveat:
    """Record that a flag or key lifted a refusal, or that a run began before its rule."""
    return Caveat(kind=CaveatKind.OVERRULED, text=text)


def is_contaminated(caveats: Iterable[Caveat]) -> bool:
    return any(caveat.kind is CaveatKind.CONTAMINATED for caveat in caveats)


def texts(caveats: Iterable[Caveat]) -> list[str]:
    return list(dict.fromkeys(caveat.text for caveat in caveats))


def printed(caveats: Sequence[Caveat]) -> list[str]:
    """Like `texts`, for where there is no name for the labels to stand beside."""
    labels = texts(caveat for caveat in caveats if caveat.kind is CaveatKind.LABEL)
    others = texts(caveat for caveat in caveats if caveat.kind is not CaveatKind.LABEL)
    return [f"Settings: {', '.join(labels)}.", *others] if labels else others
