"""Measure a checkpoint's networks from the headers of their files, without reading any weights."""

import math
from pathlib import Path

from httpx2 import HTTPError
from huggingface_hub import HfApi, is_offline_mode
from huggingface_hub.errors import RemoteEntryNotFoundError, SafetensorsParsingError
from safetensors import SafetensorError, safe_open

from labinstruct.errors import InputError
from labinstruct.files import read_json
from labinstruct.liveness import waiting
from labinstruct.models.hub import is_folder
from labinstruct.models.registry import Model


def stored_parameters(model: Model, part: Path) -> int:
    """Count the parameters of a component, given its folder in the model's configuration folder.

    A file that does not exist counts as empty, because a family may load its weights from others.
    """
    return sum(_parameters_in(model, file) for file in _weight_files(part))


def stored_bytes(part: Path) -> int:
    if index := next(part.glob("*.safetensors.index.json"), None):
        return int(read_json(index).get("metadata", {}).get("total_size", 0))
    return sum(file.stat().st_size for file in part.glob("*.safetensors"))


def _weight_files(part: Path) -> list[Path]:
    """The folder may hold more copies than the one that `from_pretrained` reads."""
    is_of_diffusers = "_class_name" in read_json(part / "config.json")
    name = "diffusion_pytorch_model.safetensors" if is_of_diffusers else "model.safetensors"
    if (index := part / f"{name}.index.json").exists():
        return [part / shard for shard in set(read_json(index).get("weight_map", {}).values())]
    return [part / name]


def _parameters_in(model: Model, file: Path) -> int:
    name = f"{file.parent.name}/{file.name}"
    try:
        if file.exists():
            with safe_open(file, "numpy") as stored:
                shapes = (stored.get_slice(key).get_shape() for key in stored.offset_keys())
                return sum(map(math.prod, shapes))
        if is_folder(model.name) or is_offline_mode():
            return 0
        with waiting():  # the Hub sends the header alone
            header = HfApi().parse_safetensors_file_metadata(
                model.name, name, revision=model.commit
            )
        return sum(header.parameter_count.values())
    except RemoteEntryNotFoundError:
        return 0
    except (HTTPError, OSError, SafetensorError, SafetensorsParsingError) as error:
        raise InputError(f"{model.name} cannot be loaded: {name}: {error}") from error
