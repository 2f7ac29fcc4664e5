"""Marker files, which say that a run saw test or synthetic data. All its outputs get them."""

from collections.abc import Sequence
from pathlib import Path

from labinstruct.caveats import (
    CHOSEN_BY_TEST,
    CONTAMINATED,
    NOT_CHOSEN_BY_DEV,
    TRAINED_ON_SYNTHETIC,
    Caveat,
)
from labinstruct.files import read_text, write_text

MARKS = {
    CONTAMINATED.kind: "CONTAMINATED.txt",
    CHOSEN_BY_TEST.kind: "CHOSEN_BY_TEST.txt",
    NOT_CHOSEN_BY_DEV.kind: "NOT_CHOSEN_BY_DEV.txt",
    TRAINED_ON_SYNTHETIC.kind: "TRAINED_ON_SYNTHETIC.txt",
}


def mark(folder: Path, reasons: Sequence[str], caveat: Caveat = CONTAMINATED) -> None:
    write_text(folder / MARKS[caveat.kind], "\n".join([caveat.text, *reasons]) + "\n")


def reasons_in(folder: Path | None, caveat: Caveat = CONTAMINATED) -> list[str]:
    """Return why the folder has this mark. The list is empty if it does not."""
    name = MARKS[caveat.kind]
    if folder and folder.is_file():  # an adapter may be named by its file
        folder = folder.parent
    if not (folder and (folder / name).is_file()):
        return []
    _, *reasons = read_text(folder / name).splitlines() or [""]  # the first line explains the file
    return [reason for reason in reasons if reason] or [f"{name} says so"]


def carry_mark(source: Path | None, to: Path) -> None:
    """Give the folder `to` every mark that the folder `source` has."""
    for caveat in caveats_of(source):
        mark(to, reasons_in(source, caveat), caveat)


def caveats_of(folder: Path | None) -> list[Caveat]:
    marked = (CONTAMINATED, CHOSEN_BY_TEST, NOT_CHOSEN_BY_DEV, TRAINED_ON_SYNTHETIC)
    return [caveat for caveat in marked if reasons_in(folder, caveat)]
