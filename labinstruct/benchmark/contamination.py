"""The mark of a run that trained on held-out material. It follows whatever is made from the run."""

from collections.abc import Sequence
from pathlib import Path

from labinstruct.caveats import (
    CONTAMINATED,
    Caveat,
)
from labinstruct.files import read_text, write_text

MARK = "CONTAMINATED.txt"


def mark(folder: Path, reasons: Sequence[str]) -> None:
    write_text(folder / MARK, "\n".join([CONTAMINATED.text, *reasons]) + "\n")


def reasons_in(folder: Path | None) -> list[str]:
    """Empty for a folder without the mark."""
    if not (folder and (folder / MARK).is_file()):
        return []
    _, *reasons = read_text(folder / MARK).splitlines() or [""]  # the first line explains the file
    return [reason for reason in reasons if reason] or [f"{MARK} says so"]


def carry_mark(source: Path | None, to: Path) -> None:
    if reasons := reasons_in(source):
        mark(to, reasons)


def caveats_of(folder: Path | None) -> list[Caveat]:
    return [CONTAMINATED] if reasons_in(folder) else []
