"""report.html: scores, curves and videos. It needs no network, only the folder that it is in."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from labinstruct.eval.charts import Chart
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.samples import samples
from labinstruct.eval.table import VIEW_TITLES, ScoreTable, figure_text
from labinstruct.files import write_text


def write_report(
    path: Path, title: str, stages: Mapping[str, Evaluation], charts: Sequence[Chart] = ()
) -> None:
    """`stages` are evaluations of the same tasks, by name: one, or a before and an after."""
    boards = [evaluation.scoreboard() for evaluation in stages.values()]
    columns = [samples(b, e.videos) for b, e in zip(boards, stages.values(), strict=True)]
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("labinstruct.eval"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = pages.get_template("report.html.jinja").render(
        title=title,
        stages=list(stages),
        headlines={
            name: [figure_text(board, view, "overall") for board in boards]
            for view, name in VIEW_TITLES.items()
        },
        table=ScoreTable.of(boards),
        charts={
            c.title: base64.b64encode(c.svg()).decode() for c in charts if any(c.lines.values())
        },
        samples=list(zip(*columns, strict=True)),
        unjudged=boards[-1].unjudged,
        link=lambda video: video.relative_to(path.parent).as_posix(),
    )
    write_text(path, page)
