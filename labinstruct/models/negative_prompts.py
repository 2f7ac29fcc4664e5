"""Read a negative prompt from a file, and recognise a vendor's prompt that we may not ship."""

import hashlib
import json
import logging
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from labinstruct.files import read_json, read_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Published:
    """A negative prompt that the user must download. It is recognised by its hash."""

    where: str
    sha256: str
    characters: int

    @property
    def stand_in(self) -> str:
        """A placeholder of the same length, which a dry run uses while the file is missing."""
        return "".join(islice(cycle(self.sha256), self.characters))

    def matches(self, text: str) -> bool:
        found = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        return found == self.sha256 or text == self.stand_in


def read_negative_prompt(file: Path) -> str:
    """Return the file's text. A JSON file becomes one line, as in NVIDIA's own code."""
    if file.suffix.lower() == ".json":
        return json.dumps(read_json(file))
    if not (text := read_text(file).strip()):
        logger.warning(f"{file} is empty, so the videos get no negative prompt.")
    return text
