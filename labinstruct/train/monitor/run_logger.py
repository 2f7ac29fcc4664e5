"""Turn steps and evaluations into metrics, for metrics.jsonl, W&B, the terminal and the report."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from statistics import fmean, pstdev
from typing import Any

from labinstruct import migrations
from labinstruct.caveats import is_contaminated
from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import CONTAMINATED_LABEL, EvalResult
from labinstruct.eval.samples import percent
from labinstruct.eval.summary import VIEWS, Summary, bounds_of, mean_metrics
from labinstruct.llm.meter import used_so_far
from labinstruct.progress import printable
from labinstruct.report.run_report import write_run_report
from labinstruct.reward.judges.settings import USAGE_FOLDER
from labinstruct.reward.terms import Reward
from labinstruct.runs.folder import FINAL, SECOND_JUDGE, TEST_JUDGE
from labinstruct.runs.metrics_file import MetricsFile, Row, seconds_of, steps_in
from labinstruct.runs.stops_file import Stop
from labinstruct.train.monitor.wandb_charts import charts
from labinstruct.train.monitor.wandb_logger import (
    Figure,
    WandbLogger,
    groups_table,
    histogram,
    sample_table,
)
from labinstruct.train.monitor.wandb_results import log_artifacts, summary_of
from labinstruct.train.plan import Plan
from labinstruct.train.rollout import GroupRewards
from labinstruct.train.update import has_signal

logger = logging.getLogger(__name__)

RECENT_STEPS = 20
EVALUATION_SECONDS = ("time/evaluation", "time/final_evaluation")
SAMPLE_TABLES = {"test": "samples", FINAL: "final_samples"}


@dataclass(frozen=True)
class StepSeconds:
    rollout: float
    judge: float
    """The wait that remains after the last rollout, with the time that reward terms take."""
    update: float


@dataclass(frozen=True)
class RunLogger:
    plan: Plan
    metrics_file: MetricsFile
    wandb: WandbLogger
    gpus: int

    def __post_init__(self) -> None:
        """A resumed run defines its metrics again, and makes up for what a kill has lost."""
        rows, earlier = self.metrics_file.rows, self.wandb.earlier
        self.wandb.define(key for row in rows for key in row)
        for row in earlier.lost(rows) if earlier else ():
            self.wandb.log(row, {} if steps_in([row]) else self._charts())

    def step(
        self,
        round_: int,
        step: int,
        groups: Sequence[GroupRewards],
        update_metrics: Row,
        seconds: StepSeconds,
    ) -> None:
        """A step that samples no rollouts has no groups."""
        videos = sum(len(group.rewards) for group in groups)
        metrics: Row = {}
        if groups:
            metrics = {
                "rollouts": self._rollouts_before(step, videos) + videos,
                **_reward_metrics(groups),
                "no_signal_share": fmean(not has_signal(group.advantages) for group in groups),
                "passing_share": fmean(map(_ties_by_passing, groups)),
                **_video_metrics(groups),
            }
        row: Row = {"round": round_, "step": step} | _prefixed("train", metrics | update_metrics)
        row |= _prefixed("time", asdict(seconds) | {"gpus": self.gpus})
        row |= self._costs(row)
        self.metrics_file.add(row)
        self.wandb.log(row, self._media(round_, step, groups))

        logger.info(self._step_line(row))
        if failures := [reason for group in groups for reason in group.failures]:
            logger.info(
                f"  {len(failures)} of {videos} rollouts got no reward, and left their groups. "
                f"The first reason: {failures[0]}"
            )

    def evaluation(self, round_: int, results: Mapping[str, EvalResult], extra: Row) -> None:
        row: Row = {"round": round_, "step": round_ * self.plan.recipe.train.steps_per_round}
        for split, result in results.items():
            row |= _prefixed(split, _evaluation_metrics(result))
        earlier = self.metrics_file.evaluation(round_) or {}
        row |= extra | {"time/gpus": self.gpus}
        # Scores that come later still stand at what it cost to reach their round.
        row |= {key: earlier.get(key, cost) for key, cost in self._costs(row).items()}
        row |= {key: row[key] + earlier.get(key, 0) for key in EVALUATION_SECONDS if key in row}
        self.metrics_file.add(row)
        tables = {
            name: sample_table(round_, results[split], self.plan.evaluation(round_, split).videos)
            for split, name in SAMPLE_TABLES.items()
            if split in results and self.wandb.is_on
        }
        self.wandb.log(row, tables | self._charts())

        overalls = (
            f"{split} {result.views['pooled'].number()} "
            f"({len(result.judged)}/{len(result.tasks)} judged)"
            for split, result in results.items()
        )
        logger.info(f"Round {round_}, Overall: {', '.join(overalls)}")
        for alarm in self.plan.folder.alarms(round_) if "dev" in results else ():
            logger.info(alarm)

    def halt(self, stops: Sequence[Stop]) -> None:
        """A stop's text is in its error, so only an early end is logged here."""
        for stop in stops:
            self.wandb.alert(stop.key, stop.text)
            if stop.outcome == "ended":
                logger.info(stop.text)
        self.write_report()

    def finish(self) -> None:
        self._summarise(self._costs())
        if self.wandb.is_on:
            log_artifacts(self.wandb, self.plan)

    def write_report(self) -> None:
        if self.wandb.is_on:
            self._summarise({})
        try:
            write_run_report(self.plan.folder, self.plan.folder.report, Reader())
        except InputError as error:  # a page that cannot be written must not end a run
            logger.warning(printable(f"The report was not written: {error}"))

    def _summarise(self, more: Row) -> None:
        with suppress(InputError):  # the report reads the same files, and names the problem
            self.wandb.summarise(summary_of(self.plan.folder) | more)

    def _costs(self, *new: Row) -> Row:
        """Return the sums over the whole run, with rows that are not yet in its file."""
        judges = (self.plan.folder.path / name for name in ("", SECOND_JUDGE, TEST_JUDGE))
        gpu_seconds = sum(
            (seconds_of(row) + sum(row.get(key, 0) for key in EVALUATION_SECONDS))
            * row.get("time/gpus", self.gpus)
            for row in (*self.metrics_file.rows, *new)
        )
        return {
            "cost/judge_tokens": sum(used_so_far(each / USAGE_FOLDER).tokens for each in judges),
            "cost/gpu_hours": gpu_seconds / 3600,
        }

    def _charts(self) -> dict[str, Figure]:
        if not self.wandb.is_on:
            return {}
        rows = [migrations.charted_metrics(row) for row in self.metrics_file.rows]
        marks = [CONTAMINATED_LABEL] if is_contaminated(self.plan.caveats) else []
        return {key: Figure(figure) for key, figure in charts(rows, marks).items()}

    def _media(self, round_: int, step: int, groups: Sequence[GroupRewards]) -> dict[str, Any]:
        """What only W&B gets: each step's rewards, and a few groups' videos once in a round."""
        if not (groups and self.wandb.is_on):
            return {}
        rewards = [total for group in groups for total in group.totals if total is not None]
        media: dict[str, Any] = {"train/reward_histogram": histogram(rewards)}
        if step in (1, round_ * self.plan.recipe.train.steps_per_round):
            media["groups"] = groups_table(self.plan.folder.rollouts(round_, step))
        return media

    def _rollouts_before(self, step: int, per_step: int) -> float:
        """A run that stopped may have been resumed with another number of videos in a step."""
        last = next(reversed(steps_in(self.metrics_file.rows)), {"step": 0})
        return last.get("train/rollouts", 0) + (step - 1 - last["step"]) * per_step

    def _step_line(self, row: Row) -> str:
        parts = []
        if "train/reward" in row:
            parts.append(f"reward {row['train/reward']:.3f}")
            parts.append(f"no signal in {row['train/no_signal_share']:.0%} of groups")
        if "train/loss" in row:
            parts.append(f"loss {row['train/loss']:.3g}")
        if "train/kl" in row:
            parts.append(f"KL {row['train/kl']:.2g}")
        if "train/grad_norm" in row:
            parts.append(f"gradient norm {row['train/grad_norm']:.2g}")
        left = timedelta(seconds=round(self._seconds_left(row)))
        return f"  step {row['step']}: {', '.join(parts)}, {seconds_of(row):.1f} s, {left} left"

    def _seconds_left(self, now: Row) -> float:
        rows = self.metrics_file.rows
        steps = list(map(seconds_of, steps_in(rows)))
        # An evaluation that was resumed is short, so the longest one is the best guess.
        evaluation = max(row.get("time/evaluation", 0) for row in rows)
        final = max(row.get("time/final_evaluation", 0) for row in rows)
        rounds_left = self.plan.recipe.train.rounds - now["round"] + 1
        return (
            fmean(steps[-RECENT_STEPS:]) * (self.plan.steps - now["step"])
            + rounds_left * evaluation
            + final
        )


