"""Make one row of several results, if they are different seeds of one method."""

from collections.abc import Sequence
from itertools import combinations

from labinstruct.analysis.comparison import shared_tasks, unlike_settings
from labinstruct.analysis.pooling import pooled
from labinstruct.caveats import Caveat
from labinstruct.errors import InputError
from labinstruct.eval.entries import Entry
from labinstruct.eval.samples import Sample
from labinstruct.origin import differences
from labinstruct.reward.judges import Identity

SEPARATE_ROWS = "Give them as separate results, with a space between them."


def pool_seeds(seeds: Sequence[Entry], caveats: Sequence[Caveat] = ()) -> Entry:
    for first, second in combinations(seeds, 2):
        if difference := _difference(first, second):
            raise not_one_method(first, second, difference)
        if _are_one_result(first, second):
            raise InputError(
                f"{first.name} and {second.name} are the same result, so they cannot count as two "
                "seeds. Name only one of them, or evaluate with different seeds."
            )
    board = pooled({seed.name: seed.board for seed in seeds})
    name = ", ".join(seed.name for seed in seeds)
    if not board.judged:
        raise InputError(f"No task was judged in all of {name}. Finish their evaluations.")
    adapters = [seed.board.maker["adapter"] for seed in seeds if "adapter" in seed.board.maker]
    if len(set(adapters)) < len(adapters):
        text = (
            f"The seeds {name} repeat an adapter, so their spread understates that of training "
            "again."
        )
        caveats = [*caveats, Caveat(text=text)]
    return Entry(name, board.with_caveats(caveats), seeds[0].videos, seeds=tuple(seeds))


def not_one_method(first: Entry, second: Entry, difference: str) -> InputError:
    return InputError(
        f"{first.name} and {second.name} are not seeds of one method: {difference}. {SEPARATE_ROWS}"
    )


def _difference(first: Entry, second: Entry) -> str | None:
    one, other = first.board, second.board
    if not len(one.tasks) == len(other.tasks) == len(shared_tasks(first, second)):
        return "they were evaluated on different tasks"
    if one.judges != other.judges or _choosers(first) != _choosers(second):
        return "they had different judges"
    if ("adapter" in one.maker) != ("adapter" in other.maker):
        return "only one of them has an adapter"
    wanted = dict.fromkeys(other.maker) | one.maker | {"adapter": other.maker.get("adapter")}
    if changed := differences(other.maker, wanted):
        return f"the second was made with {changed}"
    if keys := unlike_settings(first, second):
        return f"they were generated with different settings ({', '.join(keys)})"
    if one.instructions != other.instructions:
        return "they were given different instructions"
    if one.samples_per_task != other.samples_per_task:
        return "they have different numbers of samples for each task"
    return None


def _choosers(entry: Entry) -> Sequence[Identity]:
    """In a best-of-N row, the judge that chose may not be the one that scored."""
    return entry.best_of.chooser.judges if entry.best_of else entry.board.judges


def _are_one_result(first: Entry, second: Entry) -> bool:
    """A copy is one, and so are the same videos when they are judged again."""
    one, other = _judged_samples(first), _judged_samples(second)
    shared = one.keys() & other.keys()
    return bool(shared) and all(_are_one_video(one[key], other[key]) for key in shared)


def _judged_samples(entry: Entry) -> dict[str, Sample]:
    """A best-of-N row has one video of each task, whose sample number may be any."""
    by_task = entry.board.samples_per_task == 1
    return {s.task.id if by_task else s.name: s for s in entry.board.samples if s.answers}


def _are_one_video(one: Sample, other: Sample) -> bool:
    if one.origin and other.origin:
        return one.origin.fingerprint == other.origin.fingerprint
    return one.answers == other.answers
