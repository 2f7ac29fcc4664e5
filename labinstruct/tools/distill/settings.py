"""The settings of `distill`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from labinstruct.reward.judges.local import DEFAULT_MODEL
from labinstruct.schema import Settings


class DistillSettings(Settings):
    model: str = Field(DEFAULT_MODEL, min_length=1)
    """The vision-language model to fine-tune: a Hugging Face Hub id or a local folder."""
    limit: int | None = Field(None, ge=2)
    """Maximum number of teacher-labelled rollouts to use. A fifth of them are kept for testing."""
    epochs: int = Field(1, ge=1, le=100)
    """Number of passes over the training videos."""
    batch_size: int = Field(4, ge=1, le=1024)
    """Number of videos per optimizer update."""
    micro_batch_size: int = Field(1, ge=1)
    """Number of videos that pass through the model together. It must divide the batch size."""
    learning_rate: float = Field(2e-4, gt=0)
    """Peak AdamW learning rate. It rises for 5 % of the updates, and then decays to 0."""
    tune: Literal["language", "connector", "all"] = "connector"
    """What is trained. With language, a LoRA adapter on the language model. With connector, the
    adapter also covers the layers that join the vision encoder to it. With all, every weight is
    trained, and there is no adapter."""
    balance: float = Field(0.5, ge=0, le=1)
    """How much more a question's rare answers weigh in the loss. At 0, all answers weigh the same.
    At 1, its yes answers together weigh as much as its no answers."""
    rank: int = Field(16, ge=1, le=1024)
    """Rank of the LoRA adapter."""
    seed: int = 0
    """Random seed for the choice of videos, their order, and the adapter's initial weights."""

    @model_validator(mode="after")
    def _micro_batches_fill_a_batch(self) -> Self:
        if self.batch_size % self.micro_batch_size:
            raise ValueError(
                f"--batch-size is {self.batch_size}, and --micro-batch-size "
                f"{self.micro_batch_size} does not divide it. Change one of them."
            )
        return self
