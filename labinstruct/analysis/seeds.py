"""Make one row of several results, if they are different seeds of one method."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from operator import eq

from labinstruct.caveats import label
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import POOL
from labinstruct.eval.samples import Sample
from labinstruct.eval.spec import EvalSpec
from labinstruct.plugins import same_code
from labinstruct.runs.folder import RunFolder, evaluated_rounds
from labinstruct.runs.metrics_file import MetricsFile
from labinstruct.runs.recipe_keys import FINGERPRINTED, SEEDS, experiment_of
from labinstruct.runs.results import TrainedRound, reported_round, round_of, trained_round
from labinstruct.runs.stops_file import StopsFile

SEPARATE_ROWS = "Give them as separate results, with a space between them."


def pool_seeds(seeds: Sequence[EvalResult]) -> EvalResult:
    trained = [(seed, found) for seed in seeds if (found := trained_round(seed))]
    for (first, one), (second, other) in combinations(trained, 2):
        if difference := _difference_in_training(one, other):
            raise _not_one_method(first, second, difference)
    POOL.require_alike([(seed.name, _method_of(seed)) for seed in seeds], SEPARATE_ROWS)
    for first, second in combinations(seeds, 2):
        if _are_one_result(first, second):
            raise InputError(
                f"{first.name} and {second.name} are the same result, so they cannot count as two "
                "seeds. Name only one of them, or evaluate with different seeds."
            )
        if (adapter := _trained_adapter(first)) and adapter == _trained_adapter(second):
            raise _not_one_method(first, second, "they have the same adapter")
    result = EvalResult.pooled(sorted(seeds, key=lambda seed: [n or 0 for n in _seeds_of(seed)]))
    if not result.judged:
        raise InputError(f"No task was judged in any of {result.name}. Finish their evaluations.")
    keys = {frozenset(experiment_of(found.record)) for _, found in trained}
    is_known = (len(trained), len(keys)) == (len(seeds), 1) or all(
        seed.system and not _trained_adapter(seed) for seed in seeds
    )
    return result if is_known else result.with_caveats([label("recipes unchecked")])


def paired_seeds(first: EvalResult, second: EvalResult) -> list[int]:
    """Return the seeds of two pooled rows, if both have the same: of training, or else of noise."""
    one, other = (zip(*map(_seeds_of, row.seeds), strict=True) for row in (first, second))
    for ours, theirs in zip(one, other, strict=False):
        if ours == theirs and len({*ours} - {None}) == len(ours):
            return list(ours)
    return []


def _seeds_of(result: EvalResult) -> tuple[int | None, int | None]:
    """The seed of its run and the seed of its videos' noise, where they are known."""
    found, whole = round_of(result), result.best_of.chooser if result.best_of else result
    metas = (sample.video.meta for sample in whole.samples if sample.video and sample.number == 1)
    return experiment_of(found.record)["seed"] if found else None, next(metas, {}).get("seed")


def _trained_adapter(seed: EvalResult) -> str | None:
    """The adapter with which a run begins is part of its base model."""
    found = round_of(seed)
    return None if found and not found.round else seed.system.get("adapter")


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


def _difference_in_training(one: TrainedRound, other: TrainedRound) -> str | None:
    if one.record.id == other.record.id:
        return "they are rounds of one run" if one.round != other.round else None
    first, second = experiment_of(one.record), experiment_of(other.record)
    fingerprints = [*one.record.inputs.values(), *one.record.reward_code.values()]
    for key, value in first.items():
        are_same = same_code if value in fingerprints else eq
        if key not in (*SEEDS, *FINGERPRINTED) and not are_same(value, second.get(key, value)):
            return f"{key} is {value!r} and {second[key]!r}"
    if bool(one.record.recipe.lora.init) != bool(other.record.recipe.lora.init):
        return "only one began with lora.init"
    if first["seed"] == second["seed"]:
        return f"both were trained with the seed {first['seed']}"
    if one.round == other.round:
        return None
    if any(each.round != reported_round(each.run) for each in (one, other)):
        return f"they are rounds {one.round} and {other.round}, and dev did not choose both"
    lengths = [evaluated_rounds(each.run)[-1] for each in (one, other)]
    if lengths[0] != lengths[1] and not _ended_early((one, other)[lengths[0] > lengths[1]].run):
        return f"dev chose among {lengths[0]} rounds and among {lengths[1]}"
    return None


def _ended_early(run: RunFolder) -> bool:
    return StopsFile(run.path).has_ended_at(MetricsFile(run.metrics).last_step)


def _not_one_method(first: EvalResult, second: EvalResult, difference: str) -> InputError:
    return InputError(
        f"{first.name} and {second.name} are not seeds of one method: {difference}. {SEPARATE_ROWS}"
    )
