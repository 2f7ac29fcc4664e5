"""A run's report: the test set before training and after the last round, with the curves."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from labinstruct.eval.entries import Entry, Reader
from labinstruct.eval.report.charts import Chart
from labinstruct.eval.report.html_report import write_report
from labinstruct.eval.summary import VIEW_TITLES
from labinstruct.runs.folder import SECOND_DEV, RunFolder, evaluated_rounds
from labinstruct.runs.metrics_file import MetricsFile, Row
from labinstruct.runs.results import open_round

COLLAPSE_METRICS = ("motion", "drift", "diversity")


def before_and_after(run: RunFolder, reader: Reader) -> list[Entry]:
    record = run.record()
    start = "Starting adapter" if record and record.recipe.lora.init else "Base model"
    names = {n: f"Round {n}" if n else start for n in (0, evaluated_rounds(run)[-1])}
    return [replace(open_round(run, n, reader), name=name) for n, name in names.items()]


def write_run_report(run: RunFolder, page: Path, reader: Reader, published: bool = False) -> None:
    title = f"{run.path.resolve().name}: the test set"
    charts = _charts(MetricsFile(run.metrics).rows)
    write_report(page, title, before_and_after(run, reader), charts, published)


def _charts(rows: Sequence[Row]) -> list[Chart]:
    def points(*keys: str) -> list[tuple[float, ...]]:
        return sorted(tuple(row[key] for key in keys) for row in rows if keys[-1] in row)

    def overall(split: str) -> Chart:
        keys = {VIEW_TITLES[view]: f"{split}/{view}/overall" for view in ("pooled", "L1", "L2")}
        lines = {name: points("round", key) for name, key in keys.items()}
        bands = {name: points("round", f"{key}_low", f"{key}_high") for name, key in keys.items()}
        return Chart(f"Overall on {split}", "round", lines, (0, 100), bands)

    def per_step(title: str, key: str, y_range: tuple[float, float] | None = None) -> Chart:
        return Chart(title, "step", {title: points("step", f"train/{key}")}, y_range)

    charts = [overall("test"), overall("dev")]
    judges = {"The reward's judge": "dev", "The second judge": SECOND_DEV}
    by_judge = {name: points("round", f"{key}/pooled/overall") for name, key in judges.items()}
    if all(by_judge.values()):
        charts.append(Chart("Both judges on dev", "round", by_judge, (0, 100)))

    charts.append(per_step("Training reward", "reward"))
    prefix = "train/reward/"
    terms = dict.fromkeys(key for row in rows for key in row if key.startswith(prefix))
    if len(terms) > 1:
        lines = {key.removeprefix(prefix): points("step", key) for key in terms}
        charts.append(Chart("Reward terms, before weighting", "step", lines))

    collapse = {name.capitalize(): points("step", f"train/{name}") for name in COLLAPSE_METRICS}
    return [
        *charts,
        per_step("KL to the base model", "kl"),
        per_step("Share of groups with no signal", "no_signal_share", (0, 1)),
        per_step("Clip fraction", "clip_fraction", (0, 1)),
        Chart("Pixel differences in rollouts, in %", "step", collapse),
    ]
