"""Best of N: one judge chooses a video of each task, and a second judge scores it.

Verdicts that chose never score the choice, because it also selects their mistakes.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from labinstruct.caveats import Caveat, CaveatKind
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Metrics, Sample
from labinstruct.eval.summary import VIEWS, Summary, bounds_of, in_view, views_to_json
from labinstruct.reward.scoring import METRICS, merit
from labinstruct.reward.verdicts import Failure


def expected_best(ranked: Sequence[Metrics], n: int) -> Metrics:
    """Average the best of `n` videos over all subsets of that size. `ranked` has the best first.

    A video is the best of each subset whose other n - 1 videos all rank below it.
    """
    count = len(ranked)
    shares = [math.comb(count - 1 - rank, n - 1) / math.comb(count, n) for rank in range(count)]
    return {
        name: math.fsum(share * video[name] for share, video in zip(shares, ranked, strict=True))
        for name in METRICS
    }


@dataclass(frozen=True)
class BestOf:
    """Both results are about the same videos."""

    chooser: EvalResult
    scorer: EvalResult

    @property
    def n(self) -> int:
        return self.chooser.samples_per_task

    @property
    def same_judge(self) -> bool:
        """Whether the second judge is the first, asked afresh."""
        chose, scored = (
            {str(judge.model_copy(update={"votes": 1})) for judge in side.judges}
            for side in (self.chooser, self.scorer)
        )
        return bool(chose & scored)

    @cached_property
    def chosen(self) -> EvalResult:
        """The scores of the chosen videos, one for each task."""
        samples = [
            self._failed.get(task.id) or self._ranked[task.id][0] for task in self.chooser.tasks
        ]
        return replace(
            self.chooser,
            samples=samples,
            judges=self.scorer.judges,
            caveats=[self._caveat, *self.chooser.caveats],
            system={**self.chooser.system, "best_of": self.n},
            best_of=None,
        )

    @cached_property
    def by_n(self) -> dict[int, dict[str, Summary]]:
        """The summaries of each view, for each N. N = 1 is the mean, and the last is `chosen`."""
        metrics = {
            id_: [sample.metrics for sample in ranked if sample.metrics]
            for id_, ranked in self._ranked.items()
        }
        tasks, curve = self.chooser.tasks, {}
        for n in range(1, self.n + 1):
            best = {id_: expected_best(ranked, n) for id_, ranked in metrics.items()}
            bounds = {task.id: bounds_of(best.get(task.id)) for task in tasks}
            curve[n] = {view: Summary.of(in_view(tasks, view), best, bounds) for view in VIEWS}
        return curve

    def to_json(self) -> dict[str, Any]:
        return {
            "n": self.n,
            **views_to_json(self.chosen.views, every_mean=True),
            "same_judge": self.same_judge,
            "chosen_by": [judge.model_dump() for judge in self.chooser.judges],
            "scored_by": [judge.model_dump() for judge in self.scorer.judges],
            "by_n": [{"n": n, **views_to_json(views)} for n, views in self.by_n.items()],
            "chosen": {id_: ranked[0].number for id_, ranked in self._ranked.items()},
            "tasks": self.chosen.judged,
            "unjudged": self.chosen.unjudged,
            "notes": self.chosen.notes,
        }

    @cached_property
    def _failed(self) -> dict[str, Sample]:
        """A task counts only if all its videos are judged: the best of fewer would be lower."""
        failed: dict[str, Sample] = {}
        for judge, side in (("judge", self.chooser), ("second judge", self.scorer)):
            for sample in side.samples:
                if sample.failure is not None:
                    reason = f"sample {sample.number} lacks the {judge}'s verdicts"
                    failure = Failure.of(f"{reason}: {sample.failure}")
                    failed.setdefault(sample.task.id, Sample(sample.task, 1, failure))
        return failed

    @cached_property
    def _ranked(self) -> dict[str, list[Sample]]:
        """Each complete task's samples with the scorer's verdicts, in the chooser's order."""
        scored = {sample.name: sample for sample in self.scorer.samples}
        complete = (sample for sample in self.chooser.samples if sample.task.id not in self._failed)
        ranked = defaultdict(list)
        for sample in sorted(complete, key=_preference):
            ranked[sample.task.id].append(scored[sample.name])
        return dict(sorted(ranked.items()))

    @property
    def _caveat(self) -> Caveat:
        chooser, scorer = (
            ", ".join(judge.model for judge in side.judges) for side in (self.chooser, self.scorer)
        )
        text = (
            f"The judge {chooser} chose the best of {self.n} videos for each task, and "
            f"{'the same judge, asked afresh,' if self.same_judge else scorer} scored it."
        )
        return Caveat(kind=CaveatKind.BEST_OF, text=text)


def _preference(sample: Sample) -> tuple[float, float, int]:
    overall, share = merit(sample.answers)
    return -overall, -share, sample.number
