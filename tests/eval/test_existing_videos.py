"""`eval --videos` judges, scores and reports videos that exist."""

import json
import shutil

import pytest

from labinstruct.data.contamination import mark
from labinstruct.models.families.wan import Wan
from tests.support.data import TASKS, edit_json, reply, write_video
from tests.support.server import completion

LAYOUTS = ["{}/video.mp4", "{}.mp4", "{}_00001_.mp4", "videos/{}/video.MOV", "{}_00007.webm"]


@pytest.fixture
def evaluate(cli, data, server, tmp_path):
    def run(videos, *flags, out="out", tasks=("--data", data)):
        judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
        return cli("eval", "--videos", videos, *tasks, "--out", tmp_path / out, *judge, *flags)

    return run


def write_videos(folder, layout="{}.mp4", frames=16):
    for number, task in enumerate(TASKS):
        write_video(folder / layout.format(task), frames + 4 * number)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_video_meets_its_own_task_once(cli, evaluate, server, tmp_path, layout):
    videos = write_videos(tmp_path / "mine", layout)
    server.respond = lambda request: completion(
        reply(q01="no" if len(request.jpegs) == 5 else "yes")
    )
    assert evaluate(videos, "--dry-run", "--json").json["requests"] == 3
    assert not (tmp_path / "out").exists()
    result = evaluate(videos, "--json")
    assert [scores["overall"] for scores in result.json["tasks"].values()] == [100, 0, 100]
    assert (evaluate(videos, "--json").json, len(server.requests)) == (result.json, 3)
    shutil.rmtree(videos)
    assert cli("score", "--verdicts", tmp_path / "out", "--json").json == result.json
    assert "videos/t1_L1/video" in (tmp_path / "out" / "report.html").read_text()


def test_a_stray_file_and_a_missing_video_are_named(evaluate, tmp_path):
    videos = write_videos(tmp_path / "mine")
    (videos / "t1_L1.mp4").rename(videos / "T1-l1.MP4")
    (videos / "t3_L2.mp4").rename(videos / "t33.mp4")
    (videos / "._t2_L2.mp4").write_bytes(b"")
    result = evaluate(videos, "--json")
    assert (result.status, list(result.json["unjudged"])) == (1, ["t3_L2"])
    assert [line.rpartition("/")[2] for line in result.err.splitlines() if "Not used" in line] == [
        "t33.mp4"
    ]


def test_what_is_ambiguous_is_refused_by_name(evaluate, data, server, tmp_path):
    videos = write_videos(tmp_path / "mine", "{}_00001_.mp4")
    write_video(videos / "t1_L1_00002_.mp4", frames=8)
    assert "t1_L1_00002_.mp4 are both videos of t1_L1" in evaluate(videos).err
    for file in data.glob("*/t3_L2*.json"):
        copy = shutil.copy(file, file.with_name(file.name.replace("t3_L2", "t3_L2_00001_")))
        edit_json(copy, lambda document: document.pop("task_id", None))
    result = evaluate(videos)
    assert (result.status, "fits t3_L2 and t3_L2_00001_" in result.err) == (2, True)
    assert (server.requests, (tmp_path / "out").exists()) == ([], False)


def test_a_folder_of_models_gives_a_leaderboard_under_one_cap(cli, evaluate, server, tmp_path):
    outputs = tmp_path / "outputs"
    write_videos(outputs / "good", "{}/video.mp4")
    write_videos(outputs / "bad", frames=32)
    (outputs / "runs").mkdir()
    mark(outputs / "bad", ["a leak"])
    server.respond = lambda r: completion(
        reply(q01="no" if len(r.jpegs) > 7 else "yes"), usage=(9000, 0)
    )
    assert evaluate(outputs, "--judge.max-total-tokens", 40_000).status == 1
    assert len(server.requests) == 4
    rows = evaluate(outputs, "--json").json["models"]
    found = [(row["model"], row["pooled"]["overall"], row["contaminated"]) for row in rows]
    assert found == [("good", 100, False), ("bad", 0, True)]
    assert cli("leaderboard", tmp_path / "out", "--json").json["models"] == rows


def test_two_models_never_share_a_folder_but_a_damaged_video_can_be_replaced(evaluate, tmp_path):
    videos = write_videos(tmp_path / "mine")
    (videos / "t1_L1.mp4").write_text("cut off")
    assert evaluate(videos, "--level", "L1").status == 1
    assert evaluate(write_videos(videos), "--level", "L1").status == 0
    others = write_videos(tmp_path / "others", frames=32)
    assert "Choose another --out" in evaluate(others, "--level", "L2").err
    assert evaluate(videos, "--level", "L2", "--json").json["coverage"]["judged"] == 3


def test_samples_are_found_and_the_best_can_be_chosen(evaluate, server, tmp_path):
    videos = write_videos(tmp_path / "mine")
    write_videos(videos / "sample-2", frames=32)
    server.respond = lambda request: completion(
        reply(q01="no" if len(request.jpegs) > 7 else "yes")
    )
    second = ["--second-judge.model", "other", "--second-judge.base-url", server.url]
    scores = evaluate(videos, "--best-of", *second, "--json").json
    assert (scores["pooled"]["overall"], scores["best_of"]["pooled"]["overall"]) == (50, 100)


@pytest.mark.parametrize("flags", [["--model", "wan2.2"], ["--steps", 4], ["--samples", 2]])
def test_a_flag_of_generation_is_refused(evaluate, videos, flags):
    result = evaluate(videos, *flags)
    assert (result.status, flags[0] in result.err) == (2, True)


@pytest.mark.thorough
def test_a_runs_own_videos_go_before_another_judge_and_nothing_is_generated(
    train, run, evaluate, server, tmp_path, monkeypatch
):
    train("--final-eval.limit", 1, "--train.steps-per-round", 1)
    mark(run.path, ["a leak"])
    monkeypatch.delattr(Wan, "load")
    server.requests.clear()
    result = evaluate(run.path, tasks=())
    assert (result.status, len(server.requests)) == (0, 2), result.err
    for round_ in ("round-0000", "round-0001"):
        ours, theirs = (
            json.loads((folder / "scores.json").read_bytes())
            for folder in (tmp_path / "out" / round_, run.path / "eval" / round_ / "final")
        )
        assert (ours["origin"], ours["tasks"]) == (theirs["origin"], theirs["tasks"])
        assert "contaminated" in [caveat["kind"] for caveat in ours["caveats"]]
    for number, (named, judged) in enumerate(
        [(f"{run.path}:1", 1), (run.path / "eval/round-0001/test", 2)]
    ):
        scores = evaluate(named, "--json", out=f"one-{number}", tasks=()).json
        assert (scores["coverage"]["judged"], "adapter" in scores["origin"]) == (judged, True)


def test_the_verdicts_of_removed_videos_do_not_count_for_the_next_ones(evaluate, tmp_path):
    assert evaluate(write_videos(tmp_path / "first")).status == 0
    shutil.rmtree(tmp_path / "out/videos")
    (write_videos(tmp_path / "second", frames=32) / "t3_L2.mp4").unlink()
    assert list(evaluate(tmp_path / "second", "--json").json["unjudged"]) == ["t3_L2"]
