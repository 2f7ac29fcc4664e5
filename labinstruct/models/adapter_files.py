"""Read an adapter's files in a checkpoint or an export, without torch."""

import json
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError
from labinstruct.files import digest

WEIGHTS = "pytorch_lora_weights.safetensors"


def adapter_file(folder: Path, transformer: str) -> Path:
    """A second expert's file is in a subfolder, so that diffusers does not load it by mistake."""
    return folder / WEIGHTS if transformer == "transformer" else folder / transformer / WEIGHTS


def adapter_files(folder: Path) -> list[Path]:
    if not (folder / WEIGHTS).is_file():
        raise InputError(
            f"{folder} holds no {WEIGHTS}. Name a folder such as RUN/checkpoints/round-0001."
        )
    return [folder / WEIGHTS, *sorted(folder.glob(f"transformer_*/{WEIGHTS}"))]


def adapter_fingerprint(folder: Path) -> str:
    """Hash the tensors and alpha, but not the header, whose key order changes with each save."""
    parts = map(_read, adapter_files(folder))
    return digest(*(digest(data, repr(config.get("lora_alpha"))) for _, config, data in parts))


def tensor_names(file: Path) -> set[str]:
    tensors, _, _ = _read(file)
    return set(tensors)


def rank_and_alpha(folder: Path) -> tuple[int, float]:
    file = adapter_files(folder)[0]
    tensors, config, _ = _read(file)
    ranks = {entry["shape"][0] for name, entry in tensors.items() if "lora_A" in name}
    if len(ranks) != 1 or any(map(config.get, ("use_rslora", "use_dora", "alpha_pattern"))):
        raise InputError(
            f"{file} is not a plain peft LoRA with one rank and one alpha. "
            "Use an adapter without rsLoRA, DoRA or per-layer settings."
        )
    rank = ranks.pop()
    return rank, config.get("lora_alpha", rank)


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Any], bytes]:
    """Return a safetensors file's table of tensors, its LoRA settings and its data."""
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    try:
        tensors = json.loads(content[8:start])
        config = json.loads(tensors.pop("__metadata__", {}).get("lora_adapter_metadata", "{}"))
        whole = start + max(entry["data_offsets"][1] for entry in tensors.values()) == len(content)
    except (ValueError, AttributeError, KeyError, TypeError):
        whole = False
    if not whole:
        raise InputError(f"{file} is cut off, or is not a safetensors file. Copy it again.")
    settings = {key.removeprefix("transformer."): value for key, value in config.items()}
    return tensors, settings, content[start:]
