"""The settings of `distill`."""

from pydantic import Field

from labinstruct.reward.judges.local import DEFAULT_MODEL
from labinstruct.schema import Settings


class DistillSettings(Settings):
    model: str = Field(DEFAULT_MODEL, min_length=1)
    """The vision-language model to fine-tune: a Hugging Face Hub id or a local folder."""
    limit: int | None = Field(None, ge=2)
    """Maximum number of teacher-labelled videos to use. A fifth of them are kept for testing."""
    epochs: int = Field(1, ge=1, le=100)
    """Number of passes over the training videos."""
    batch_size: int = Field(4, ge=1, le=1024)
    """Number of videos per optimizer update. They pass through the model one at a time."""
    learning_rate: float = Field(2e-4, gt=0)
    """Initial AdamW learning rate. It decays to 0 during training."""
    rank: int = Field(16, ge=1, le=1024)
    """Rank of the LoRA adapter on the language model. The vision encoder stays frozen."""
    seed: int = 0
    """Random seed for the choice of videos, their order, and the adapter's initial weights."""
