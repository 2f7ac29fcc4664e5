"""The paper's scores for eight models, from its VLM judge and from its human raters."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from labinstruct.data.coverage import BENCHMARK_SIZE
from labinstruct.eval.summary import Summary
from labinstruct.reward.scoring import METRICS
from labinstruct.sheets import read_records

TABLE = Path(__file__).with_name("published_results.csv")
CREDIT = (
    "The published scores are from the paper “LabInstruct: Benchmarking Situated Instructional "
    "Video Generation for Lab Procedures” (CSU-JPG). The paper truncates its scores, and gives no "
    "intervals."
)


@dataclass(frozen=True)
class Published:
    name: str
    title: str
    judge: str
    views: dict[str, Summary]
    """The pooled view has only Overall."""


@cache
def published_results(judge: str) -> list[Published]:
    sizes = {str(level): tasks for level, (tasks, _) in BENCHMARK_SIZE.items()}
    sizes["pooled"] = sum(sizes.values())
    models: dict[str, Published] = {}
    for row in read_records(TABLE, ["model", "judge", "level"]).values():
        if row["judge"] == judge:
            model = models.setdefault(row["model"], Published(row["model"], row["name"], judge, {}))
            metrics = {name: float(row[name]) for name in METRICS if row[name]}
            tasks = sizes[row["level"]]
            bounds = {name: (value, value) for name, value in metrics.items()}
            model.views[row["level"]] = Summary(tasks, tasks, metrics, bounds=bounds)
    return list(models.values())
