"""An adapter's files in a checkpoint or an export, read without torch."""

import json
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError
from labinstruct.files import digest

WEIGHTS = "pytorch_lora_weights.safetensors"
# A layer that this family's adapters have, and no other's.
FAMILY_BY_LAYER = {
    "blocks.0.attn1.to_q": "wan",
    "transformer_blocks.0.attn1.to_q": "ltx",
    "layers.0.self_attn.add_q_proj": "cosmos",
    "transformer_blocks.0.attn.to_q": "minimax",
    "blocks.0.attn.to_q": "lingbot",
}


def adapter_file(folder: Path, transformer: str) -> Path:
    """A second expert's file lies in a subfolder, where stock loaders can't mistake it."""
    return folder / WEIGHTS if transformer == "transformer" else folder / transformer / WEIGHTS


def adapter_files(folder: Path) -> list[Path]:
    if not (folder / WEIGHTS).is_file():
        raise InputError(
            f"{folder} holds no {WEIGHTS}. Name a folder such as RUN/checkpoints/round-0001."
        )
    return [folder / WEIGHTS, *sorted(folder.glob(f"transformer_*/{WEIGHTS}"))]


def adapter_fingerprint(folder: Path) -> str:
    """Of the tensors and their scale. The header's keys come in another order at each save."""
    parts = map(_read, adapter_files(folder))
    return digest(*(digest(data, repr(config.get("lora_alpha"))) for _, config, data in parts))


def adapter_family(folder: Path) -> str:
    """Told from the adapter alone, because a run may be exported far from its base model."""
    file = adapter_files(folder)[0]
    tensors, _, _ = _read(file)
    for layer, family in FAMILY_BY_LAYER.items():
        if f"transformer.{layer}.lora_A.weight" in tensors:
            return family
    raise InputError(f"{file} is not an adapter that `train` wrote. Copy the run again.")


def rank_and_alpha(folder: Path) -> tuple[int, float]:
    file = adapter_files(folder)[0]
    tensors, config, _ = _read(file)
    ranks = {entry["shape"][0] for name, entry in tensors.items() if "lora_A" in name}
    if len(ranks) != 1 or any(map(config.get, ("use_rslora", "use_dora", "alpha_pattern"))):
        raise InputError(f"{file} is not a plain peft LoRA with one rank and one alpha.")
    rank = ranks.pop()
    return rank, config.get("lora_alpha", rank)


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Any], bytes]:
    """A safetensors file's table of tensors, the LoRA settings in its header, and its data."""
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
