import json
import shutil

import numpy as np
import pytest

from labinstruct.train.monitor.collapse import collapse_metrics, thumbnails
from labinstruct.train.monitor.second_judge import DevScores, alarm
from labinstruct.video.clip import Clip
from tests.support.data import reply, write_video
from tests.support.runs import Run, arbitrary
from tests.support.server import JudgeServer, completion, error

pytestmark = pytest.mark.thorough

KEY = "a-key-for-the-second-judge"


@pytest.fixture
def second(monkeypatch):
    monkeypatch.setenv("SECOND_KEY", KEY)
    with JudgeServer() as running:
        keys = {
            "model": "other",
            "base-url": running.url,
            "retries": 0,
            "key-variable": "SECOND_KEY",
        }
        running.flags = [part for k, v in keys.items() for part in (f"--second-judge.{k}", v)]
        yield running


def test_it_sees_dev_alone_and_changes_nothing(cli, train, run, server, second, tmp_path):
    second.respond = lambda _: completion(reply(q03="no", q04="no"))
    assert train(*second.flags, "--dry-run", "--json").json["second_judge"]["requests"] == 4
    assert train(*second.flags).status == 0
    assert {request.task for request in second.requests} == {"dev1_L1", "dev2_L2"}
    assert {request.authorization for request in second.requests} == {f"Bearer {KEY}"}
    assert not any(KEY in request.authorization for request in server.requests)
    assert not any(KEY.encode() in f.read_bytes() for f in run.path.rglob("*") if f.is_file())
    for row in run.evaluations:
        assert row["dev/second_judge/pooled/overall"] == 0
        assert row["dev/second_judge/gap"] == pytest.approx(row["dev/pooled/overall"])
    assert all(step[f"train/{sign}"] > 0 for step in run.steps for sign in ("motion", "diversity"))
    assert "Both judges on dev" in (run.path / "report.html").read_text()
    dev = run.path / "eval/round-0001/dev"
    assert cli("agree", dev, dev / "second_judge", "--json").json["items"]["count"] == 14

    # Named only after training, it judges the earlier rounds' videos.
    late = Run(tmp_path / "late")
    train(out=late.path)
    assert train(*second.flags, out=late.path).status == 0
    assert late.untimed_rows == run.untimed_rows
    assert "judged by other" in train(*second.flags, "--second-judge.temperature", 1).err
    for folder in run.path.glob("eval/*/dev/second_judge"):
        shutil.rmtree(folder)
    second.respond = lambda _: completion(reply())
    assert train(*second.flags, "--second-judge.temperature", 1).status == 0
    assert [row["dev/second_judge/pooled/overall"] for row in run.evaluations] == [100, 100]


def test_a_reward_that_rises_alone_raises_the_alarm_and_stops(cli, train, run, server, second):
    def fooled_after_training(request):
        if request.task.startswith("train"):
            return arbitrary(request)
        return completion(reply(q01="yes" if run.checkpoint().exists() else "no"))

    server.respond = fooled_after_training
    second.respond = lambda _: completion(reply(q03="no"))
    flags = [*second.flags, "--train.rounds", 2, "--train.steps-per-round", 1]
    for _ in range(2):
        result = train(*flags)
        assert (result.status, len(run.steps)) == (1, 1)
        assert "+100.0 under the reward's judge, and by +0.0 under the second" in result.err
    assert train(*flags, "--alarm.stop", "false").status == 0
    assert [row["dev/second_judge/alarm"] for row in run.evaluations] == [0, 1, 1]
    cli("export", run.path, "--out", run.path / "adapter")
    for file in ("report.html", "adapter/README.md"):
        assert "Alarm: from round 0" in (run.path / file).read_text()
    assert "Alarm" in json.dumps(cli("leaderboard", run.path, "--json").json["notes"])


def test_a_second_judge_that_fails_is_not_passed_over(train, run, second):
    second.respond = lambda _: error(500)
    assert (train(*second.flags).status, (run.path / "eval").exists()) == (2, False)
    second.respond = lambda _: error(500) if (run.path / "eval").exists() else completion(reply())
    assert "round 0's dev/second_judge set got no score" in train(*second.flags).err


def test_wrong_settings(train):
    assert "second_judge.model is missing" in train("--second-judge.votes", 2).err
    refusal = train("--judge.key-variable", "sk-secret").err
    assert "not its value" in refusal and "sk-secret" not in refusal


def rounds(*means, noise=0.0, seed=0):
    random = np.random.default_rng(seed)
    return [
        DevScores(*({str(t): mean + random.normal(0, noise) for t in range(40)} for mean in both))
        for both in means
    ]


SOURCES = {str(task): str(task) for task in range(40)}


@pytest.mark.parametrize(
    ("means", "fires"),
    [
        ([(20, 10), (50, 10)], True),
        ([(99, 30), (99, 10)], True),
        ([(20, 10), (60, 50), (80, 50)], True),
        ([(20, 10), (50, 25)], False),
        ([(20, 10), (28, 10)], False),
        ([(50, 40), (40, 10)], False),
        ([(90, 10)], False),
    ],
)
def test_when_the_alarm_fires(means, fires):
    assert bool(alarm(rounds(*means), SOURCES, margin=10)) is fires


def test_it_rests_on_the_tasks_that_both_judges_scored_in_both_rounds():
    then, now = rounds((50, 50), (50, 50))
    lost = [str(task) for task in range(10)]
    for scores in (then.reward, then.second, now.second):
        scores.update(dict.fromkeys(lost, 0))
    for task in lost:
        del now.reward[task]
    assert (alarm([then, now], SOURCES, margin=10), now.gap(40)) == (None, 0)
    few = DevScores({"11": 100}, {"11": 0})
    assert (alarm([then, few], SOURCES, margin=10), few.gap(40)) == (None, None)


def test_noise_alone_seldom_raises_it():
    trials = (rounds((40, 40), (40, 40), noise=35, seed=seed) for seed in range(200))
    assert sum(bool(alarm(each, SOURCES, margin=10)) for each in trials) <= 10


def test_noise_seldom_raises_it_in_ten_rounds():
    def is_stopped(seed):
        run = rounds(*[(40, 40)] * 11, noise=18, seed=seed)
        return any(alarm(run[:end], SOURCES, margin=10) for end in range(2, 12))

    assert sum(map(is_stopped, range(100))) <= 15


def test_the_collapse_metrics():
    def video(*levels):
        return thumbnails(
            Clip(np.uint8(levels)[:, None, None, None] + np.zeros((8, 8, 3), np.uint8), 4)
        )

    assert collapse_metrics([video(9, 9, 9)] * 2) == {"motion": 0, "drift": 0, "diversity": 0}
    flicker, fade = video(0, 255, 0), video(0, 51, 102)
    assert collapse_metrics([flicker, flicker]) == {"motion": 100, "drift": 0, "diversity": 0}
    assert collapse_metrics([flicker, fade]) == pytest.approx(
        {"motion": 60, "drift": 20, "diversity": 40}
    )


def test_a_replaced_video_loses_the_second_judges_verdicts_too(cli, train, run, second):
    assert train(*second.flags, "--train.steps-per-round", 1).status == 0
    dev = run.path / "eval/round-0001/dev"
    write_video(dev / "videos/dev1_L1/video.mp4")
    scores = cli("score", "--verdicts", dev / "second_judge", "--json").json
    assert (list(scores["unjudged"]), list(scores["tasks"])) == (["dev1_L1"], ["dev2_L2"])
