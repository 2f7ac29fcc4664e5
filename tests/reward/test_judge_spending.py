"""The cache, votes, estimates, limits and caps."""

import itertools
import json
import shutil
import threading
import time

import pytest

from labinstruct import ApiJudge, ChecklistReward, load_tasks
from labinstruct.reward.judges.settings import JudgeSettings
from tests.support.data import TASKS, judged, reply, write_video
from tests.support.disk import fill_disk
from tests.support.server import completion, error

PRICES = ["--input-price", 2, "--output-price", 10]


@pytest.fixture
def metered(server):
    """Each request costs 0.015 at PRICES."""
    server.respond = lambda _: completion(reply(), usage=(5000, 500))


def test_no_answer_is_asked_for_twice(judge, server, videos, out):
    judge()
    video = videos / "t1_L1" / "video.mp4"
    original = video.read_bytes()
    write_video(video, frames=32)
    judge()
    video.write_bytes(original)
    (out / "t2_L2.json").unlink()
    assert judge().status == 0
    assert len(server.requests) == 3 + 1
    assert json.loads((out / "t1_L1.json").read_text())["judge_frames"] == 4


def test_a_shared_cache_serves_the_same_judge_alone(judge, server, out, tmp_path):
    asked = []
    for flags in ([], [], ["--temperature", 0], ["--detail", "low"]):
        assert judge("--cache", tmp_path / "cache", *flags).status == 0
        shutil.rmtree(out)
        asked.append(len(server.requests))
    assert asked == [3, 3, 6, 9]


def test_a_damaged_cache_entry_is_asked_for_again(judge, server, out):
    judge("--level", "L1")
    [entry] = out.glob(".judge/cache/*/*/*")
    entry.write_text("{")
    (out / "t1_L1.json").unlink()
    assert judge("--level", "L1").status == 0
    assert len(server.requests) == 2


def test_equal_videos_of_a_group_share_one_answer(data, videos, server, tmp_path):
    reward = ChecklistReward(ApiJudge("vlm", server.url), cache=tmp_path / "cache")
    result = reward(load_tasks(data)[:1] * 4, [videos / "t1_L1" / "video.mp4"] * 4)
    assert result.rewards.tolist() == [1] * 4
    assert len(server.requests) == 1


def test_votes_take_the_majority_and_reuse_those_already_cast(judge, server, out):
    votes = iter([reply(q01="no", q02="no"), reply(q02="unjudgeable", q03="no"), reply(q03="no")])
    server.respond = lambda _: completion(next(votes))
    judge("--level", "L1")
    assert judge("--level", "L1", "--votes", 3).status == 0
    saved = json.loads((out / "t1_L1.json").read_text())
    verdicts = [result["verdict"] for result in saved["qa_results"]]
    assert verdicts[:4] == ["yes", "unjudgeable", "no", "yes"]
    assert saved["judge"]["votes"] == len(server.requests) == 3


def test_a_failed_vote_leaves_the_video_unjudged(judge, server, out):
    server.respond = lambda _: error(400) if len(server.requests) == 2 else completion(reply())
    assert judge("--level", "L1", "--votes", 3).status == 1
    assert judged(out) == []
    assert judge("--level", "L1", "--votes", 3).status == 0
    assert len(server.requests) == 3 + 1


def test_samples_are_averaged_by_task_before_tasks_are(cli, judge, server, data, videos, out):
    for task in TASKS[:2]:
        write_video(videos / "sample-2" / task / "video.mp4", frames=32)
    server.respond = lambda r: completion(reply(q01="no") if len(r.jpegs) == 8 else reply())
    assert judge().status == 1
    scores = cli("score", "--data", data, "--verdicts", out, "--json").json
    assert [scores["tasks"][task]["overall"] for task in TASKS] == [50, 50, 100]
    assert scores["pooled"]["overall"] == pytest.approx(200 / 3)
    assert list(scores["unjudged"]) == ["sample-2/t3_L2"]


