"""Each vendor's negative prompt, with which the paper generated its videos.

The texts are not ours to ship. They come from a library, or from a file that the user names.
"""

import hashlib
import json
import pkgutil
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from labinstruct.files import read_json, read_text


@dataclass(frozen=True)
class InLibrary:
    constant: str
    """As `module:NAME`."""

    @property
    def text(self) -> str:
        return str(pkgutil.resolve_name(self.constant))

    def matches(self, text: str) -> bool:
        return text == self.text


@dataclass(frozen=True)
class Published:
    where: str
    sha256: str
    characters: int

    @property
    def stand_in(self) -> str:
        """As long as the text. A dry run takes it for that while the file is not at hand."""
        return "".join(islice(cycle(self.sha256), self.characters))

    def matches(self, text: str) -> bool:
        found = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        return found == self.sha256 or text == self.stand_in


LTX = InLibrary("diffusers.pipelines.ltx2.utils:DEFAULT_NEGATIVE_PROMPT")
WAN = Published(
    "sample_neg_prompt in wan/configs/shared_config.py of https://github.com/Wan-Video/Wan2.2",
    "ce96e0324e4b54ce4b6e867f669ca520952e1a34cc116543516b1897f0d3c47e",
    characters=137,
)
COSMOS = Published(
    "cosmos_framework/inference/defaults/neg_prompts.json of "
    "https://github.com/NVIDIA/cosmos-framework",
    "66fc51e1267bacb290659a84717bc72a859e09d0cd021e74b25847bdcd8e72db",
    characters=14_850,
)


def read_negative_prompt(file: Path) -> str:
    """A JSON file becomes one line, as in NVIDIA's own code."""
    if file.suffix.lower() == ".json":
        return json.dumps(read_json(file))
    return read_text(file).strip()
