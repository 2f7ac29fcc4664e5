"""Pack a video and all its questions into one training sequence.

The attention mask hides the questions from each other. So the model answers each question exactly
as the local judge would, but processes the frames only once.
"""

from collections.abc import Sequence
from typing import Any

import torch

from labinstruct.reward.judges.vlm import VisionLanguageModel

# Model types that have ordinary causal attention, and whose position ids `_positions` can compute.
# Tests compare each with the local judge. Other models are trained with one question per sequence.
PACKABLE = ("idefics3", "qwen3_vl")
IGNORE_INDEX = -100


def can_pack(vlm: VisionLanguageModel) -> bool:
    return vlm.model.config.model_type in PACKABLE


def pack(
    vlm: VisionLanguageModel,
    shared: dict[str, Any],
    endings: Sequence[list[int]],
    words: Sequence[str],
) -> dict[str, Any]:
    """Build the inputs and labels of one sequence. Only the answer words have a loss.

    `shared` (the prefix, with the frames) and `endings` (one per question) come from `vlm.prompts`.
    `words` holds the correct answer to each question.
    """
    prefix_length = shared["input_ids"].shape[1]
    parts = [[*ending, vlm.reply_token(word)] for ending, word in zip(endings, words, strict=True)]
    tail = torch.tensor([[token for part in parts for token in part]])
    fillers = {"input_ids": tail, "attention_mask": torch.ones_like(tail)}
    inputs = {
        name: torch.cat([tensor.cpu(), fillers.get(name, torch.zeros_like(tail))], dim=1)
        if tensor.shape == (1, prefix_length)
        else tensor.cpu()
        for name, tensor in shared.items()
    }
    lengths = torch.tensor([prefix_length, *map(len, parts)])
    ends = lengths.cumsum(0)[1:] - 1
    inputs["labels"] = torch.full_like(inputs["input_ids"], IGNORE_INDEX)
    inputs["labels"][0, ends] = inputs["input_ids"][0, ends]
    if len(parts) == 1:
        return inputs

    part_of = torch.repeat_interleave(lengths)
    visible = (part_of[:, None] == part_of) | (part_of == 0)
    # The positions of every question continue from the end of the shared prefix.
    skipped = torch.cat([torch.tensor([0, 0]), lengths[1:-1].cumsum(0)])[part_of]
    positions = _positions(vlm, inputs) - skipped
    return inputs | {"attention_mask": visible.tril()[None, None], "position_ids": positions}


def _positions(vlm: VisionLanguageModel, inputs: dict[str, Any]) -> torch.Tensor:
    """Return the position ids. Qwen numbers an image's tokens by row and column."""
    if numbering := getattr(vlm.model.model, "get_rope_index", None):
        positions: torch.Tensor = numbering(**inputs)[0]
        return positions
    return torch.arange(inputs["input_ids"].shape[1])[None]
