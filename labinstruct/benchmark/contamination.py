"""The marker file of a run that trained on held-out data. It is copied to all the run's outputs."""

from collections.abc import Sequence
from pathlib import Path

from labinstruct.caveats import CONTAMINATED, Caveat
from labinstruct.files import read_text, write_text

MARK = "CONTAMINATED.txt"


def mark(folder: Path, reasons: Sequence[str]) -> None:
    write_text(folder / MARK, "\n".join([CONTAMINATED.text, *reasons]) + "\n")


def reasons_in(folder: Path | None) -> list[str]:
    """Why the folder is marked as contaminated. The list is empty if it is not marked."""
    if not (folder and (folder / MARK).is_file()):
        return []
    _, *reasons = read_text(folder / MARK).splitlines() or [""]  # the first line explains the file
    return [reason for reason in reasons if reason] or [f"{MARK} says so"]


def carry_mark(source: Path | None, to: Path) -> None:
    """Mark the folder `to` if the folder `source` is marked."""
    if reasons := reasons_in(source):
        mark(to, reasons)


def caveats_of(folder: Path | None) -> list[Caveat]:
    return [CONTAMINATED] if reasons_in(folder) else []
