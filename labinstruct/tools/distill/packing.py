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
    replies = {word: vlm.reply_token(word) for word in set(words)}
    parts = [[*ending, replies[word]] for ending, word in zip(endings, words, strict=True)]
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
    if not can_pack(vlm):
        return inputs

    part_of = torch.repeat_interleave(lengths)
    visible = (part_of[:, None] == part_of) | (part_of == 0)
    # The positions of every question continue from the end of the shared prefix.
    skipped = torch.cat([torch.tensor([0, 0]), lengths[1:-1].cumsum(0)])[part_of]
    positions = _positions(vlm, inputs) - skipped
    return inputs | {"attention_mask": visible.tril()[None, None], "position_ids": positions}


def batch_of(sequences: Sequence[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Join packed sequences, and pad them on the right. SmolVLM skips an image of only zeros."""
    if len(sequences) == 1:
        return dict(sequences[0])
    batch = {}
    for name in sequences[0]:
        tensors = [sequence[name] for sequence in sequences]
        axis = -2 if name == "position_ids" else 0  # Qwen's have an axis before the batch
        batch[name] = _concatenate(tensors, axis, IGNORE_INDEX if name == "labels" else 0)
    # A token that attends to nothing is NaN in some attention kernels.
    batch["attention_mask"] |= torch.eye(batch["input_ids"].shape[1], dtype=torch.bool)
    return batch


def _concatenate(tensors: Sequence[torch.Tensor], axis: int, filler: int) -> torch.Tensor:
    """Concatenate along one axis, and pad the others to the largest size."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        missing = [size - own for size, own in zip(largest, tensor.shape, strict=True)]
        missing[axis] = 0
        sides = [side for count in reversed(missing) for side in (0, count)]
        padded.append(torch.nn.functional.pad(tensor, sides, value=filler))
    return torch.cat(padded, axis)


def _positions(vlm: VisionLanguageModel, inputs: dict[str, Any]) -> torch.Tensor:
    """Return the position ids. Qwen numbers an image's tokens by row and column."""
    if numbering := getattr(vlm.model.model, "get_rope_index", None):
        positions: torch.Tensor = numbering(**inputs)[0]
        return positions
    return torch.arange(inputs["input_ids"].shape[1])[None]
