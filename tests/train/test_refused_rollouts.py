"""A rollout that is refused for its content never does better than one that is judged."""

import json
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labinstruct.train.update import group_advantages
from tests.support.data import reply
from tests.support.server import completion, error

REFUSED, OUTAGE = error(400, "It was filtered", code="content_filter"), error(503)
GOOD, WORSE = completion(reply()), completion(reply(q03="no"))


@given(st.lists(st.sampled_from([0, 0.6, 0.8]), min_size=1, max_size=7), st.integers(1, 3))
def test_a_refused_video_always_has_the_lowest_advantage_and_it_is_negative(judged, refused):
    rewards = [*judged, *[min(judged)] * refused, None]
    *advantages, lost = group_advantages(
        rewards, [False] * len(judged) + [True] * refused + [False]
    )
    assert (advantages[-1] == min(advantages) < 0, lost) == (True, None)


@pytest.mark.thorough
def test_it_gets_its_groups_lowest_reward_and_only_an_outage_is_left_out(cli, train, run, server):
    script = {"train1_L1": [GOOD, WORSE, REFUSED, OUTAGE], "train2_L2": [REFUSED] * 4}
    turns = {task: count() for task in script}

    def respond(request):
        if request.task in script and (run.path / "eval").exists():
            return script[request.task][next(turns[request.task])]
        return GOOD

    server.respond = respond
    flags = ["--train.steps-per-round", 1, "--eval.limit", 1, "--reward.max-failure-share", 0.7]
    assert train(*flags).status == 0

    groups = json.loads(next(run.path.rglob("rewards.json")).read_text())["groups"]
    mixed, all_refused = (g["videos"] for g in sorted(groups, key=lambda g: g["task"]))
    assert [video["reward"] for video in all_refused] == [None] * 4
    [lost] = [video for video in mixed if video["reward"] is None]
    [refused] = [video for video in mixed if video["failure"] and video is not lost]
    worse, good = sorted((v for v in mixed if not v["failure"]), key=lambda v: v["reward"])
    assert "filtered" in refused["failure"] and lost["advantage"] is None
    assert refused["reward"] == worse["reward"] < good["reward"]
    assert refused["advantage"] == worse["advantage"] < 0

    [row] = run.steps
    assert [row[f"train/{key}"] for key in ("refusals", "judge_failures")] == [1, 5]
    assert row["train/term_failures"] == 0
    assert "train/L1/overall" not in row
    least = 100 * (good["reward"] + worse["reward"]) / 4
    bounds = row["train/L1/overall_min"], row["train/L1/overall_max"]
    assert bounds == pytest.approx((least, least + 50))
    assert cli("report", run.path / "rollouts").status == 0
    assert "lowest reward" in (run.path / "rollouts/report.html").read_text()
