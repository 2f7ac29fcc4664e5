"""A frozen LoRA is merged into a model's weights, and so makes another base model of it.

An adapter that was trained on top of one has a record of that beside it, and is refused without.
This module does not import torch.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeVar

from labinstruct.errors import InputError
from labinstruct.files import write_json
from labinstruct.models import wan_names
from labinstruct.models.adapter_files import (
    PEFT_CONFIG,
    WEIGHTS,
    adapter_files,
    adapter_fingerprint,
    read_adapter,
)
from labinstruct.models.hub import ON_THE_HUB, MissingLora, lora_on_the_hub
from labinstruct.models.settings import LoadingSettings
from labinstruct.schema import Record, read_record

FORMAT = 1
RECORD = "frozen_lora.json"
FOLDER = "frozen_lora"
"""Where an export keeps its copy."""
NAMES = "names.json"
"""Beside a copy that has other names than those of diffusers, it translates them for the card."""

L = TypeVar("L", bound=LoadingSettings)


class StoredFrozenLora(Record):
    format: int = FORMAT
    name: str
    fingerprint: str


@dataclass(frozen=True)
class FrozenLora:
    path: Path
    fingerprint: str

    @classmethod
    def find(cls, name: str | None, cached_only: bool = False) -> Self | None:
        """One that is on the Hub is downloaded, unless it is `cached_only`."""
        if not name:
            return None
        if name.startswith(ON_THE_HUB):
            path = lora_on_the_hub(name, cached_only)
        else:
            path = Path(name).expanduser()
        if not (path.exists() or any(path.parent.glob(path.name))):
            raise MissingLora(f"frozen_lora is {name}, but there is no such file or folder.")
        return cls(path, adapter_fingerprint(path))

    def named_in(self, loading: L) -> L:
        """Return settings that name these very files, whatever the Hub holds by then."""
        return loading.model_copy(update={"frozen_lora": str(self.path)})

    def loader(self, renames: bool) -> Literal["diffusers", "renaming"] | None:
        """Say how a model card's code can apply this LoRA, if it can.

        The loaders of diffusers take an alpha only from their own header or from tensors.
        """
        files = list(map(read_adapter, adapter_files(self.path)))
        are_renamed = [renames and bool(wan_names.renamed(file.tensors)) for file in files]
        if any(are_renamed):
            return "renaming" if all(are_renamed) and not any(f.settings for f in files) else None
        return "diffusers" if all(file.settings == file.config for file in files) else None

    def record_in(self, adapter: Path) -> None:
        stored = StoredFrozenLora(name=self.path.name, fingerprint=self.fingerprint)
        write_json(adapter / RECORD, stored.model_dump())

    def copy_to(self, export: Path) -> None:
        self.record_in(export)
        for expert, file in enumerate(adapter_files(self.path), 1):
            folder = export / FOLDER / (f"transformer_{expert}" if expert > 1 else "")
            folder.mkdir()
            shutil.copyfile(file, folder / WEIGHTS)
            if (config := file.with_name(PEFT_CONFIG)).exists():
                shutil.copyfile(config, folder / config.name)
            if names := wan_names.renamed(read_adapter(file).tensors):
                write_json(folder / NAMES, names)


def require_base_of(adapter: Path, frozen: FrozenLora | None, key: str) -> None:
    """Refuse an adapter that was trained on a frozen LoRA other than this one."""
    folder = adapter.parent if adapter.name == WEIGHTS else adapter
    if not (folder / RECORD).exists():
        return
    stored = read_record(StoredFrozenLora, folder / RECORD, FORMAT)
    if frozen is None or frozen.fingerprint != stored.fingerprint:
        remedy = folder / FOLDER if (folder / FOLDER).exists() else "that LoRA"
        raise InputError(
            f"{adapter} was trained on top of the frozen LoRA {stored.name}, and means nothing "
            f"without it. Set {key} to {remedy}."
        )
