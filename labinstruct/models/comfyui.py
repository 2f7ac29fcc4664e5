"""Write an adapter under the names that ComfyUI maps, without torch.

ComfyUI names layers as the model's vendor does, and reads alpha only from a tensor beside each
layer. It loads a file with the names of diffusers without an error, and with no effect.
"""

import re
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from labinstruct.errors import InputError
from labinstruct.models import wan_names
from labinstruct.models.adapter_files import adapter_files, rank_and_alpha

TENSOR = re.compile(r"transformer\.(blocks\.\d+\.)?(.+)\.(lora_[AB])\.weight")
MATRICES = {"lora_A": "lora_down", "lora_B": "lora_up"}
# Each layer's name in ComfyUI. Add a family only with a test against ComfyUI's source.
LAYERS = {"wan": wan_names.LAYERS}


def comfyui_files(adapter: Path, family: str) -> list[bytes]:
    """Return the content of a .safetensors file for each expert, or none for another family."""
    if family not in LAYERS:
        return []
    _, alpha = rank_and_alpha(adapter)
    return [_converted(file, LAYERS[family], alpha) for file in adapter_files(adapter)]


def _converted(file: Path, layers: dict[str, str], alpha: float) -> bytes:
    tensors = {}
    for name, weight in load_file(file).items():
        layer, matrix = _layer_and_matrix(name, layers)
        tensors[f"{layer}.{matrix}.weight"] = weight
        tensors[f"{layer}.alpha"] = np.array(alpha, np.float32)
    return save(tensors)


def _layer_and_matrix(name: str, layers: dict[str, str]) -> tuple[str, str]:
    match = TENSOR.fullmatch(name)
    if not match or match[2] not in layers:
        raise InputError(f"The adapter has an unknown tensor, {name}. Copy the run again.")
    return f"diffusion_model.{match[1] or ''}{layers[match[2]]}", MATRICES[match[3]]