def _reward_metrics(groups: Sequence[GroupRewards]) -> Row:
    rewards = [each for group in groups for each in group.rewards if isinstance(each, Reward)]
    terms = {name: fmean(reward.terms[name] for reward in rewards) for name in rewards[0].terms}
    refusals = sum(sum(group.refused) for group in groups)
    totals = ([total for total in group.totals if total is not None] for group in groups)
    return {
        "reward": fmean(reward.total for reward in rewards),
        "reward_std": fmean(pstdev(of_group) for of_group in totals if of_group),
        **_prefixed("reward", terms),
        "judge_failures": sum(len(group.failures) for group in groups),
        "refusals": refusals,
        "term_failures": sum(len(group.scores) for group in groups) - len(rewards) + refusals,
    }


def _video_metrics(groups: Sequence[GroupRewards]) -> Row:
    row: Row = {}
    if measured := [group.collapse_metrics for group in groups if group.collapse_metrics]:
        row |= {name: fmean(group[name] for group in measured) for name in measured[0]}
    for view in VIEWS:
        if in_view := [group for group in groups if view in ("pooled", group.level)]:
            row |= _prefixed(view, {"groups": len(in_view), **_rollout_scores(in_view)})
    return row


def _rollout_scores(groups: Sequence[GroupRewards]) -> Row:
    """Return the means, or the bounds of Overall if the unjudged videos leave it open."""
    scores = [percent(score) for group in groups for score in group.scores]
    videos, mean = sum(len(group.rewards) for group in groups), mean_metrics(scores)
    low, high = (end["overall"] for end in bounds_of(mean, len(scores) / videos))
    summary = Summary(len(scores), videos, mean, bounds={"overall": (low, high)})
    return dict(summary.metrics or {"overall_min": low, "overall_max": high})


def _ties_by_passing(group: GroupRewards) -> bool:
    passes = {score.overall for score in group.scores} == {1}
    return passes and not has_signal(group.advantages)


def _evaluation_metrics(result: EvalResult) -> Row:
    row: Row = {}
    for view, summary in result.views.items():
        overall, figures = summary.number(), dict(summary.metrics or {})
        if overall.interval:
            figures["overall_low"], figures["overall_high"] = overall.interval
        if overall.value is None and overall.bounds:
            figures["overall_min"], figures["overall_max"] = overall.bounds
        row |= _prefixed(view, figures)
    for kind, groups in result.breakdowns.items():
        for name, summary in groups.items():
            if summary.metrics:  # W&B gives a meaning to dots, slashes and stars in a key
                row[f"{kind}/{re.sub(r'[./*]', '_', name)}/overall"] = summary.metrics["overall"]
    row["paper_protocol"] = int(not result.departures)
    return row | {"judged": len(result.judged), "judge_failures": len(result.unjudged)}


def _prefixed(prefix: str, metrics: Mapping[str, float]) -> Row:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
