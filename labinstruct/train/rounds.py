"""Which rounds of a run have been evaluated, and which of them dev chooses."""

from itertools import count, takewhile
from statistics import fmean

from labinstruct.errors import InputError
from labinstruct.eval.evaluation import SCORES, saved_scores
from labinstruct.train.run_folder import RunFolder


def evaluated_rounds(run: RunFolder) -> list[int]:
    return list(takewhile(lambda n: (run.evaluation(n, "test") / SCORES).exists(), count()))


def dev_overalls(run: RunFolder) -> dict[int, float]:
    """On the tasks that every round has verdicts for, so that no round wins by a failure."""
    tasks = {n: saved_scores(run.evaluation(n, "dev")).tasks for n in evaluated_rounds(run)}
    common = set.intersection(*map(set, tasks.values())) if tasks else set()
    if tasks and not common:
        raise InputError(f"No dev task of {run.path} was judged in every round. Run train again.")
    return {n: fmean(scores[task]["overall"] for task in common) for n, scores in tasks.items()}


def best_round(run: RunFolder) -> int | None:
    """Of those with a checkpoint. Test chooses nothing."""
    dev = dev_overalls(run)
    return max((n for n in dev if run.checkpoint(n).exists()), key=dev.__getitem__, default=None)
