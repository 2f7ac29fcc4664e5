"""Open results as users name them: a path, `RUN:ROUND` or `PATH:MODEL`, then `:best-of`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from labinstruct.caveats import Caveat, label
from labinstruct.errors import InputError
from labinstruct.eval.reader import BEST_OF, Reader, as_best_of
from labinstruct.eval.result import EvalResult
from labinstruct.runs.folder import (
    FINAL,
    RunFolder,
    RunRecord,
    best_round,
    dev_overalls,
    evaluated_rounds,
    reported_split,
    require_scores_of,
)
from labinstruct.schema import fold

WITHIN_A_RUN = re.compile(r"(.*)/(?:eval|checkpoints)/round-(\d+)(?:/(dev|test|final))?")


@dataclass(frozen=True)
class RoundReference:
    run: RunFolder
    choice: str
    """The round as it was typed. It is empty for the round that stands for the run."""
    split: str | None = None

    @classmethod
    def parse(cls, reference: str) -> Self | None:
        path, choice = _path_and_choice(reference)
        if RunFolder(path).record():
            return cls(RunFolder(path), choice.strip())
        within = WITHIN_A_RUN.fullmatch(path.resolve().as_posix())
        if within and (run := RunFolder(Path(within[1]))).record():
            return cls(run, within[2], within[3])
        return None

    def round(self) -> int:
        run, choice = self.run, self.choice
        if not (rounds := evaluated_rounds(run)):
            raise InputError(f"{run.path} has no evaluated round yet. Let one finish.")
        if not choice:
            return reported_round(run)
        if not choice.isdecimal() or int(choice) > rounds[-1]:
            raise InputError(f"{run.path} has no evaluated round {choice}. Use 0 to {rounds[-1]}.")
        return int(choice)

    def open(self, reader: Reader, beside: Sequence[str]) -> EvalResult:
        round_, split = self.round(), self.split or self._shared_split(beside)
        result = open_round(self.run, round_, reader, split)
        return result if self.choice else result.with_caveats(stand_in_caveats(self.run))

    def _shared_split(self, beside: Sequence[str]) -> str:
        """The rounds of one run that a command shows together have the same settings."""
        others = filter(None, map(self.parse, beside))
        same_run = [self, *(other for other in others if other.run.path.samefile(self.run.path))]
        if any(each.split in ("dev", "test") for each in same_run):
            return "test"
        return reported_split(self.run, [each.round() for each in same_run])


def open_results(reference: str, reader: Reader, beside: Sequence[str] = ()) -> list[EvalResult]:
    """`beside` names the results that are shown with it."""
    whole, beside = _without_best_of(reference), list(map(_without_best_of, beside))
    if whole != reference:
        return [as_best_of(result) for result in open_results(whole, reader, beside)]
    if round_ := RoundReference.parse(reference):
        return [round_.open(reader, beside)]
    path, choice = _path_and_choice(reference)
    results = reader.results(path)
    if not (chosen := [r for r in results if not choice or fold(r.name) == fold(choice)]):
        raise InputError(f"{path} has no model {choice}. It has {_names(results)}.")
    return chosen


def open_one(reference: str, reader: Reader) -> EvalResult:
    return only_result(reference, open_results(reference, reader))


def only_result(reference: str, results: Sequence[EvalResult]) -> EvalResult:
    first, *others = results
    if others:
        raise InputError(
            f"{reference} holds several models: {_names(results)}. "
            f"Choose one, as in {reference}:{first.name}."
        )
    return first


def open_each(references: Sequence[str], reader: Reader) -> dict[str, list[EvalResult]]:
    """Open results that are shown together, so that no two have the same name."""
    opened: dict[str, list[EvalResult]] = {reference: [] for reference in references}
    named = [(r, result) for r in opened for result in open_results(r, reader, list(opened))]
    for (reference, _), result in zip(named, _told_apart(named), strict=True):
        opened[reference].append(result)
    return opened


def open_all(references: Sequence[str], reader: Reader) -> list[EvalResult]:
    return [result for results in open_each(references, reader).values() for result in results]


@dataclass(frozen=True)
class TrainedRound:
    run: RunFolder
    record: RunRecord
    round: int


def round_of(result: EvalResult) -> TrainedRound | None:
    """Return the round of a run whose videos a result has."""
    within = result.videos and WITHIN_A_RUN.fullmatch(result.videos.resolve().parent.as_posix())
    if within and (record := (run := RunFolder(Path(within[1]))).record()):
        return TrainedRound(run, record, int(within[2]))
    return None


def trained_round(result: EvalResult) -> TrainedRound | None:
    return found if (found := round_of(result)) and found.round else None


def trained_rounds(result: EvalResult) -> list[TrainedRound]:
    """Return `trained_round` of each seed that has one."""
    return [found for seed in result.each_seed if (found := trained_round(seed))]


def open_round(run: RunFolder, round_: int, reader: Reader, split: str = "test") -> EvalResult:
    require_scores_of(run, round_, split)
    folder, record = run.evaluation(round_, split), run.record()
    name = f"{run.path.resolve().name}:{round_}"
    if split == "dev":
        name += " on dev"
    result = reader.evaluation(folder, name)
    caveats = run.caveats(round_) + (settings_caveats(record, split) if record else [])
    return result.with_caveats(caveats)


def reported_round(run: RunFolder) -> int:
    """Return the best round on dev. Until that has test scores, the best that has them."""
    best = best_round(run) or 0
    if not run.skipped_test(best):
        return best
    dev = dev_overalls(run)
    tested = (n for n in evaluated_rounds(run, "test") if n and n in dev)
    return max(tested, key=dev.__getitem__, default=0)


def stand_in_caveats(run: RunFolder) -> list[Caveat]:
    """Say if `reported_round` is not the round that dev chose."""
    if (best := best_round(run) or 0) == (shown := reported_round(run)):
        return []
    text = (
        f"Round {best} is the best on dev, but gets test scores only at the end of the run. "
        f"Round {shown} is shown instead."
    )
    return [Caveat(text=text)]


def settings_caveats(record: RunRecord, split: str) -> list[Caveat]:
    """Say if the run has a final evaluation, and these scores are not from it."""
    if split == FINAL or not record.settings_of(FINAL):
        return []
    return [label("not the final evaluation")]


def describe_settings(record: RunRecord, split: str) -> str:
    table = record.settings_of(split)
    size = f"{table['width']} x {table['height']}" if table["height"] else "the default size"
    return f"{table['steps']} steps at {size}{', stepwise' if table.get('stepwise') else ''}"


def find_task(ids: Sequence[str], name: str, flag: str, where: str) -> str:
    """An exact id wins over another spelling of an id, and that wins over the start of an id."""
    start = f"{fold(name)}_".lstrip("0")
    named = (
        [id_ for id_ in ids if id_ == name]
        or [id_ for id_ in ids if fold(id_) == fold(name)]
        or [id_ for id_ in ids if f"{fold(id_)}_".lstrip("0").startswith(start)]
    )
    if len(named) != 1:
        raise InputError(
            f"{flag} is {name}, which matches {len(named)} tasks of {where}. "
            f"Give one task's id, such as {ids[0]}."
        )
    return named[0]


def _path_and_choice(reference: str) -> tuple[Path, str]:
    if ":" in reference and not Path(reference).exists():
        head, _, choice = reference.rpartition(":")
        return Path(head), choice
    return Path(reference), ""


def _without_best_of(reference: str) -> str:
    _, choice = _path_and_choice(reference)
    return reference.rpartition(":")[0] if fold(choice) == fold(BEST_OF) else reference


def _told_apart(named: Sequence[tuple[str, EvalResult]]) -> list[EvalResult]:
    """Add the path to the name of each result whose name is not unique."""
    uses = Counter(result.name for _, result in named)
    results = [
        replace(
            result, name=path if path.rstrip("/").endswith(result.name) else f"{path}:{result.name}"
        )
        if uses[result.name] > 1
        else result
        for path, result in named
    ]
    if len({result.name for result in results}) < len(results):
        raise InputError(f"A result is named twice among {_names(results)}. Leave one out.")
    return results


def _names(results: Sequence[EvalResult]) -> str:
    return ", ".join(result.name for result in results)
