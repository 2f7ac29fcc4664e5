"""Make one row of several results, if they are different seeds of one method."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from labinstruct.caveats import Caveat
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import POOL
from labinstruct.eval.samples import Sample
from labinstruct.eval.spec import EvalSpec
from labinstruct.runs.recipe_keys import FINGERPRINTED, SEEDS, experiment_of
from labinstruct.runs.results import trained_round

SEPARATE_ROWS = "Give them as separate results, with a space between them."


def pool_seeds(seeds: Sequence[EvalResult]) -> EvalResult:
    caveats = _check_training(seeds)
    POOL.require_alike([(seed.name, _method_of(seed)) for seed in seeds], SEPARATE_ROWS)
    for first, second in combinations(seeds, 2):
        if _are_one_result(first, second):
            raise InputError(
                f"{first.name} and {second.name} are the same result, so they cannot count as two "
                "seeds. Name only one of them, or evaluate with different seeds."
            )
    result = EvalResult.pooled(seeds)
    if not result.judged:
        raise InputError(f"No task was judged in all of {result.name}. Finish their evaluations.")
    adapters = [seed.system["adapter"] for seed in seeds if "adapter" in seed.system]
    if len(set(adapters)) < len(adapters):
        text = (
            f"The seeds {result.name} repeat an adapter, so their spread understates that of "
            "training again."
        )
        caveats.append(Caveat(text=text))
    return result.with_caveats(caveats)


def _method_of(seed: EvalResult) -> EvalSpec:
    """In a best-of-N row, the judge that chose belongs to the method, like having an adapter."""
    system = dict(seed.system)
    if "adapter" in system:
        system["has_adapter"] = True
    if "best_of" in system and seed.best_of:
        system["chosen_by"] = ", ".join(map(str, seed.best_of.chooser.judges))
    return replace(seed.spec, system=system)


def _are_one_result(first: EvalResult, second: EvalResult) -> bool:
    """A copy is one, and so are the same videos when they are judged again."""
    one, other = _judged_samples(first), _judged_samples(second)
    shared = one.keys() & other.keys()
    return bool(shared) and all(_are_one_video(one[key], other[key]) for key in shared)


def _judged_samples(result: EvalResult) -> dict[str, Sample]:
    """A best-of-N row has one video of each task, whose sample number may be any."""
    by_task = result.samples_per_task == 1
    return {s.task.id if by_task else s.name: s for s in result.samples if s.answers}


def _are_one_video(one: Sample, other: Sample) -> bool:
    if one.origin and other.origin:
        return one.origin.fingerprint == other.origin.fingerprint
    return one.answers == other.answers


def _check_training(seeds: Sequence[EvalResult]) -> list[Caveat]:
    """Refuse seeds that were trained in different ways, and say what cannot be checked."""
    names = ", ".join(seed.name for seed in seeds)
    trained = [(seed, found) for seed in seeds if (found := trained_round(seed))]
    doubts: list[str] = []
    for (first, one), (second, other) in combinations(trained, 2):
        if one.record.id == other.record.id and one.round != other.round:
            raise _not_one_method(first, second, "they are rounds of one run")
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
            raise _not_one_method(first, second, f"{key} is {one[key]!r} and {other[key]!r}")
        else:
            yield f"not all of them record {key}"


def _not_one_method(first: EvalResult, second: EvalResult, difference: str) -> InputError:
    return InputError(
        f"{first.name} and {second.name} are not seeds of one method: {difference}. {SEPARATE_ROWS}"
    )
