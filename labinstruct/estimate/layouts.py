"""Walk the tensors within nested arguments, and describe them without keeping them alive."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

SEQUENCES = (list, tuple)


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def tensors_in(nested: Any) -> list[Tensor]:
    found = []
    for each in nested if isinstance(nested, SEQUENCES) else [nested]:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, SEQUENCES):
            found += tensors_in(each)
    return found


def map_tensors(change: Callable[[Any], Any], nested: Any, leaf: type = Tensor) -> Any:
    if isinstance(nested, leaf):
        return change(nested)
    if isinstance(nested, SEQUENCES):
        return type(nested)([map_tensors(change, each, leaf) for each in nested])
    if isinstance(nested, dict):  # this includes the output classes of diffusers
        return type(nested)(**{k: map_tensors(change, each, leaf) for k, each in nested.items()})
    return nested


def signature(nested: Any) -> Any:
    """Return a key that is equal for arguments that differ only in their tensors' values."""
    if isinstance(nested, Tensor):
        return nested.shape, nested.stride(), nested.dtype, nested.is_meta
    if isinstance(nested, SEQUENCES):
        return tuple(map(signature, nested))
    if isinstance(nested, dict):
        return tuple((key, signature(each)) for key, each in nested.items())
    return type(nested), nested  # 1 and 1.0 are equal, but give results of different types


def layout_of(nested: Any) -> Any:
    return map_tensors(_layout, nested)


def from_layout(nested: Any) -> Any:
    def empty(like: Layout) -> Tensor:
        return torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device=like.device)

    return map_tensors(empty, nested, Layout)


def _layout(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
