"""Turn steps and evaluations into metrics, for metrics.jsonl, W&B, the terminal and the report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from statistics import fmean, pstdev
from typing import Any

from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import percent
from labinstruct.eval.summary import MAX_POINTS_OPEN, VIEWS, mean_metrics
from labinstruct.progress import printable
from labinstruct.report.run_report import write_run_report
from labinstruct.reward.terms import Reward
from labinstruct.runs.folder import FINAL
from labinstruct.runs.metrics_file import MetricsFile, Row, seconds_of, steps_in
from labinstruct.runs.stops_file import Stop
from labinstruct.train.monitor.wandb_logger import (
    WandbLogger,
    groups_table,
    histogram,
    sample_table,
)
from labinstruct.train.plan import Plan
from labinstruct.train.rollout import GroupRewards
from labinstruct.train.update import has_signal

logger = logging.getLogger(__name__)

RECENT_STEPS = 20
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
        self.metrics_file.add(row)
        self.wandb.log(row | self._media(round_, step, groups))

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
        row |= extra
        self.metrics_file.add(row)
        tables = {
            name: sample_table(round_, results[split], self.plan.evaluation(round_, split).videos)
            for split, name in SAMPLE_TABLES.items()
            if split in results
        }
        self.wandb.log(row | tables)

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

    def result(self, chosen: int) -> None:
        """Put the final scores in W&B's summary. Its own last values may be of another round."""
        summary: Row = {"round": chosen}
        for name, round_ in (("before", 0), ("after", chosen)):
            row = self.metrics_file.evaluation(round_) or {}
            final = (key for key in row if key.startswith(f"{FINAL}/"))
            summary |= {name + key.removeprefix(FINAL): row[key] for key in final}
        self.wandb.summarise(_prefixed("result", summary))

    def write_report(self) -> None:
        try:
            write_run_report(self.plan.folder, self.plan.folder.report, Reader())
        except InputError as error:  # a page that cannot be written must not end a run
            logger.warning(printable(f"The report was not written: {error}"))

    def _media(self, round_: int, step: int, groups: Sequence[GroupRewards]) -> dict[str, Any]:
        """What only W&B gets: each step's rewards, and a few groups' videos once in a round."""
        if not groups:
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
    videos = sum(len(group.rewards) for group in groups)
    least = sum(score["overall"] for score in scores) / videos
    if (open_points := 100 * (videos - len(scores)) / videos) > MAX_POINTS_OPEN:
        return {"overall_min": least, "overall_max": least + open_points}
    return dict(mean_metrics(scores) or {})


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
    return row | {"judged": len(result.judged), "judge_failures": len(result.unjudged)}


def _prefixed(prefix: str, metrics: Mapping[str, float]) -> Row:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
