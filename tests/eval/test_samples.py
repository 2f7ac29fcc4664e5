"""Several samples per task, tasks without a first frame, and the estimate of an evaluation."""

import pytest


@pytest.fixture
def evaluate(cli, tiny_wan, data, server, tmp_path):
    places = ["--model", tiny_wan(), "--data", data, "--out", tmp_path / "eval"]
    judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
    return lambda *flags: cli("eval", *places, *judge, "--json", *flags)


def test_more_samples_add_to_the_first_and_are_those_that_generate_makes(
    cli, evaluate, tiny_wan, data, server, tmp_path
):
    evaluate("--level", "L1")
    asked = len(server.requests)
    assert evaluate("--level", "L1", "--samples", 3).json["samples_per_task"] == 3
    assert len(server.requests) == asked + 2

    places = ["--model", tiny_wan(), "--data", data, "--out", tmp_path / "v", "--level", "L1"]
    assert cli("generate", *places, "--samples", 3).status == 0
    ours, theirs = ({f.read_bytes() for f in (tmp_path / o).rglob("*.mp4")} for o in ("v", "eval"))
    assert ours == theirs
    assert len(ours) == 3


def test_the_estimate_for_videos_yet_to_be_made_is_that_for_the_videos(
    cli, evaluate, data, server, tmp_path
):
    size = ["--height", 64, "--width", 96]
    planned = evaluate("--dry-run", "--samples", 2, *size).json
    assert (server.requests, (tmp_path / "eval").exists()) == ([], False)
    evaluate("--samples", 2, *size)
    places = ["--data", data, "--videos", tmp_path / "eval" / "videos", "--out", tmp_path / "v"]
    judge = ["--model", "vlm", "--base-url", server.url, "--dry-run", "--json"]
    assert cli("judge", *places, *judge).json.items() <= planned.items()
    assert evaluate("--dry-run", "--samples", 2, *size).json["requests"] == 0


def test_tasks_without_a_first_frame_are_left_out_only_on_request(evaluate, data):
    (data / "first_frames" / "t2_L2.jpg").unlink()
    assert "--only-prepared" in evaluate().err
    result = evaluate("--only-prepared")
    assert (result.status, list(result.json["tasks"])) == (0, ["t1_L1", "t3_L2"])


def test_a_recipe_takes_samples_and_prepared_tasks(train, recipe, run):
    (recipe.parent / "test" / "first_frames" / "test1_L1.jpg").unlink()
    scores = train("--eval.samples", 2, "--data.only-prepared", "true", "--json").json
    assert (scores["samples_per_task"], list(scores["tasks"])) == (2, ["test2_L2"])
    assert run.evaluations[-1]["test/pooled/overall"] == scores["pooled"]["overall"]
