"""A task: a photo, an instruction, and the checklist that a video of it must pass."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from PIL import Image
from pydantic import AliasChoices, Field

from labinstruct.schema import Record, Word
from labinstruct.video.pictures import read_photo


class Level(Word):
    L1 = "L1"
    L2 = "L2"


class Dimension(Word):
    SCENE_CONSISTENCY = "Scene Consistency"
    OBJECT_CONSISTENCY = "Object Consistency"
    ACTION_FIDELITY = "Action Fidelity"
    STATE_CORRECTNESS = "State Correctness"
    PHYSICAL_PLAUSIBILITY = "Physical Plausibility"
    VISUAL_SAFETY = "Visual Safety"


class Importance(Word):
    CRITICAL = "critical"
    STANDARD = "standard"
    SUPPLEMENTARY = "supplementary"


ItemId = Annotated[str, Field(min_length=1, validation_alias=AliasChoices("qa_id", "id"))]


class Item(Record):
    """One question of a checklist. It is worded so that `yes` is always the good answer."""

    qa_id: ItemId
    dimension: Dimension
    importance: Importance
    question: str = Field(min_length=1)


def refuse_repeats(qa_ids: Iterable[str]) -> None:
    if repeated := [qa_id for qa_id, n in Counter(map(str.casefold, qa_ids)).items() if n > 1]:
        raise ValueError(f"qa_id {', '.join(repeated)} is repeated. Each may appear once.")


@dataclass(frozen=True)
class Task:
    id: str
    level: Level
    instruction: str
    checklist: tuple[Item, ...]
    first_frame: Path
    """The path of the photo. The file may be missing, since the official release has none."""
    spec: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The whole spec file, including the keys that this package does not use."""
    chinese: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The questions in Chinese, by qa_id, for human raters."""
    is_rewritten: bool = field(default=False, compare=False, repr=False)
    """Whether `instruction` comes from `--instructions`, and not from the spec."""

    def photo(self) -> Image.Image:
        """The first frame, upright and in RGB, on white where it is transparent."""
        return read_photo(self.first_frame)
