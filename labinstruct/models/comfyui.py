"""Write an adapter under the names that ComfyUI maps, without torch.

ComfyUI names layers as the model's vendor does, and reads alpha only from a tensor beside each
layer. It loads a file with the names of diffusers without an error, and with no effect.
"""

import json
import re
import struct
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError
from labinstruct.models import wan_names
from labinstruct.models.adapter_files import adapter_files, rank_and_alpha, read_adapter

TENSOR = re.compile(r"transformer\.(blocks\.\d+\.)?(.+)\.(lora_[AB])\.weight")
MATRICES = {"lora_A": "lora_down", "lora_B": "lora_up"}
# Each layer's name in ComfyUI. Add a family only with a test against ComfyUI's source.
LAYERS = {"wan": wan_names.LAYERS}
FLOAT32_BYTES = 4


def comfyui_files(adapter: Path, family: str) -> list[bytes]:
    """Return the content of a .safetensors file for each expert, or none for another family."""
    if family not in LAYERS:
        return []
    _, alpha = rank_and_alpha(adapter)
    return [_converted(file, LAYERS[family], alpha) for file in adapter_files(adapter)]


def _converted(file: Path, layers: dict[str, str], alpha: float) -> bytes:
    """Only the header changes, and the alphas are put before the weights."""
    stored = read_adapter(file)
    names = {name: _layer_and_matrix(name, layers) for name in stored.tensors}
    adapted = sorted({layer for layer, _ in names.values()})
    alphas = struct.pack("<f", alpha) * len(adapted)

    header: dict[str, Any] = {}
    for index, layer in enumerate(adapted):
        place = [index * FLOAT32_BYTES, (index + 1) * FLOAT32_BYTES]
        header[f"{layer}.alpha"] = {"dtype": "F32", "shape": [], "data_offsets": place}
    for name, (layer, matrix) in names.items():
        place = [len(alphas) + offset for offset in stored.tensors[name]["data_offsets"]]
        header[f"{layer}.{matrix}.weight"] = stored.tensors[name] | {"data_offsets": place}
    text = json.dumps(header, sort_keys=True).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors are aligned
    return b"".join([struct.pack("<Q", len(text)), text, alphas, stored.data])


def _layer_and_matrix(name: str, layers: dict[str, str]) -> tuple[str, str]:
    match = TENSOR.fullmatch(name)
    if not match or match[2] not in layers:
        raise InputError(f"The adapter has an unknown tensor, {name}. Copy the run again.")
    return f"diffusion_model.{match[1] or ''}{layers[match[2]]}", MATRICES[match[3]]
