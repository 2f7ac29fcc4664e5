"""The lines of the two charts in W&B, from a run's rows."""

import pytest

from labinstruct.reward.scoring import METRICS
from labinstruct.train.monitor.wandb_charts import charts


def scores(round_, split, l1, l2, paper=False):
    by_view = {"L1": l1, "L2": l2, "pooled": (l1 + l2) / 2}
    row = {f"{split}/{view}/{name}": by_view[view] for view in by_view for name in METRICS}
    return row | {"round": round_, f"{split}/paper_protocol": int(paper)}


def panels(rows, chart="curves/overall"):
    """The points of each line, by the title of its panel and by its name."""
    figure, found = charts(rows, [])[chart], {}
    for line in figure["data"]:
        title = figure["layout"][line["xaxis"].replace("x", "xaxis")]["title"]["text"]
        points = dict(zip(line["x"], line["y"], strict=True))
        found.setdefault(title.removesuffix(", by round"), {})[line["name"]] = points
    return found


ROWS = [
    scores(0, "dev", 30, 10) | scores(0, "test", 35, 15),
    {"round": 1, "train/L1/overall": 99},
    scores(1, "dev", 40, 20),
    scores(2, "dev", 50, 30) | scores(2, "test", 55, 25),
]


def test_overall_has_both_levels_and_splits_by_round_and_round_0_as_a_line():
    found = panels(ROWS)
    assert list(found) == ["Level 1", "Level 2"]
    assert found["Level 2"] == {
        "dev": {0: 10, 1: 20, 2: 30},
        "dev, round 0": {0: 10, 2: 10},
        "test": {0: 15, 2: 25},
        "test, round 0": {0: 15, 2: 15},
    }


@pytest.mark.parametrize("split", ["test", "final"])
def test_the_papers_best_model_is_drawn_for_the_split_that_follows_its_protocol(split):
    found = panels([ROWS[0] | scores(0, split, 38, 13, paper=True), *ROWS[1:]])
    [name] = [name for name in found["Level 1"] if "paper" in name]
    assert name == f"the paper's best (MiniMax H3), to compare with {split}"
    l1, l2 = (found[level][name][2] for level in found)
    assert (101 * l1 + 103 * l2) / 204 == pytest.approx(46.3, abs=0.1)


def test_a_score_that_is_only_known_by_its_bounds_is_not_drawn():
    unsettled = {"round": 0, "dev/L1/overall_min": 10, "dev/L1/overall_max": 60}
    assert panels([unsettled]) == {}
    assert panels([unsettled, {"round": 1, "dev/L1/overall": 40}]) == {"Level 1": {"dev": {1: 40}}}


def test_a_point_has_its_interval_and_a_title_its_marks():
    row = {"round": 0, "dev/L1/overall": 40, "dev/L1/overall_low": 35, "dev/L1/overall_high": 48}
    figure = charts([row], ["contaminated"])["curves/overall"]
    bars = figure["data"][0]["error_y"]
    assert (bars["arrayminus"], bars["array"], bars["visible"]) == ([5], [8], True)
    assert figure["layout"]["yaxis"]["title"]["text"] == "Overall (contaminated)"


def test_the_second_chart_has_the_dimensions_completion_and_the_gates():
    found = panels(ROWS, "curves/dimensions")
    assert list(found["dev"]) == [
        *("object consistency", "action fidelity", "state correctness", "physical plausibility"),
        *("completion", "scene gate", "safety gate"),
    ]
    assert found["test"]["completion"] == {0: 25, 2: 40}
