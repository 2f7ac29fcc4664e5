"""Best of N: the choice, the curve, the second judge, and the row in other commands."""

import json
import shutil
from itertools import combinations
from random import Random
from statistics import fmean

import pytest

from labinstruct.eval import evaluate
from tests.support.data import TASKS, edit_json, reply, write_video
from tests.support.made_up_runs import write_best_of
from tests.support.results import NAMES, ONE_CRITICAL_MISS, write_benchmark, write_verdicts, zeros
from tests.support.runs import arbitrary
from tests.support.server import completion

EVERY_TASK = range(len(NAMES))


@pytest.fixture
def benchmark(tmp_path):
    return write_benchmark(tmp_path / "benchmark")


@pytest.fixture
def three_samples(benchmark, tmp_path):
    """The samples score 0, 100 and ONE_CRITICAL_MISS, on every task."""
    misses = [zeros(*EVERY_TASK), {}, {number: {"q03": "no"} for number in EVERY_TASK}]
    samples = [write_verdicts(tmp_path / str(n), each) for n, each in enumerate(misses)]
    return write_best_of(tmp_path / "base", benchmark, samples)


def test_the_score_at_each_n_is_the_mean_over_all_subsets(cli, benchmark, three_samples):
    scores = cli("score", "--data", benchmark, "--verdicts", f"{three_samples}:best-of", "--json")
    best = scores.json["best_of"]
    overalls = [0, 100, ONE_CRITICAL_MISS]
    expected = {n: fmean(map(max, combinations(overalls, n))) for n in (1, 2, 3)}
    assert {at["n"]: at["pooled"]["overall"] for at in best["by_n"]} == pytest.approx(expected)
    assert scores.json["pooled"] == best["pooled"] == pytest.approx(best["by_n"][-1]["pooled"])
    assert (best["same_judge"], set(best["chosen"].values())) == (True, {2})
    assert "best of 3" in scores.json["labels"]


def test_a_tie_goes_to_fewer_misses_and_then_to_the_earlier_sample(cli, benchmark, tmp_path):
    first = write_verdicts(tmp_path / "1", {0: {"q01": "no", "q02": "no"}})
    samples = [first, write_verdicts(tmp_path / "2", zeros(0))]
    folder = write_best_of(tmp_path / "base", benchmark, samples)
    scores = cli("score", "--data", benchmark, "--verdicts", f"{folder}:Best_Of", "--json").json
    assert [scores["best_of"]["chosen"][name] for name in NAMES[:2]] == [2, 1]


def test_a_task_with_an_unjudged_sample_is_unjudged(cli, benchmark, three_samples):
    (three_samples / "verdicts/sample-3" / f"{NAMES[0]}.json").unlink()
    result = cli("score", "--data", benchmark, "--verdicts", f"{three_samples}:best-of", "--json")
    assert (result.status, list(result.json["unjudged"])) == (1, [NAMES[0]])
    assert {at["coverage"]["judged"] for at in result.json["best_of"]["by_n"]} == {len(NAMES) - 1}
    assert result.json["bounds"]["pooled"] == pytest.approx([1100 / 12, 100])


def test_verdicts_that_chose_do_not_score(cli, benchmark, three_samples):
    shutil.rmtree(three_samples / "second_judge")
    edit_json(three_samples / "evaluation.json", lambda saved: saved.update(best_of=True))
    for folder in (three_samples, three_samples / "verdicts"):
        result = cli("score", "--data", benchmark, "--verdicts", f"{folder}:best-of")
        assert (result.status, "--second-judge.model" in result.err) == (2, True)
    assert "best_of" not in cli("score", "--verdicts", three_samples, "--json").json


@pytest.mark.parametrize("shares_a_cache", [False, True])
def test_a_coin_gains_nothing_by_choosing(cli, data, server, tmp_path, shares_a_cache):
    random, samples = Random(0), 16
    server.respond = lambda _: completion(reply(q01=random.choice(["yes", "no"])))
    for number in range(1, samples + 1):
        for task in TASKS:
            write_video(tmp_path / f"videos/sample-{number}/{task}.mp4", frames=4 * number, fps=16)
    flags = ["--videos", tmp_path / "videos", "--data", data, "--out", tmp_path / "e", "--best-of"]
    for judge in ("--judge", "--second-judge"):
        flags += [f"{judge}.model", "coin", f"{judge}.base-url", server.url]
        flags += [f"{judge}.concurrency", 1]
        flags += [f"{judge}.cache", tmp_path / "cache"] if shares_a_cache else []
    best = cli("eval", *flags, "--json").json["best_of"]
    assert (len(server.requests), best["same_judge"]) == (2 * samples * len(TASKS), True)
    assert 25 < best["by_n"][3]["pooled"]["overall"] < 75


