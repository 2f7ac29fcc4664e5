"""Where a run's figures go: metrics.jsonl, W&B, the terminal and report.html."""

import logging
from collections.abc import Mapping

from labinstruct.eval.entries import Reader
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.runs.metrics_file import MetricsFile, Row
from labinstruct.runs.report import write_run_report
from labinstruct.train.plan import Plan
from labinstruct.train.tracking import Tracker, sample_table

logger = logging.getLogger(__name__)


class RunLogger:
    """Kept by the main process alone."""

    def __init__(self, plan: Plan, metrics: MetricsFile, tracker: Tracker) -> None:
        self._plan, self._metrics, self._tracker = plan, metrics, tracker

    def step(self, row: Row) -> None:
        self._metrics.add(row)
        self._tracker.log(row)
        line = "  step {step}: reward {train/reward:.3f}, no signal in {train/no_signal_share:.0%}"
        failures = f", {row['train/judge_failures']} unjudged" * bool(row["train/judge_failures"])
        logger.info(f"{line.format_map(row)} of groups{failures}")

    def evaluation(self, row: Row, boards: Mapping[str, Scoreboard]) -> None:
        round_ = int(row["round"])
        self._metrics.add(row)
        videos = self._plan.evaluation(round_, "test").videos
        self._tracker.log(row | {"samples": sample_table(round_, boards["test"], videos)})
        overalls = (
            f"{split} {board.views['pooled'].number()} "
            f"({len(board.judged)}/{len(board.tasks)} judged)"
            for split, board in boards.items()
        )
        logger.info(f"Round {round_}, pooled Overall: {', '.join(overalls)}")
        for alarm in self._plan.folder.alarms(round_):
            logger.warning(alarm)
            self._tracker.alert(alarm)

    def report(self) -> None:
        write_run_report(self._plan.folder, self._plan.folder.report, Reader())
