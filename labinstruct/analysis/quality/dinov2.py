"""Embed frames with DINOv2."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from labinstruct.errors import InputError

BATCH_SIZE = 16


class Dinov2:
    def __init__(self, folder: Path) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            model = AutoModel.from_pretrained(folder, dtype=torch.float32)
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"The encoder in {folder} cannot be loaded: {error}") from None
        self._model = model.to(self._device).eval()

    @torch.inference_mode()
    def __call__(self, frames: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the class token of each frame, scaled to unit length."""
        mean, std = torch.tensor(IMAGENET_DEFAULT_MEAN), torch.tensor(IMAGENET_DEFAULT_STD)
        tokens = []
        for batch in torch.from_numpy(frames).split(BATCH_SIZE):
            pixels = ((batch / 255 - mean) / std).permute(0, 3, 1, 2).to(self._device)
            tokens.append(self._model(pixel_values=pixels).pooler_output)
        return np.asarray(torch.nn.functional.normalize(torch.cat(tokens), dim=1).cpu())
