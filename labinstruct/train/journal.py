"""Where a run's figures go: metrics.jsonl, W&B, the terminal and report.html."""

from collections.abc import Mapping

from labinstruct.eval.charts import Chart
from labinstruct.eval.report import write_report
from labinstruct.eval.samples import samples
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.eval.table import VIEW_TITLES, figure_text
from labinstruct.progress import console
from labinstruct.train.metrics import MetricsFile, Row
from labinstruct.train.plan import Plan
from labinstruct.train.tracking import Tracker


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
        self._tracker.log(
            row, samples(boards["test"], self._plan.evaluation(round_, "test").videos)
        )
        overalls = (
            f"{split} {figure_text(board, 'pooled', 'overall')} "
            f"({len(board.judged)}/{len(board.tasks)} judged)"
            for split, board in boards.items()
        )
        console.print(f"Round {round_}, pooled Overall: {', '.join(overalls)}")

    def report(self, round_: int) -> None:
        plan = self._plan
        start = "Starting adapter" if plan.recipe.lora.init else "Base model"
        stages = {f"Round {n}" if n else start: plan.evaluation(n, "test") for n in (0, round_)}
        title = f"{plan.folder.path.name}: the test set"
        write_report(plan.folder.report, title, stages, self._charts())

    def _charts(self) -> list[Chart]:
        def points(x: str, y: str) -> list[tuple[float, float]]:
            return sorted((row[x], row[y]) for row in self._metrics.rows if y in row)

        def overall(title: str, split: str) -> Chart:
            views = ("pooled", "L1", "L2")
            lines = {VIEW_TITLES[v]: points("round", f"{split}/{v}/overall") for v in views}
            return Chart(title, "round", lines, (0, 100))

        def per_step(title: str, key: str, y_range: tuple[float, float] | None = None) -> Chart:
            return Chart(title, "step", {title: points("step", f"train/{key}")}, y_range)

        return [
            overall("Overall on test", "test"),
            overall("Overall on dev", "dev"),
            per_step("Training reward", "reward"),
            per_step("KL to the base model", "kl"),
            per_step("Share of groups with no signal", "no_signal_share", (0, 1)),
            per_step("Clip fraction", "clip_fraction", (0, 1)),
        ]
