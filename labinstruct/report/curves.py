"""Overlay the curves of several runs, against rounds and against what their training cost."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import RANK
from labinstruct.eval.summary import Number
from labinstruct.models.settings import GenerationParams
from labinstruct.progress import printable
from labinstruct.report.charts import Chart
from labinstruct.report.document import VIEW_TITLES
from labinstruct.runs.folder import FINAL, evaluated_rounds
from labinstruct.runs.metrics_file import MetricsFile, Row, seconds_of, steps_in
from labinstruct.runs.results import TrainedRound, open_round, trained_rounds

logger = logging.getLogger(__name__)

MOST_MINUTES = 120


@dataclass(frozen=True)
class Training:
    """The runs of one row: one for each seed."""

    runs: Sequence[TrainedRound]
    reader: Reader

    @cached_property
    def steps(self) -> list[list[Row]]:
        return [steps_in(MetricsFile(each.run.metrics).rows) for each in self.runs]

    @property
    def has_every_step(self) -> bool:
        return all(steps and len(steps) == steps[-1]["step"] for steps in self.steps)

    def rounds(self, split: str) -> dict[int, EvalResult]:
        """Open the rounds that every seed has evaluated."""
        runs = [each.run for each in self.runs]
        reader = self.reader if split == "test" else replace(self.reader, data=None)
        results = {}
        for round_ in sorted(set.intersection(*(set(evaluated_rounds(r, split)) for r in runs))):
            try:
                seeds = [open_round(run, round_, reader, split) for run in runs]
            except InputError as error:  # the rounds that the user named are intact
                logger.warning(printable(f"The curve on {split} lacks round {round_}: {error}"))
                continue
            results[round_] = EvalResult.pooled(seeds)
        return results

    def judge_calls(self, round_: int) -> float:
        votes = self.runs[0].record.recipe.model_dump()["judge"]["votes"]
        rollouts = ([step.get("train/rollouts", 0) for step in s] for s in self._until(round_))
        return float(votes * fmean(max(counts, default=0) for counts in rollouts))

    def seconds(self, round_: int, of_each_gpu: bool) -> float:
        return fmean(
            sum(seconds_of(step) * (step["time/gpus"] if of_each_gpu else 1) for step in steps)
            for steps in self._until(round_)
        )

    def rewards(self) -> list[tuple[float, float]]:
        """The mean reward of each step that every seed has taken."""
        key = "train/reward"
        seeds = [{step["step"]: step[key] for step in steps if key in step} for steps in self.steps]
        shared = sorted(set.intersection(*map(set, seeds)))
        return [(step, fmean(seed[step] for seed in seeds)) for step in shared]

    def _until(self, round_: int) -> list[list[Row]]:
        return [[step for step in steps if step["round"] <= round_] for steps in self.steps]


class Curves:
    """A row that was trained has a curve. Any other row is a horizontal line."""

    def __init__(self, results: Sequence[EvalResult], reader: Reader) -> None:
        self._results = results
        self._trainings: dict[str, Training] = {}
        self._curve_of: dict[str, str] = {}
        by_runs: dict[frozenset[Path], list[EvalResult]] = {}
        for result in results:
            runs = trained_rounds(result)
            # The rounds of a run hold the mean over its samples, and not their best.
            if len(runs) == len(result.each_seed) and "best_of" not in result.system:
                by_runs.setdefault(frozenset(each.run.path for each in runs), []).append(result)
        for rows in by_runs.values():
            name = _curve_name(rows, taken=[*self._trainings, *(row.name for row in results)])
            self._trainings[name] = Training(trained_rounds(rows[0]), reader)
            self._curve_of |= {row.name: name for row in rows}

    @cached_property
    def legend(self) -> list[EvalResult]:
        """The rows under the names of their curves. Every chart lists all, to keep its colours."""
        named = {self._curve_of.get(row.name, row.name): row for row in self._results}
        return [replace(row, name=name) for name, row in named.items()]

    @cached_property
    def on_test(self) -> list[Chart]:
        """Overall against rounds, judge calls and time. A chart without a curve is left out."""
        trainings = self._trainings
        rounds = {name: training.rounds("test") for name, training in trainings.items()}
        charts = [self._chart("test", rounds, "round", lambda _, round_: round_)]

        costed = {name: rounds[name] for name in trainings if trainings[name].has_every_step}
        charts.append(self._chart("test", costed, "judge calls in training", Training.judge_calls))
        on_gpus = all(
            step.get("time/gpus") for name in costed for s in trainings[name].steps for step in s
        )
        seconds = (trainings[name].seconds(n, on_gpus) for name in costed for n in costed[name])
        unit, size = (
            ("hours", 3600) if max(seconds, default=0) > 60 * MOST_MINUTES else ("minutes", 60)
        )
        label = f"GPU {unit} of training" if on_gpus else f"wall-clock {unit} of training"
        charts.append(self._chart("test", costed, label, lambda t, n: t.seconds(n, on_gpus) / size))
        return [chart for chart in charts if any(chart.lines.values())]

    @property
    def charts(self) -> list[Chart]:
        trainings = self._trainings
        dev = {name: training.rounds("dev") for name, training in trainings.items()}
        rewards = {
            row.name: trainings[row.name].rewards() if row.name in trainings else []
            for row in self.legend
        }
        return [
            *self.on_test,
            self._chart("dev", dev, "round", lambda _, round_: round_),
            Chart("Training reward", "step", rewards),
        ]

    def _chart(
        self,
        split: str,
        rounds: dict[str, dict[int, EvalResult]],
        x_label: str,
        x_of: Callable[[Training, int], float],
    ) -> Chart:
        lines: dict[str, list[tuple[float, ...]]] = {row.name: [] for row in self.legend}
        bands = {}
        for name, by_round in rounds.items():
            points = [(x_of(self._trainings[name], n), _overall(r)) for n, r in by_round.items()]
            if any(x for x, _ in points):  # supervised training calls no judge
                lines[name] = [(x, y.value) for x, y in points if y.value is not None]
                bands[name] = [(x, *y.interval) for x, y in points if y.interval]
        starts = [next(iter(rounds[name].values())) for name in bands]
        marks, levels = {}, {}
        for row in self._results:
            if (curve := self._curve_of.get(row.name)) in bands:
                first, *others = {each.round for each in trained_rounds(row)}
                if curve != row.name and not others:
                    marks[row.name] = x_of(self._trainings[curve], first)
            elif (overall := _overall(row).value) is not None and all(
                _are_alike(row, start) for start in starts
            ):
                lines[row.name], levels[row.name] = [], overall
        return Chart(self._title(split), x_label, lines, None, bands, marks, levels)

    def _title(self, split: str) -> str:
        title = f"Overall on {split}"
        levels = {task.level for result in self._results for task in result.tasks}
        if len(levels) == 1:
            title += f", {VIEW_TITLES[levels.pop()]}"
        if any(each.record.settings_of(FINAL) for t in self._trainings.values() for each in t.runs):
            title += ", at the settings of [eval]"
        return title


def _curve_name(rows: Sequence[EvalResult], taken: Sequence[str]) -> str:
    """A curve has all the rounds of its runs, so the name of one round does not fit it."""
    runs = trained_rounds(rows[0])
    if len(rows) == 1 and not rows[0].name.endswith(tuple(f":{each.round}" for each in runs)):
        return rows[0].name
    name = ", ".join(each.run.path.name for each in runs)
    return f"the run of {rows[0].name}" if name in taken else name


def _overall(result: EvalResult) -> Number:
    return result.views["pooled"].number()


def _are_alike(result: EvalResult, other: EvalResult) -> bool:
    """A line from other tasks or settings, as of a final evaluation, would mislead."""
    is_one_model = result.system.get("revision", "") == other.system.get("revision")
    rule = (
        replace(RANK, equal=(*RANK.equal, *GenerationParams.model_fields)) if is_one_model else RANK
    )
    return not rule.broken_by(result.spec, other.spec)
