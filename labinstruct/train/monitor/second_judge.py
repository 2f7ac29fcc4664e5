"""A second judge scores each round's dev videos, to show whether the first is being fooled.

It gives no reward and chooses no checkpoint.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist, fmean

from labinstruct.data.groups import source_of
from labinstruct.eval.evaluation import SCORES, Evaluation, SavedScores
from labinstruct.eval.intervals import mean_intervals
from labinstruct.eval.judging import try_judge
from labinstruct.eval.result import EvalResult
from labinstruct.eval.routine import complete, survey
from labinstruct.eval.rules import are_enough
from labinstruct.files import write_text
from labinstruct.models.settings import params_per_level
from labinstruct.reward.evaluator import Evaluator
from labinstruct.runs.folder import SECOND_DEV, SECOND_JUDGE
from labinstruct.runs.metrics_file import Row
from labinstruct.train.plan import Plan

# A stricter judge may rise less. It must rise by more than this share of the reward's gain.
MIN_SHARE_OF_GAIN = 0.25
# A reward at its ceiling cannot rise, and varies by about this many points.
NOISE_AT_CEILING = 1


@dataclass(frozen=True)
class DevScores:
    """Each dev task's Overall in one round, under both judges."""

    reward: Mapping[str, float]
    second: Mapping[str, float]

    @property
    def tasks(self) -> set[str]:
        return self.reward.keys() & self.second.keys()

    def gap(self, total: int) -> float | None:
        if not are_enough(len(self.tasks), total):
            return None
        return fmean(self.reward[task] - self.second[task] for task in sorted(self.tasks))


def alarm(rounds: Sequence[DevScores], sources: Mapping[str, str], margin: float) -> str | None:
    """Compare the last round with each earlier one, since a judge may be fooled only late.

    All four means rest on the same tasks. `sources` has every task of dev.
    """
    *earlier, now = rounds
    # Bonferroni's correction. Without it, noise would stop up to half of all runs of ten rounds.
    tail = 0.025 / max(1, math.comb(len(rounds), 2))
    widening = NormalDist().inv_cdf(tail) / NormalDist().inv_cdf(0.025)
    for number, then in enumerate(earlier):
        if not are_enough(len(tasks := sorted(then.tasks & now.tasks)), len(sources)):
            continue
        gains = [(now.reward[t] - then.reward[t], now.second[t] - then.second[t]) for t in tasks]
        reward, second = map(fmean, zip(*gains, strict=True))
        if reward < -NOISE_AT_CEILING or second > MIN_SHARE_OF_GAIN * reward:
            continue
        if reward - second < margin:
            continue
        intervals = mean_intervals([[a - b] for a, b in gains], [sources[task] for task in tasks])
        growth = reward - second
        if intervals is None or growth > widening * (growth - intervals[0][0]):
            return (
                f"Alarm: from round {number} to {len(earlier)}, Overall on dev changed by "
                f"{reward:+.1f} under the reward's judge, and by {second:+.1f} under the second. "
                "The model may be fooling its judge."
            )
    return None


@dataclass(frozen=True)
class SecondJudge:
    plan: Plan
    evaluator: Evaluator

    def check(self) -> None:
        first = self.plan.evaluation(0, "dev").second
        survey(first, self.evaluator.identity)
        if not (first.folder / SCORES).exists():
            try_judge(self.evaluator, params_per_level(first.tasks, self.plan.evaluation_params))

    def judge(self, second: Evaluation, first: EvalResult) -> EvalResult:
        complete([found := survey(second, self.evaluator.identity, beside=first)], self.evaluator)
        return found.result()

    def compare(self, round_: int) -> Row:
        """Call this once both judges' scores are saved for this round and all earlier ones."""
        run, tasks = self.plan.folder, self.plan.held_out["dev"]
        folders = (run.evaluation(number, "dev") for number in range(round_ + 1))
        rounds = [DevScores(_overalls(dev), _overalls(dev / SECOND_JUDGE)) for dev in folders]
        sources = {task.id: source_of(task) for task in tasks}
        if message := alarm(rounds, sources, self.plan.recipe.alarm.margin):
            write_text(run.alarm_file(round_), message + "\n")
        else:
            run.alarm_file(round_).unlink(missing_ok=True)
        row = {"gap": rounds[-1].gap(len(tasks)), "alarm": int(bool(message))}
        return {f"{SECOND_DEV}/{key}": value for key, value in row.items() if value is not None}


def _overalls(evaluation: Path) -> dict[str, float]:
    return SavedScores.of(evaluation).overalls if (evaluation / SCORES).exists() else {}
