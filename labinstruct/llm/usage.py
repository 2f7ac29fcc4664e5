"""Tokens and their price, and the limits that a user sets on both."""

import math
from dataclasses import astuple, dataclass
from operator import add
from typing import Self

from pydantic import Field, model_validator

from labinstruct.schema import Settings

# OpenAI's recent models and Qwen3-VL both spend a token on 32 x 32 pixels.
PATCH = 32
LOW_DETAIL_SIDE = 512
CHARACTERS_PER_TOKEN = 3.5
OUTPUT_TOKENS_PER_ITEM = 70


@dataclass(frozen=True)
class Usage:
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    estimated_requests: int = 0
    """Those whose tokens no server has counted."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, astuple(self), astuple(other)))

    def __mul__(self, times: int) -> "Usage":
        return Usage(*(count * times for count in astuple(self)))

    def at_least(self, other: "Usage") -> "Usage":
        return Usage(*map(max, astuple(self), astuple(other)))

    @property
    def per_request(self) -> "Usage":
        return Usage(*(math.ceil(count / max(1, self.requests)) for count in astuple(self)))

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


def estimate(
    text: str, output_tokens: int, frames: int, size: tuple[int, int], low_detail: bool
) -> Usage:
    """A model's hidden reasoning cannot be foreseen, and is left out."""
    scale = min(1, LOW_DETAIL_SIDE / max(size)) if low_detail else 1
    per_frame = math.prod(math.ceil(side * scale / PATCH) for side in size)
    return Usage(
        requests=1,
        input_tokens=frames * per_frame + math.ceil(len(text) / CHARACTERS_PER_TOKEN),
        output_tokens=output_tokens,
        estimated_requests=1,
    )


class Limits(Settings):
    requests_per_minute: float | None = Field(None, gt=0)
    """For the whole job. Requests are evenly spaced."""
    tokens_per_minute: float | None = Field(None, gt=0)
    """For the whole job."""
    input_price: float | None = Field(None, ge=0)
    """Per million input tokens, in any currency."""
    output_price: float | None = Field(None, ge=0)
    """Per million output tokens."""
    max_cost: float | None = Field(None, gt=0)
    """Stop before all work on this folder, reruns included, costs more. Needs both prices."""
    max_total_tokens: int | None = Field(None, gt=0)
    """The same cap, in tokens."""

    @model_validator(mode="after")
    def _a_cost_needs_both_prices(self) -> Self:
        prices = (self.input_price, self.output_price)
        if None in prices and (self.max_cost or prices != (None, None)):
            raise ValueError("a cost needs both input_price and output_price. Set them.")
        return self

    @property
    def is_capped(self) -> bool:
        return bool(self.max_cost or self.max_total_tokens)

    def cost(self, usage: Usage) -> float | None:
        if self.input_price is None or self.output_price is None:
            return None
        return (
            usage.input_tokens * self.input_price + usage.output_tokens * self.output_price
        ) / 1e6

    def exceeded_by(self, usage: Usage) -> str | None:
        """The cap that this much would break."""
        if self.max_cost and (self.cost(usage) or 0) > self.max_cost:
            return f"max_cost ({self.max_cost:g})"
        if self.max_total_tokens and usage.tokens > self.max_total_tokens:
            return f"max_total_tokens ({self.max_total_tokens:,})"
        return None

    def seconds_taken_by(self, usage: Usage) -> float:
        rates = ((usage.requests, self.requests_per_minute), (usage.tokens, self.tokens_per_minute))
        return max((60 * count / rate for count, rate in rates if rate), default=0)

    def to_record(self, usage: Usage) -> dict[str, float | None]:
        return {
            "requests": usage.requests,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cost": self.cost(usage),
        }

    def describe(self, usage: Usage) -> str:
        cost = self.cost(usage)
        return (
            f"{usage.requests:,} requests, {usage.input_tokens:,} input and "
            f"{usage.output_tokens:,} output tokens"
            + ("" if cost is None else f", costing {cost:,.2f}")
            + (" (estimated)" if usage.estimated_requests == usage.requests > 0 else "")
            + (" (partly estimated)" if 0 < usage.estimated_requests < usage.requests else "")
        )
