"""The two charts that say whether training helps, as Plotly figures.

W&B's own line charts give all lines of a run one colour, and have only five kinds of dashes.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from labinstruct.analysis.published import published_results
from labinstruct.eval.protocol import VLM
from labinstruct.report.document import VIEW_TITLES, labelled
from labinstruct.reward.scoring import METRICS
from labinstruct.runs.folder import FINAL, HELD_OUT
from labinstruct.runs.metrics_file import Row

Json: TypeAlias = dict[str, Any]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#222222", "#e69f00", "#56b4e9")
SPLIT_COLOURS = {"dev": COLOURS[1], "test": COLOURS[0], FINAL: COLOURS[2]}
LEVELS = ("L1", "L2")
PARTS_OF_OVERALL = [metric for metric in METRICS if metric not in ("core", "overall")]


def charts(rows: Sequence[Row], marks: Sequence[str]) -> dict[str, Json]:
    overall = {VIEW_TITLES[level]: _overall(rows, level) for level in LEVELS}
    dimensions = {
        split: [
            _curve(rows, f"{split}/pooled/{metric}", metric.replace("_", " "), colour)
            for metric, colour in zip(PARTS_OF_OVERALL, COLOURS, strict=True)
        ]
        for split in HELD_OUT
    }
    return {
        "curves/overall": _figure(labelled("Overall", marks), overall),
        "curves/dimensions": _figure(labelled("Score", marks), dimensions),
    }


def _overall(rows: Sequence[Row], level: str) -> list[Json]:
    def flat(name: str, y: float | None, colour: str, dash: str) -> Json:
        x, line = [0, max(1, rows[-1]["round"])], {"color": colour, "dash": dash, "width": 1.5}
        return {"name": name, "x": x, "y": [y, y], "mode": "lines", "line": line}

    lines = []
    for split, colour in SPLIT_COLOURS.items():
        key = f"{split}/{level}/overall"
        lines.append(_curve(rows, key, split, colour))
        if rows[0]["round"] == 0 and key in rows[0]:
            lines.append(flat(f"{split}, round 0", rows[0][key], colour, "dot"))
    for split in (FINAL, "test"):
        if any(row.get(f"{split}/paper_protocol") for row in rows):
            best = max(published_results(VLM), key=lambda p: p.views["pooled"].number().value or 0)
            name = f"the paper's best ({best.title}), to compare with {split}"
            return [*lines, flat(name, best.views[level].number().value, COLOURS[4], "dash")]
    return lines


def _curve(rows: Sequence[Row], key: str, name: str, colour: str) -> Json:
    rows = [row for row in rows if key in row]
    curve = {"name": name, "x": [row["round"] for row in rows], "y": [row[key] for row in rows]}
    above, below = (
        [abs(row.get(f"{key}_{end}", row[key]) - row[key]) for row in rows]
        for end in ("high", "low")
    )
    bars = {"array": above, "arrayminus": below, "thickness": 1, "visible": any(above + below)}
    return curve | {"mode": "lines+markers", "line": {"color": colour}, "error_y": bars}


def _figure(title: str, panels: dict[str, list[Json]]) -> Json:
    """The panels stand side by side, and share the y axis and the legend."""
    drawn = {name: own for name, lines in panels.items() if (own := [e for e in lines if e["x"]])}
    layout: Json = {
        "yaxis": {"title": {"text": title}, "rangemode": "tozero", "hoverformat": ".1f"},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "margin": {"t": 10, "r": 10, "b": 50, "l": 55},
        "hovermode": "x",
    }
    data: list[Json] = []
    for index, (name, lines) in enumerate(drawn.items()):
        axis, last = f"{index + 1}" if index else "", max(line["x"][-1] for line in lines)
        layout[f"xaxis{axis}"] = {
            "title": {"text": f"{name}, by round"},
            "domain": [index / len(drawn), (index + 0.95) / len(drawn)],
            "dtick": 1 + last // 8,
            "zeroline": False,
        }
        for line in lines:
            is_new = all(line["name"] != other["name"] for other in data)
            data.append(
                line | {"xaxis": f"x{axis}", "legendgroup": line["name"], "showlegend": is_new}
            )
    return {"data": data, "layout": layout}
