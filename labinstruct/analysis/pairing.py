"""Pair two sets of verdicts video by video, and check that each pair is about one video."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from labinstruct.errors import InputError
from labinstruct.eval.rating_study import model_folder_name
from labinstruct.eval.result import EvalResult, unjudged_in
from labinstruct.eval.rules import AGREE
from labinstruct.eval.samples import Sample
from labinstruct.eval.spec import EvalSpec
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
    notes = []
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
        sides = map(_spec_of, zip(*pairs, strict=True))
        specs = zip((first.name, second.name), sides, strict=True)
        AGREE.require_alike(specs, "Judge or rate the same videos, by the same checklists.")
    return PairedModel(first, second, pairs)


def _spec_of(samples: Sequence[Sample]) -> EvalSpec:
    tasks: dict[str, dict[str, object]] = {}
    for sample in samples:
        tasks[sample.name] = {"checklist": sample.task.checklist}
        if origin := sample.origin:
            tasks[sample.name] |= {"video": origin.fingerprint}
            tasks[sample.name] |= {"content": origin.content} if origin.content else {}
    return EvalSpec(tasks=tasks)
