"""Make one row of several results, if they are different seeds of one method."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from labinstruct.caveats import Caveat
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import POOL
from labinstruct.eval.samples import Sample
from labinstruct.eval.spec import EvalSpec

SEPARATE_ROWS = "Give them as separate results, with a space between them."


def pool_seeds(seeds: Sequence[EvalResult], caveats: Sequence[Caveat] = ()) -> EvalResult:
    POOL.require_alike([(seed.name, _method_of(seed)) for seed in seeds], SEPARATE_ROWS)
    for first, second in combinations(seeds, 2):
        if _are_one_result(first, second):
            raise InputError(
                f"{first.name} and {second.name} are the same result, so they cannot count as two "
                "seeds. Name only one of them, or evaluate with different seeds."
            )
    board = EvalResult.pooled(seeds)
    name = board.name
    if not board.judged:
        raise InputError(f"No task was judged in all of {name}. Finish their evaluations.")
    adapters = [seed.system["adapter"] for seed in seeds if "adapter" in seed.system]
    if len(set(adapters)) < len(adapters):
        text = (
            f"The seeds {name} repeat an adapter, so their spread understates that of training "
            "again."
        )
        caveats = [*caveats, Caveat(text=text)]
    return board.with_caveats(caveats)


def not_one_method(first: EvalResult, second: EvalResult, difference: str) -> InputError:
    return InputError(
        f"{first.name} and {second.name} are not seeds of one method: {difference}. {SEPARATE_ROWS}"
    )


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


def _judged_samples(entry: EvalResult) -> dict[str, Sample]:
    """A best-of-N row has one video of each task, whose sample number may be any."""
    by_task = entry.samples_per_task == 1
    return {s.task.id if by_task else s.name: s for s in entry.samples if s.answers}


def _are_one_video(one: Sample, other: Sample) -> bool:
    if one.origin and other.origin:
        return one.origin.fingerprint == other.origin.fingerprint
    return one.answers == other.answers
