"""Write an adapter under the names that ComfyUI maps, without torch.

ComfyUI names layers as the model's vendor does, and reads alpha only from a tensor beside each
layer. It loads a file with the names of diffusers without an error, and with no effect.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import deserialize
from safetensors.numpy import save

from labinstruct.models.adapter_files import AdapterFile, adapter_files, read_adapter
from labinstruct.models.wan_names import ALPHA, DOWN, LAYERS, UP, in_diffusers, renamed

FAMILY = "wan"  # add another only with a test against ComfyUI's source
ROLES = {
    DOWN: "lora_down.weight",
    UP: "lora_up.weight",
    ALPHA: "alpha",
    "weight": "diff",
    "bias": "diff_b",
}
TENSOR = re.compile(rf"(blocks\.\d+\.)?(.+?)\.({'|'.join(ROLES)})")
MODULATION = "scale_shift_table"
DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}


def comfyui_files(
    adapter: Path, family: str, frozen: Path | None = None, renames: bool = True
) -> dict[str, bytes]:
    """Return the content of each .safetensors file, by the end of its name.

    The files of an expert add up to the adapter and its frozen LoRA. If they cannot, there is none.
    """
    loras = {"": adapter, "-frozen": frozen} if frozen else {"": adapter}
    contents: dict[str, bytes] = {}
    for kind, lora in loras.items():
        files = list(map(read_adapter, adapter_files(lora)))
        if family != FAMILY or not all(_is_convertible(file, renames) for file in files):
            return {}
        experts = ("-high-noise", "-low-noise") if len(files) > 1 else ("",)
        contents |= {kind + e: _converted(file) for e, file in zip(experts, files, strict=True)}
    return contents


def _is_convertible(file: AdapterFile, renames: bool) -> bool:
    """Whether it is certain how much each tensor added to the model that was evaluated."""
    names = [in_diffusers(key) or "" for key in file.tensors]
    if not (all(names) and file.scaling.is_plain and file.dtypes <= DTYPES.keys()):
        return False
    if file.config and any(name.endswith(ALPHA) for name in names):
        return False
    is_renamed = bool(renamed(file.tensors))
    if is_renamed and renames and not file.settings:
        return True
    # The loaders of diffusers guess the alpha of unequal ranks, and drop what is not a matrix.
    has_one_scale = len(file.ranks) == 1 or "lora_alpha" in file.settings
    is_simple = all(n.startswith("blocks.") and n.endswith((DOWN, UP, ALPHA)) for n in names)
    return has_one_scale and (renames or is_simple or not is_renamed)


def _converted(file: AdapterFile) -> bytes:
    tensors = {}
    for key, stored in deserialize(file.path.read_bytes()):
        name, values = in_diffusers(key) or "", _array(stored)
        if parts := TENSOR.fullmatch(name):
            layer = f"diffusion_model.{parts[1] or ''}{LAYERS[parts[2]]}"
            tensors[f"{layer}.{ROLES[parts[3]]}"] = values
            if parts[3] == DOWN:
                alpha = file.settings.get("lora_alpha", len(values))
                tensors.setdefault(f"{layer}.alpha", np.array(alpha, np.float32))
        else:
            block = name.removesuffix(MODULATION)
            table = values.reshape(1, 6 if block else 2, -1)
            tensors[f"diffusion_model.{block or 'head.'}modulation.diff"] = table
    return save(tensors)


def _array(stored: dict[str, Any]) -> NDArray[Any]:
    values = np.frombuffer(stored["data"], DTYPES[stored["dtype"]])
    if stored["dtype"] == "BF16":  # numpy lacks it, and it is the upper half of a float32
        values = (values.astype("<u4") << 16).view("<f4")
    return values.reshape(stored["shape"])
