"""Where a run's figures go: metrics.jsonl, W&B, the terminal and report.html."""

from collections.abc import Mapping

from labinstruct.eval.entries import Reader
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.progress import console
from labinstruct.train.metrics_file import MetricsFile, Row
from labinstruct.train.plan import Plan
from labinstruct.train.run_report import write_run_report
from labinstruct.train.tracking import Tracker, sample_table


class Journal:
    """Kept by the main process alone."""

    def __init__(self, plan: Plan, metrics: MetricsFile, tracker: Tracker) -> None:
        self._plan, self._metrics, self._tracker = plan, metrics, tracker

    def step(self, row: Row) -> None:
        self._metrics.add(row)
        self._tracker.log(row)
        line = "  step {step}: reward {train/reward:.3f}, no signal in {train/no_signal_share:.0%}"
        failures = f", {row['train/judge_failures']} unjudged" * bool(row["train/judge_failures"])
        console.print(f"{line.format_map(row)} of groups{failures}")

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
        console.print(f"Round {round_}, pooled Overall: {', '.join(overalls)}")
        for alarm in self._plan.folder.alarms(round_):
            console.print(alarm, style="bold red")
            self._tracker.alert(alarm)

    def report(self) -> None:
        write_run_report(self._plan.folder, self._plan.folder.report, Reader())
