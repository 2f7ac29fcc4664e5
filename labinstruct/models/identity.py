"""What identifies the weights of a model that lies in a folder."""

from pathlib import Path

from labinstruct import fingerprints
from labinstruct.files import digest, read_json

TAIL_BYTES = 2**22


def revision_of(folder: Path) -> str:
    """A quick name for the weights, from the end of each file. It finds a model that has moved."""
    return digest(*map(_tail, sorted(folder.glob("*/*.safetensors"))))


def content_of(folder: Path) -> str:
    """Cover all that a pipeline loads: each component's weights, configuration and vocabulary.

    A card, a licence or results that lie beside the components change no video.
    """
    indexes = list(folder.glob("*model_index.json"))
    listed = (folder / name for index in indexes for name in read_json(index))
    parts = {*filter(Path.is_dir, listed), *(f.parent for f in folder.glob("*/*.safetensors"))}
    files = [*indexes, *folder.glob("*.safetensors")]
    files += (
        file for part in parts for file in fingerprints.files_in(part) if file.suffix != ".md"
    )
    return fingerprints.of_files(folder, files)


def _tail(file: Path) -> bytes:
    with file.open("rb") as weights:
        weights.seek(max(0, file.stat().st_size - TAIL_BYTES))
        return weights.read()
