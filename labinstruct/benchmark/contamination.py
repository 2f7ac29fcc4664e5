"""The mark of a run that trained on held-out material. It follows whatever is made from the run."""

from collections.abc import Sequence
from pathlib import Path

from labinstruct.files import read_text, write_text

MARK = "CONTAMINATED.txt"
CAVEAT = (
    "Contaminated: this model was trained on held-out tasks, or on their videos or pictures. "
    "Its scores do not measure new tasks."
)


def mark(folder: Path, reasons: Sequence[str]) -> None:
    write_text(folder / MARK, "\n".join([CAVEAT, *reasons]) + "\n")


def reasons_in(folder: Path | None) -> list[str]:
    """Empty for a folder without the mark."""
    if not (folder and (folder / MARK).is_file()):
        return []
    lines = read_text(folder / MARK).splitlines()
    return [line for line in lines if line and line != CAVEAT] or [f"{MARK} says so"]


def carry_mark(source: Path | None, to: Path) -> None:
    if reasons := reasons_in(source):
        mark(to, reasons)


def caveats_of(folder: Path | None) -> list[str]:
    return [CAVEAT] if reasons_in(folder) else []
