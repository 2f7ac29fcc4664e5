"""Open the rows of a table as users write them: `[NAME=]RESULT[,RESULT...]`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Self

from labinstruct.analysis.seeds import not_one_method, pool_seeds
from labinstruct.caveats import Caveat
from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader, with_videos
from labinstruct.eval.result import EvalResult
from labinstruct.runs.recipe_keys import FINGERPRINTED, SEEDS, experiment_of
from labinstruct.runs.results import only_entry, open_each, trained_round

MAX_COMMAS = 64


@dataclass(frozen=True)
class RowReference:
    name: str | None
    results: tuple[str, ...]
    """One result, or the seeds of one method."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """A path that exists may itself hold `=` and `,`, as the folders of a sweep often do."""
        if text.count(",") > MAX_COMMAS:
            raise InputError(f"A row has over {MAX_COMMAS} commas. Pool fewer seeds.")
        readings = [cls(None, _split(text))]
        for at in (at for at, char in enumerate(text) if char == "="):
            readings.append(cls(text[:at].strip(), _split(text[at + 1 :])))
        # If no reading names existing results, opening the likeliest one says what is missing.
        has_name = "=" in text and os.sep not in text.partition("=")[0]
        row = next((r for r in readings if all(map(_exists, r.results))), readings[has_name])
        if row.name == "" or not row.results:
            raise InputError(f"{text!r} lacks a name or a result. Write NAME=RESULT, or RESULT.")
        return row

    @property
    def is_plain(self) -> bool:
        """It has no name and no seeds, so it may stand for several rows."""
        return self.name is None and len(self.results) == 1


def open_rows(
    references: Sequence[str], reader: Reader, videos: Path | None = None
) -> list[EvalResult]:
    """`videos` holds the videos of the results that have none of their own."""
    return _open(list(dict.fromkeys(references)), reader, videos, one_each=False)


def open_pair(first: str, second: str, reader: Reader) -> list[EvalResult]:
    return _open([first, second], reader, None, one_each=True)


def _open(
    references: Sequence[str], reader: Reader, videos: Path | None, one_each: bool
) -> list[EvalResult]:
    rows = list(map(RowReference.parse, references))
    opened = open_each([result for row in rows for result in row.results], reader)
    if videos:
        models = sum(map(len, opened.values()))
        opened = {r: [_with_videos(e, videos, models) for e in each] for r, each in opened.items()}

    entries = []
    for row in rows:
        if row.is_plain and not one_each:
            entries += opened[row.results[0]]
            continue
        seeds = [only_entry(result, opened[result]) for result in row.results]
        entry = pool_seeds(seeds, _check_training(seeds)) if len(seeds) > 1 else seeds[0]
        entries.append(replace(entry, name=row.name or entry.name))
    if twice := [name for name, uses in Counter(e.name for e in entries).items() if uses > 1]:
        raise InputError(f"{twice[0]} is named twice. Leave one out, or give it another name.")
    return entries


def _split(text: str) -> tuple[str, ...]:
    """Split at the commas that are not part of an existing path."""
    words, results = text.split(","), []
    while words:
        joined = (",".join(words[:count]) for count in range(len(words), 0, -1))
        result = next(filter(_exists, joined), words[0])
        words = words[result.count(",") + 1 :]
        if result.strip():
            # A shell does not expand a ~ after a comma.
            results.append(result if _exists(result) else os.path.expanduser(result.strip()))  # noqa: PTH111
    if len(results) > 1 and not _exists(results[1]) and Path(results[0].split(":")[0]).is_file():
        return (text,)  # the name of a model in a file of ratings has a comma
    return tuple(results)


def _exists(result: str) -> bool:
    """Whether the result's path exists. What follows a colon chooses within it."""
    cuts = [at for at, char in enumerate(result) if char == ":" and "," not in result[at:]]
    # Path.exists raises an error for a name that is too long.
    return any(os.path.exists(result[:at]) for at in (len(result), *cuts))  # noqa: PTH110


def _check_training(seeds: Sequence[EvalResult]) -> list[Caveat]:
    """Refuse seeds that were trained in different ways, and say what cannot be checked."""
    names = ", ".join(seed.name for seed in seeds)
    trained = [(seed, found) for seed in seeds if (found := trained_round(seed))]
    doubts: list[str] = []
    for (first, one), (second, other) in combinations(trained, 2):
        if one.record.id == other.record.id and one.round != other.round:
            raise not_one_method(first, second, "they are rounds of one run")
        doubts += _doubts(first, second, experiment_of(one.record), experiment_of(other.record))
    makers = [seed.system for seed in seeds]
    if len(trained) < len(seeds) and not all(maker and maker == makers[0] for maker in makers):
        doubts.append("not all of them record how their model was made")
    if not doubts:
        return []
    return [
        Caveat(text=f"{names} may not be seeds of one method: {'; '.join(dict.fromkeys(doubts))}.")
    ]


def _doubts(
    first: EvalResult, second: EvalResult, one: dict[str, object], other: dict[str, object]
) -> Iterator[str]:
    if one["seed"] == other["seed"]:
        yield f"two were trained with the same seed, {one['seed']}"
    for key in one | other:
        if key in SEEDS or key in FINGERPRINTED or one.get(key) == other.get(key):
            continue
        if key == "train.rounds":
            yield "they differ in train.rounds"
        elif key in one and key in other:
            raise not_one_method(first, second, f"{key} is {one[key]!r} and {other[key]!r}")
        else:
            yield f"not all of them record {key}"


def _with_videos(entry: EvalResult, videos: Path, models: int) -> EvalResult:
    if entry.videos:
        return entry
    own = videos if models == 1 and not (videos / entry.name).is_dir() else videos / entry.name
    if not own.is_dir():
        raise InputError(f"--videos: {own} is not a folder, so {entry.name} has no videos.")
    return with_videos(entry, own)
