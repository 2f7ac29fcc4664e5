"""Read a negative prompt from a file, or download a vendor's prompt that we may not ship."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import platformdirs

from labinstruct import github
from labinstruct.errors import InputError
from labinstruct.files import read_json, read_text, write_text


@dataclass(frozen=True)
class Published:
    """A negative prompt in its vendor's repository. It is recognised by its hash."""

    path: str
    """The file's address on GitHub, at a fixed commit."""
    sha256: str
    characters: int
    pattern: str | None = None
    """Its group finds the prompt in the file. Without one, the file is the prompt, in JSON."""

    @property
    def stand_in(self) -> str:
        """A placeholder of the same length, for a dry run that cannot get the prompt."""
        return "".join(islice(cycle(self.sha256), self.characters))

    def matches(self, text: str) -> bool:
        found = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        return found == self.sha256 or text == self.stand_in

    def text(self) -> str:
        """Return the prompt from the user's cache, into which it is downloaded once."""
        cached = platformdirs.user_cache_path("labinstruct") / "negative-prompts" / self.sha256
        with suppress(OSError, ValueError):
            if self.matches(text := cached.read_text("utf-8")):
                return text
        try:
            if not self.matches(text := self._found_in(github.download(self.path))):
                raise InputError("the file does not hold the text that the paper used")
        except ValueError as error:
            raise InputError(
                f"The vendor's negative prompt cannot be downloaded from "
                f"{github.address_of(self.path)} ({error}). Check the connection, or save the "
                "prompt yourself and name it as negative_prompt_file."
            ) from None
        with suppress(OSError):  # a home folder may be read-only on a cluster
            write_text(cached, text)
        return text

    def _found_in(self, file: bytes) -> str:
        if self.pattern is None:
            return json.dumps(json.loads(file))
        return "".join(re.findall(self.pattern, file.decode()))


def read_negative_prompt(file: Path) -> str:
    """Return the file's text. A JSON file becomes one line, as in NVIDIA's own code."""
    if (text := read_text(file).strip()) and file.suffix.lower() == ".json":
        return json.dumps(document) if (document := read_json(file)) else ""
    return text