def test_a_dry_run_asks_and_writes_nothing_and_counts_what_is_left(judge, server, out):
    whole = judge("--dry-run", "--json", "--votes", 2, *PRICES).json
    assert (server.requests, out.exists()) == ([], False)
    assert (whole["videos"], whole["requests"]) == (3, 6)
    assert whole["cost"] == pytest.approx(
        (2 * whole["input_tokens"] + 10 * whole["output_tokens"]) / 1e6
    )

    judge("--level", "L2", "--votes", 2)
    left = judge("--dry-run", "--json", "--votes", 2).json
    assert (left["already_judged"], left["requests"], left["cost"]) == (2, 2, None)
    assert 3 * left["input_tokens"] == whole["input_tokens"]


def test_the_estimate_counts_each_frames_patches(judge, videos):
    before = judge("--dry-run", "--json").json["input_tokens"]
    write_video(videos / "t1_L1" / "video.mp4", frames=32)
    assert judge("--dry-run", "--json").json["input_tokens"] - before == 4 * (96 // 32) * (64 // 32)


def test_tokens_are_the_servers_own_counts(judge, metered):
    result = judge("--json", *PRICES)
    expected = {
        "requests": 3,
        "input_tokens": 15000,
        "output_tokens": 1500,
        "estimated_requests": 0,
    }
    assert result.json["usage"] == expected | {"cost": pytest.approx(0.045)}
    assert "15,000 input" in result.err


@pytest.mark.parametrize(
    ("cap", "raised"),
    [
        (["--max-cost", 0.04], ["--max-cost", 0.05]),
        (["--max-total-tokens", 12000], ["--max-total-tokens", 17000]),
    ],
)
def test_a_cap_is_never_passed_and_holds_over_reruns(judge, server, metered, out, cap, raised):
    for _ in range(2):
        result = judge(*PRICES, *cap)
        assert result.status == 1
        assert "Raise the cap" in result.err
        assert len(judged(out)) == len(server.requests) == 2
    assert judge(*PRICES, *raised).status == 0
    assert len(server.requests) == 3


@pytest.mark.parametrize("level", [[], ["--level", "L1"]], ids=["more to judge", "the last video"])
@pytest.mark.parametrize("full", ["cache", "verdicts/.judge/usage", "verdicts"])
def test_a_failed_write_stops_the_spending_and_loses_no_answer(
    judge, server, tmp_path, monkeypatch, full, level
):
    flags = ["--cache", tmp_path / "cache", "--concurrency", 1, *level]
    fill_disk(monkeypatch, tmp_path / full)
    result = judge(*flags)
    assert (result.status, len(server.requests)) == (1, 1)
    assert str(tmp_path / full) in result.err
    assert "Make room on the disk" in result.err

    monkeypatch.undo()
    assert judge(*flags).status == 0
    assert len(server.requests) == (1 if level else 3)


def test_a_verdict_file_that_cannot_be_written_is_named(judge, server, out):
    def respond(request):
        (out / f"{request.task}.failed").mkdir()
        return completion(reply())

    server.respond = respond
    result = judge("--concurrency", 1)
    assert (result.status, len(server.requests)) == (1, 1)
    assert f"{out / server.requests[0].task}.json cannot be written" in result.err


def test_a_judge_object_can_be_used_again_after_an_evaluation(data, videos, server, out):
    judge, video = ApiJudge("vlm", server.url), videos / "t1_L1" / "video.mp4"
    with JudgeSettings(model="vlm").evaluator(judge, out):
        pass
    assert ChecklistReward(judge)(load_tasks(data)[:1], [video]).rewards.tolist() == [1]


def test_a_cap_on_cost_needs_prices(judge, server):
    result = judge("--max-cost", 5)
    assert (result.status, server.requests) == (2, [])
    assert "input_price" in result.err


def test_exactly_as_many_requests_are_in_flight_as_allowed(judge, server):
    arrivals, together, done = itertools.count(), threading.Barrier(2), []
    in_flight = []

    def respond(_):
        in_flight.append(len(server.requests) - len(done))
        if next(arrivals) < 2:
            together.wait(30)
        done.append(True)
        return completion(reply())

    server.respond = respond
    assert judge("--concurrency", 2, "--retries", 0).status == 0
    assert max(in_flight) == 2


@pytest.mark.parametrize("limit", [["--requests-per-minute", 240], ["--tokens-per-minute", 2e5]])
def test_a_rate_limit_spaces_requests_out(judge, limit):
    """Each request is estimated at over 840 tokens, so either limit allows four a second."""
    started = time.monotonic()
    assert judge(*limit).status == 0
    assert time.monotonic() - started >= 0.5