def test_it_is_a_row_of_other_commands(cli, benchmark, three_samples, tmp_path):
    rows = [three_samples, f"{three_samples}:best-of", "--data", benchmark]
    gain = 100 - fmean([0, 100, ONE_CRITICAL_MISS])
    assert cli("compare", *rows, "--json").json["pooled"]["overall"] == pytest.approx(gain)
    ranked = cli("leaderboard", *rows, "--json").json["models"]
    assert [row["model"] for row in ranked] == ["base:best-of", "base"]
    assert cli("report", *rows, "--out", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert "N = 3" in page
    assert "the same judge, asked afresh, scored it" in page


def test_one_sample_has_no_best(cli, benchmark, tmp_path):
    folder = write_verdicts(tmp_path / "base")
    result = cli("score", "--data", benchmark, "--verdicts", f"{folder}:best-of")
    assert result.status == 2
    assert "--samples 2 or more" in result.err


@pytest.mark.thorough
def test_one_judge_chooses_and_a_second_scores(cli, tiny_wan, data, server, tmp_path):
    def opposite_tastes(request):
        is_liked = sum(map(sum, request.jpegs)) % 2 == (request.body["model"] == "first")
        return completion(reply(q01="yes" if is_liked else "no"))

    server.respond, out = opposite_tastes, tmp_path / "base"
    command = ["eval", "--model", tiny_wan(), "--data", data, "--out", out, "--samples", 4]
    command += ["--judge.model", "first", "--judge.base-url", server.url, "--json"]
    alone = cli(*command).json

    asked = len(server.requests)
    command += ["--best-of", "--second-judge.base-url", server.url, "--second-judge.model"]
    both = cli(*command, "second").json
    assert both == json.loads((out / "scores.json").read_bytes())
    assert [request.body["model"] for request in server.requests[asked:]] == ["second"] * 12
    assert (both["pooled"], both["best_of"]["same_judge"]) == (alone["pooled"], False)
    overalls = [at["pooled"]["overall"] for at in both["best_of"]["by_n"]]
    assert overalls[0] == pytest.approx(100 - alone["pooled"]["overall"])
    assert overalls == sorted(overalls, reverse=True) != sorted(overalls)

    row = cli("score", "--verdicts", f"{out}:best-of", "--json").json
    assert (row["pooled"], row["judges"][0]["model"]) == (both["best_of"]["pooled"], "second")
    mean = cli("score", "--verdicts", out / "second_judge", "--json").json
    assert mean["pooled"] == pytest.approx(both["best_of"]["by_n"][0]["pooled"])
    assert "was judged by second" in cli(*command, "third").err

    (out / "videos/sample-2/t1_L1/video.mp4").write_bytes(b"another video")
    for name in (out / "second_judge", f"{out}:best-of"):
        assert "was replaced" in cli("score", "--verdicts", name).err


@pytest.mark.thorough
def test_from_python(tiny_wan, data, server, tmp_path):
    server.respond = arbitrary
    overrides = {"best_of": True, "judge.base_url": server.url}
    overrides |= {"second_judge.model": "vlm", "second_judge.base_url": server.url}
    places = {"model": tiny_wan(), "data": data, "out": tmp_path / "base"}
    scores = evaluate(**places, judge="vlm", level="L1", samples=3, overrides=overrides)
    assert scores.best_of.pooled.overall > scores.pooled.overall


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--best-of"], "--samples 2"),
        (["--best-of", "--samples", 2], "--second-judge.model"),
        (["--second-judge.model", "sim"], "--best-of"),
    ],
)
def test_flags_without_effect_are_refused_first(cli, data, tmp_path, flags, remedy):
    places = ["--model", "absent", "--data", data, "--out", tmp_path / "base"]
    result = cli("eval", *places, "--judge.model", "sim", *flags)
    assert result.status == 2
    assert remedy in result.err


def test_the_dry_run_counts_the_second_judge(cli, data, server):
    judges = ["--judge.model", "vlm", "--judge.base-url", server.url, "--second-judge.votes", 3]
    judges += ["--second-judge.model", "other", "--second-judge.base-url", server.url]
    flags = ["--model", "seedance2.0", "--data", data, "--samples", 2, "--best-of", "--dry-run"]
    estimate = cli("eval", *flags, *judges, "--json").json
    assert (estimate["requests"], estimate["second_judge"]["requests"]) == (6, 18)
