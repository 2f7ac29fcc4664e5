"""Find and read an adapter's files, without torch.

An adapter is a .safetensors file, or a folder with one. For two experts, the folder has a file
with "high" in its name and one with "low", or the second expert's file is in a subfolder.
The first one's may be in a subfolder too, as Flow-Factory saves it.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field
from safetensors import SafetensorError, deserialize, safe_open

from labinstruct.errors import InputError
from labinstruct.files import digest, read_json
from labinstruct.schema import Record, validate

WEIGHTS = "pytorch_lora_weights.safetensors"
PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# The first matrix of a layer, as peft, kohya and older releases of diffusers name it.
DOWN_NAMES = (".lora_A.", ".lora_down.", ".lora.down.")


class Scaling(Record):
    """The settings of peft that decide what an adapter's tensors do."""

    r: int | None = Field(None, gt=0)
    lora_alpha: int | float | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.alpha_pattern or self.use_rslora or self.use_dora)


@dataclass(frozen=True)
class AdapterFile:
    path: Path
    tensors: dict[str, list[int]]
    """The shape of each tensor by its name, in the order in which the file holds them."""
    dtypes: set[str]
    config: dict[str, Any]
    """The whole peft configuration, if diffusers has stored it in the file's header."""
    scaling: Scaling

    @property
    def settings(self) -> dict[str, Any]:
        """All that the header and adapter_config.json state."""
        return self.config | self.scaling.model_dump(exclude_none=True)

    @property
    def ranks(self) -> set[int]:
        down = (name for name in self.tensors if any(part in name for part in DOWN_NAMES))
        return {self.tensors[name][0] for name in down}

    @property
    def fingerprint(self) -> str:
        """The header is not hashed as it is, because its key order changes with each save."""
        stored = dict(deserialize(self.path.read_bytes()))
        data, table = bytearray(), {}
        for name in self.tensors:
            start = len(data)
            data += stored[name].pop("data")
            table[name] = stored[name] | {"data_offsets": [start, len(data)]}
        in_diffusers_form = all(name.startswith("transformer.") for name in self.tensors)
        states_no_alpha = in_diffusers_form and self.scaling.lora_alpha is None
        if self.scaling.is_plain and (self.config or states_no_alpha):  # results store this hash
            return digest(bytes(data), repr(self.settings.get("lora_alpha")))
        return digest(bytes(data), json.dumps([table, self.settings], sort_keys=True))


def adapter_file(folder: Path, transformer: str) -> Path:
    """A second expert's file is in a subfolder, so that diffusers does not load it by mistake."""
    return folder / WEIGHTS if transformer == "transformer" else folder / transformer / WEIGHTS


def adapter_files(adapter: Path) -> list[Path]:
    """One file for each expert. A name with `*` stands for the files that match it."""
    if adapter.is_file():
        if adapter.name != WEIGHTS:
            return [adapter]
        adapter = adapter.parent
    if "*" in adapter.name:
        return _one_or_a_pair(sorted(adapter.parent.glob(adapter.name)), adapter)
    experts = sorted(adapter.glob("transformer_[2-9]"))
    first = adapter / "transformer"
    if any(adapter.glob("*.safetensors")) or not (first / PEFT_WEIGHTS).is_file():
        first = adapter
    return [file for folder in (first, *experts) for file in _adapters_in(folder)]


def adapter_fingerprint(adapter: Path) -> str:
    return digest(*(read_adapter(file).fingerprint for file in adapter_files(adapter)))


def tensor_names(file: Path) -> set[str]:
    return set(read_adapter(file).tensors)


def largest_rank(adapter: Path) -> int | None:
    return max(read_adapter(adapter_files(adapter)[0]).ranks, default=None)


def rank_and_alpha(adapter: Path) -> tuple[int, float]:
    """Without a stated alpha, it is the rank: diffusers multiplies kohya's into the weights."""
    files = [read_adapter(file) for file in adapter_files(adapter)]
    found = {
        (rank, rank if file.scaling.lora_alpha is None else file.scaling.lora_alpha)
        for file in files
        for rank in file.ranks
    }
    if len(found) != 1 or not all(file.scaling.is_plain for file in files):
        raise InputError(
            f"{adapter} is not a plain LoRA with one rank and one alpha. "
            "Use an adapter without rsLoRA, DoRA or per-layer settings."
        )
    return found.pop()


def read_adapter(file: Path) -> AdapterFile:
    if file.suffix.lower() != ".safetensors":
        raise InputError(
            f"{file} is not a .safetensors file. Other formats can run code when they are "
            "loaded, so convert it first."
        )
    damaged = InputError(f"{file} is cut off, or is not a safetensors file. Copy it again.")
    try:
        with safe_open(file, "numpy") as opened:
            tensors = {name: opened.get_slice(name).get_shape() for name in opened.offset_keys()}
            dtypes = {opened.get_slice(name).get_dtype() for name in tensors}
            header = opened.metadata() or {}
        stored = json.loads(header.get("lora_adapter_metadata", "{}"))
    except (SafetensorError, ValueError):
        raise damaged from None
    if not tensors or not isinstance(stored, dict):
        raise damaged
    config = {key.removeprefix("transformer."): value for key, value in stored.items()}
    # kohya's format has an alpha beside each layer's weights, and diffusers applies that one.
    has_alphas = any(name.endswith(".alpha") for name in tensors)
    scaling = Scaling() if has_alphas else _scaling(file, config, header.get("alpha"))
    return AdapterFile(file, tensors, dtypes, config, scaling)


def _scaling(file: Path, config: dict[str, Any], alpha: str | None) -> Scaling:
    in_header = validate(Scaling, config or {"lora_alpha": alpha}, file)
    if not (beside := file.with_name(PEFT_CONFIG)).exists():
        return in_header
    in_config = validate(Scaling, read_json(beside), beside)
    for key, value in in_config.model_dump(exclude_none=True).items():
        if (own := getattr(in_header, key)) not in (None, value):
            raise InputError(
                f"{key} is {value} in {beside}, but {own} in the header of {file.name}. "
                f"Correct {PEFT_CONFIG}, or remove it."
            )
    return in_header.model_copy(update=in_config.model_dump(exclude_none=True))


def _adapters_in(folder: Path) -> list[Path]:
    for name in (WEIGHTS, PEFT_WEIGHTS):
        if (folder / name).is_file():
            return [folder / name]
    files = [f for f in sorted(folder.glob("[!.]*.safetensors")) if "optimizer" not in f.name]
    return _one_or_a_pair(files, folder)


def _one_or_a_pair(files: list[Path], place: Path) -> list[Path]:
    if not files:
        raise InputError(
            f"{place} holds no {WEIGHTS}. Name a folder such as RUN/checkpoints/round-0001, "
            "or a .safetensors file."
        )
    if len(files) == 1:
        return files
    experts = {frozenset(re.findall("(?<![a-z])(high|low)", f.name.lower())): f for f in files}
    pair = [frozenset({"high"}), frozenset({"low"})]
    if len(files) > 2 or experts.keys() != set(pair):
        raise InputError(
            f"{place} holds several adapters, such as {files[0].name} and {files[1].name}. Name "
            'one file. For two experts, give one file a name with "high", and one with "low".'
        )
    return [experts[noise] for noise in pair]
