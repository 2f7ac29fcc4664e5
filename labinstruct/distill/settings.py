"""How a judge is fine-tuned."""

from pydantic import Field

from labinstruct.reward.judges.local import DEFAULT_MODEL
from labinstruct.schema import Settings


class DistillSettings(Settings):
    model: str = Field(DEFAULT_MODEL, min_length=1)
    """The vision-language model to fine-tune: a Hub id or a folder."""
    limit: int | None = Field(None, ge=2)
    """Use at most this many of the teacher's videos, a fifth of them to test on."""
    epochs: int = Field(1, ge=1, le=100)
    """Passes through the training videos."""
    batch_size: int = Field(4, ge=1, le=1024)
    """Videos to an update. They pass through the model one at a time."""
    learning_rate: float = Field(2e-4, gt=0)
    """AdamW's, falling to 0."""
    rank: int = Field(16, ge=1, le=1024)
    """Of the adapter on the language model. The vision encoder stays frozen."""
    seed: int = 0
    """Of the choice of videos, their order and the adapter's start."""
