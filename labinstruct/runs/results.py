"""Open results as users name them: a path, `RUN:ROUND`, or `PATH:MODEL`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.eval.entries import Entry, Reader
from labinstruct.eval.evaluation import MANIFEST
from labinstruct.runs.folder import RunFolder, best_round, evaluated_rounds, require_scores_of
from labinstruct.schema import fold

WITHIN_A_RUN = re.compile(r"(.*)/(?:eval|checkpoints)/round-(\d+)(?:/(dev|test))?")


def open_results(reference: str, reader: Reader) -> list[Entry]:
    path, choice = Path(reference), ""
    if ":" in reference and not path.exists():
        head, _, choice = reference.rpartition(":")
        path = Path(head)
    if RunFolder(path).record():
        return [open_round(RunFolder(path), _round(RunFolder(path), choice.strip()), reader)]
    within = WITHIN_A_RUN.fullmatch(path.resolve().as_posix())
    if within and (run := RunFolder(Path(within[1]))).record():
        return [open_round(run, _round(run, within[2]), reader, within[3] or "test")]

    entries = reader.entries(path)
    if not (chosen := [e for e in entries if not choice or fold(e.name) == fold(choice)]):
        raise InputError(f"{path} has no model {choice}. It has {_names(entries)}.")
    return chosen


def open_one(reference: str, reader: Reader) -> Entry:
    first, *others = entries = open_results(reference, reader)
    if others:
        raise InputError(
            f"{reference} holds several models: {_names(entries)}. "
            f"Choose one, as in {reference}:{first.name}."
        )
    return first


def open_pair(first: str, second: str, reader: Reader) -> list[Entry]:
    return _told_apart([(each, open_one(each, reader)) for each in (first, second)])


def open_all(references: Sequence[str], reader: Reader) -> list[Entry]:
    return _told_apart([(r, e) for r in dict.fromkeys(references) for e in open_results(r, reader)])


def open_round(run: RunFolder, round_: int, reader: Reader, split: str = "test") -> Entry:
    require_scores_of(run, round_)
    folder, record = run.evaluation(round_, split), run.record()
    if record and not reader.data and not (folder / MANIFEST).exists():
        reader = replace(reader, data=Path(getattr(record.recipe.data, split)))
    name = f"{run.path.resolve().name}:{round_}"
    if split == "dev":
        name += " on dev"
    entry = reader.evaluation(folder, name)
    return replace(entry, board=entry.board.with_caveats(run.caveats(round_)))


def _round(run: RunFolder, choice: str) -> int:
    if not (rounds := evaluated_rounds(run)):
        raise InputError(f"{run.path} has no evaluated round yet. Let one finish.")
    if not choice:
        return best_round(run) or 0
    if not choice.isdecimal() or int(choice) > rounds[-1]:
        raise InputError(f"{run.path} has no evaluated round {choice}. Use 0 to {rounds[-1]}.")
    return int(choice)


def _told_apart(named: Sequence[tuple[str, Entry]]) -> list[Entry]:
    """Add the path to the name of each entry whose name is not unique."""
    uses = Counter(entry.name for _, entry in named)
    entries = [
        replace(
            entry, name=path if path.rstrip("/").endswith(entry.name) else f"{path}:{entry.name}"
        )
        if uses[entry.name] > 1
        else entry
        for path, entry in named
    ]
    if len({entry.name for entry in entries}) < len(entries):
        raise InputError(f"A result is named twice among {_names(entries)}. Leave one out.")
    return entries


def _names(entries: Sequence[Entry]) -> str:
    return ", ".join(entry.name for entry in entries)
