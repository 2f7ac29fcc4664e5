"""Pair two sets of verdicts video by video, and check that each pair is about one video."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from labinstruct.analysis.comparison import shared_tasks
from labinstruct.errors import InputError
from labinstruct.eval.rating_study import model_folder_name
from labinstruct.eval.ratings_file import HUMAN
from labinstruct.eval.result import EvalResult, unjudged_in
from labinstruct.eval.samples import Sample
from labinstruct.schema import fold

Pair: TypeAlias = tuple[Sample, Sample]


@dataclass(frozen=True)
class PairedModel:
    first: EvalResult
    second: EvalResult
    videos: Sequence[Pair]
    """The verdicts of both sides on each video. A video has one pair for each of its raters."""


@dataclass(frozen=True)
class Pairing:
    models: Sequence[PairedModel]
    notes: Sequence[str]


def pair_results(first: Sequence[EvalResult], second: Sequence[EvalResult]) -> Pairing:
    """Pair what the two sides share, and name the models that they do not share."""
    models = [_paired(*results) for results in _match_models(first, second)]
    shared = [model for model in models if model.videos]
    if not shared:
        example = next(iter(unjudged_in([*first, *second]).items()), None)
        raise InputError(
            "No video has verdicts on both sides. Judge or rate the same videos on both."
            + (f" For example, {example[0]}: {example[1]}." if example else "")
        )
    used = {_key(result) for model in shared for result in (model.first, model.second)}
    left_out = {_key(r): r.name for r in (*second, *first) if _key(r) not in used}
    notes = [note for model in shared for note in _check_videos(model)]
    if left_out:
        notes.append(f"Models with no video judged by both: {', '.join(left_out.values())}.")
    return Pairing(models, notes)


def _key(result: EvalResult) -> str:
    return fold(model_folder_name(result.name))


def _match_models(
    first: Sequence[EvalResult], second: Sequence[EvalResult]
) -> list[tuple[EvalResult, EvalResult]]:
    """Pair the results of the two sides by name. If each side has one result, pair those."""
    if len(first) == len(second) == 1:
        return [(first[0], second[0])]
    if not (pairs := [(a, b) for a in first for b in second if _key(a) == _key(b)]):
        names = [", ".join(result.name for result in side) for side in (first, second)]
        raise InputError(
            f"No model is on both sides: the first has {names[0]}, and the second has "
            f"{names[1]}. Choose one model on each side, as PATH:MODEL."
        )
    return pairs


def _paired(first: EvalResult, second: EvalResult) -> PairedModel:
    if both := first.raters & second.raters:
        raise InputError(
            f"The answers in {min(both)} are on both sides, and would agree with themselves. "
            "Give each side its own raters, as in STUDY/RATER."
        )
    others = defaultdict(list)
    for sample in filter(lambda sample: sample.answers, second.samples):
        others[sample.name].append(sample)
    pairs = [(s, other) for s in first.samples if s.answers for other in others[s.name]]
    if pairs:
        shared_tasks(first, second)  # refuses different checklists
    return PairedModel(first, second, pairs)


def _check_videos(model: PairedModel) -> list[str]:
    """Refuse to pair a person's answers with another video's verdicts. Judges get a note."""
    first, second = model.first, model.second
    different, unknown = set(), set()
    for one, other in model.videos:
        if not (one.origin and other.origin):
            unknown.add(one.name)
        elif one.origin.fingerprint != other.origin.fingerprint:
            different.add(one.name)
    if HUMAN not in (*first.judges, *second.judges):
        if not different:
            return []
        return [
            f"{first.name} and {second.name} have different videos, so this is not the agreement "
            f"of two judges. Videos that differ: {len(different)}, such as {min(different)}."
        ]
    if different:
        raise InputError(
            f"{first.name} and {second.name} have different videos of {min(different)}. "
            "Give the evaluation or round whose videos were rated."
        )
    if unknown:
        return [
            f"Videos of {first.name} that were paired by name alone, because one side does not "
            f"record which video it saw: {len(unknown)}."
        ]
    return []
