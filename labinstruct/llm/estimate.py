"""What a request to a judge will use, before any server has counted it."""

import math

from labinstruct.llm.usage import Usage

# OpenAI's recent models and Qwen3-VL both spend a token on 32 x 32 pixels.
PATCH = 32
LOW_DETAIL_SIDE = 512
CHARACTERS_PER_TOKEN = 3.5
OUTPUT_TOKENS_PER_ITEM = 70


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
