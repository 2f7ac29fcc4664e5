"""What a recipe knows of each objective. It is kept apart from their code, which needs torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from labinstruct.plugins import is_import_path
from labinstruct.schema import Settings

SFT_SCHEDULE_STEPS = 64
# The cuts that `author` proposes lie within this ratio of their level's length.
MAX_SPEED_RATIO = 2.5
ANY_SPEED_RATIO = 1e6


class GrpoSettings(Settings):
    """These keys apply when `train.objective` is `grpo`."""

    clip: float = Field(1e-4, gt=0)
    """The probability ratio is clipped to within this distance of 1. The ratio is a mean over
    latents, so this is far below PPO's 0.2."""
    kl: float = Field(0.01, ge=0)
    """Weight of the KL penalty towards the base model. With 0, the base model's pass is skipped."""
    ratio_tolerance: float = Field(1e-5, gt=0)
    """The run stops if the ratio is further than this from 1 before a step's first update."""


class NftSettings(Settings):
    """These keys apply when `train.objective` is `nft`."""

    beta: float = Field(1, gt=0, le=1)
    """DiffusionNFT's beta. The lower it is, the further the adapter may move from the one that
    sampled."""
    lag: float = Field(0, ge=0, lt=1)
    """EMA decay, per step, of the adapter that samples. With 0, the latest weights sample."""
    kl: float = Field(1e-4, ge=0)
    """Weight of the squared distance to the base model's velocity. With 0, the base model's pass
    is skipped."""


class ArtSettings(Settings):
    """These keys apply when `train.objective` is `art`."""

    distance: float = Field(1, gt=0)
    """Root-mean-square distance from a rollout's velocity to its target. The lower it is, the
    sooner the later updates of a step are pulled back towards the adapter that sampled."""
    kl: float = Field(0, ge=0)
    """Weight of the squared distance to the base model's velocity. With 0, the base model's pass
    is skipped."""


class SftSettings(Settings):
    """These keys apply when `train.objective` is `sft`."""

    noise_levels: int = Field(4, ge=1, le=SFT_SCHEDULE_STEPS)
    """Number of noise levels at which a step trains on each clip. They are spread evenly over the
    model's schedule, at other places in every step."""
    best_share: float = Field(0.5, gt=0, le=1)
    """With data.clips, this share of each level's tasks is kept: those with the best videos, and
    all that tie with them. A video whose Overall is 0 is never kept."""
    max_speed_ratio: float = Field(MAX_SPEED_RATIO, ge=1, le=ANY_SPEED_RATIO)
    """A whole clip is fitted to the video's frames. One that is over this many times as long as the
    video, or as short, is left out. The results record any clip that a higher value lets in."""


@dataclass(frozen=True)
class ObjectiveEntry:
    import_path: str
    settings: type[Settings]
    """The keys of its table in a recipe."""
    is_supervised: bool = False
    """It learns from reference clips, and samples no rollouts."""


# The name is the value of train.objective, and that of the objective's table in a recipe.
OBJECTIVES = {
    "grpo": ObjectiveEntry("labinstruct.train.objectives.grpo:Grpo", GrpoSettings),
    "nft": ObjectiveEntry("labinstruct.train.objectives.nft:Nft", NftSettings),
    "art": ObjectiveEntry("labinstruct.train.objectives.art:Art", ArtSettings),
    "sft": ObjectiveEntry("labinstruct.train.objectives.sft:Sft", SftSettings, is_supervised=True),
}


def _built_in_or_own(name: Any) -> Any:
    if not (isinstance(name, str) and (name in OBJECTIVES or is_import_path(name))):
        raise ValueError(
            f"train.objective is {name!r}. Choose {', '.join(OBJECTIVES)}, or your own class as "
            "file.py:Name or package.module:Name."
        )
    return name


if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Annotated[Literal[tuple(OBJECTIVES)] | str, BeforeValidator(_built_in_or_own)]
