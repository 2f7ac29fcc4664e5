"""The settings of `author`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from labinstruct.llm.credentials import DEFAULT_KEY_VARIABLE, KeyVariable
from labinstruct.llm.usage import Usage
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.schema import Settings
from labinstruct.tools.author.inputs import TaskInput
from labinstruct.tools.author.official_prompts import OfficialPrompts


class ImageSettings(Settings):
    model: str = Field(min_length=1)
    """The image model that draws the first frames of --benches: its name at `image.base_url`, or
    else the Hub id or folder of a diffusers text-to-image pipeline."""
    base_url: str | None = None
    """URL of an OpenAI-compatible images endpoint, such as https://api.openai.com/v1."""
    key_variable: KeyVariable = DEFAULT_KEY_VARIABLE
    """Name of the environment variable that holds that endpoint's API key."""
    price: float | None = Field(None, ge=0)
    """Price of one picture at that endpoint, in the currency of the other prices."""
    width: int = Field(1536, ge=16, le=4096)
    """Width of a picture in pixels."""
    height: int = Field(1024, ge=16, le=4096)
    """Height of a picture in pixels."""
    steps: int | None = Field(None, ge=1, le=1000)
    """Number of denoising steps of a diffusers pipeline. The default is the pipeline's."""
    guidance: float | None = Field(None, ge=0)
    """Guidance scale of a diffusers pipeline. The default is the pipeline's."""
    device: str | None = None
    """Device of a diffusers pipeline. The default is the first GPU, or else the CPU."""

    @model_validator(mode="after")
    def _keys_fit_the_kind_of_model(self) -> Self:
        keys = ("steps", "guidance", "device") if self.base_url else ("price", "key_variable")
        if unused := [key for key in keys if key in self.model_fields_set]:
            kind = "an endpoint" if self.base_url else "a diffusers pipeline"
            raise ValueError(f"image.{unused[0]} has no effect on {kind}. Remove it.")
        return self


class Endpoint(JudgeSettings):
    model: str = Field(min_length=1)
    """The vision-language model that drafts the tasks and judges their reference clips. Only rows
    that come with a checklist need none."""
    base_url: str = Field(min_length=1)
    """The URL of the OpenAI-compatible endpoint that serves the model."""
    image: ImageSettings | None = None

    @model_validator(mode="after")
    def _a_cost_includes_the_pictures(self) -> Self:
        if self.image and self.image.base_url:
            has_price = self.image.price is not None
            if has_price != (self.input_price is not None):
                raise ValueError(
                    "a cost needs input_price, output_price and image.price. Set all three."
                )
        return self

    def cost(self, usage: Usage) -> float | None:
        if (cost := super().cost(usage)) is None or not self.image:
            return cost
        return cost + usage.images * (self.image.price or 0)

    def describe(self, usage: Usage) -> str:
        pictures = f"{usage.images:,} pictures, " if usage.images else ""
        return pictures + super().describe(usage)


@dataclass(frozen=True)
class Options:
    out: Path
    model: Endpoint | None
    attempts: int
    proposals: int
    dev_share: float
    prompts: OfficialPrompts | None

    def proposals_for(self, task_input: TaskInput) -> int:
        """A task that came with its checklist has no list of objects to propose from."""
        return 0 if task_input.parent or task_input.checklist else self.proposals
