"""Open the rows of a table as users write them: `[NAME=]RESULT[,RESULT...]`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from labinstruct.analysis.seeds import pool_seeds
from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader, with_videos
from labinstruct.eval.result import EvalResult
from labinstruct.runs.results import only_result, open_each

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
    references: Sequence[str], reader: Reader, videos: Path | None = None, one_each: bool = False
) -> list[EvalResult]:
    """`videos` holds the videos of the results that have none of their own.

    With `one_each`, every reference must give one row, and a folder of several models is refused.
    """
    rows = list(map(RowReference.parse, references if one_each else dict.fromkeys(references)))
    opened = open_each([reference for row in rows for reference in row.results], reader)
    if videos:
        models = sum(map(len, opened.values()))
        for found in opened.values():
            found[:] = [_with_videos(result, videos, models) for result in found]

    results = []
    for row in rows:
        if row.is_plain and not one_each:
            results += opened[row.results[0]]
            continue
        seeds = [only_result(reference, opened[reference]) for reference in row.results]
        result = pool_seeds(seeds) if len(seeds) > 1 else seeds[0]
        results.append(replace(result, name=row.name or result.name))
    if twice := [name for name, uses in Counter(r.name for r in results).items() if uses > 1]:
        raise InputError(f"{twice[0]} is named twice. Leave one out, or give it another name.")
    return results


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


def _with_videos(result: EvalResult, videos: Path, models: int) -> EvalResult:
    if result.videos:
        return result
    own = videos if models == 1 and not (videos / result.name).is_dir() else videos / result.name
    if not own.is_dir():
        raise InputError(f"--videos: {own} is not a folder, so {result.name} has no videos.")
    return with_videos(result, own)
