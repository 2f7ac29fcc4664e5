"""Videos and verdicts of other tools, which record no system."""

import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest

from labinstruct.data.folder import load_tasks
from labinstruct.eval.evaluation import Evaluation
from labinstruct.video.clip import Clip
from tests.support.data import TASKS, edit_json, reply, write_json, write_video
from tests.support.server import completion


@pytest.fixture
def score(cli, data, out):
    return lambda *flags: cli("score", "--verdicts", out, "--data", data, "--json", *flags)


@pytest.fixture
def judge_all_zero(cli, data, out, server):
    def run(videos, *flags):
        server.respond = lambda _: completion(reply(q01="no"))
        places = ["--data", data, "--videos", videos, "--out", out]
        return cli("judge", *places, "--model", "vlm", "--base-url", server.url, *flags)

    return run


def write_videos(folder, frames, tasks=TASKS):
    for task in tasks:
        write_video(folder / f"{task}.mp4", frames=frames)
    return folder


def test_two_folders_of_videos_are_not_pooled(judge, judge_all_zero, score, server, tmp_path):
    assert judge().status == 0
    other = write_videos(tmp_path / "other", 40)
    refused = judge_all_zero(other, "--level", "L1")
    assert (refused.status, "one score cannot mix them" in refused.err) == (2, True)
    assert (len(server.requests), score().json["pooled"]["overall"]) == (3, 100)
    assert judge_all_zero(other).status == 0
    assert score().json["bounds"]["pooled"] == [0, 0]


def test_verdicts_on_two_folders_are_not_pooled_by_copying(
    judge, judge_all_zero, score, out, tmp_path
):
    judge()
    kept = (out / "t1_L1.json").read_bytes()
    judge_all_zero(write_videos(tmp_path / "other", 40))
    (out / "t1_L1.json").write_bytes(kept)
    assert "one score cannot mix them" in score().err


@pytest.mark.parametrize("in_place", [False, True])
def test_an_earlier_second_sample_does_not_count(judge, judge_all_zero, videos, tmp_path, in_place):
    write_videos(videos / "sample-2", 32)
    assert judge().status == 0
    if in_place:
        shutil.rmtree(videos)
    refused = judge_all_zero(write_videos(videos if in_place else tmp_path / "other", 40))
    assert (refused.status, "sample-2" in refused.err) == (2, True)


def test_a_folder_of_videos_can_move(judge, judge_all_zero, score, server, videos, tmp_path):
    judge()
    assert judge_all_zero(videos.rename(tmp_path / "moved")).status == 0
    assert (len(server.requests), score().json["pooled"]["overall"]) == (3, 100)


@pytest.mark.parametrize("name", ["t1_L1.mov", "t1_L1/video.MP4", "t1_L1.webm"])
def test_a_video_under_another_name_replaces_the_judged_one(judge, score, videos, name):
    judge()
    (videos / "t1_L1/video.mp4").unlink()
    assert score().json["unjudged"] == {}
    (videos / name).write_bytes(b"another video")
    assert list(score().json["unjudged"]) == ["t1_L1"]


def test_verdicts_that_record_no_video_are_labelled(cli, judge, score, data, out):
    judge()
    assert score().json["labels"] == []
    edit_json(out / "t1_L1.json", lambda verdicts: verdicts.pop("video_origin"))
    assert score().json["labels"] == ["unchecked"]
    assert "verdicts (unchecked; subset" in cli("leaderboard", out, "--data", data).out
    assert judge("--json").json["usage"]["requests"] == 0
    assert score().json["labels"] == []


def test_judges_agree_only_on_the_same_videos(cli, judge, judge_all_zero, data, out, tmp_path):
    judge()
    first = out.rename(tmp_path / "first")
    judge_all_zero(write_videos(tmp_path / "other", 40))
    result = cli("agree", first, out, "--data", data)
    assert (result.status, "has different videos" in result.err) == (2, True)


def test_one_score_has_one_number_of_votes(judge, score):
    judge()
    assert judge("--votes", 3, "--level", "L1").status == 0
    assert "one score cannot mix them" in score().err
    assert judge("--votes", 3).status == score().status == 0


def test_an_evaluation_of_over_16_megabytes_is_read(cli, data, tmp_path):
    task = load_tasks(data)[0]
    tasks = [replace(task, id=f"t{n}", instruction="Pour. " * 10_000) for n in range(300)]
    evaluation = Evaluation(tmp_path / "large", tasks)
    write_json(evaluation.verdicts / "t0.json", reply())
    evaluation.save(evaluation.read())
    assert (evaluation.folder / "evaluation.json").stat().st_size > 2**24
    scores = cli("score", "--verdicts", evaluation.folder, "--json").json
    assert scores["coverage"] == {"judged": 1, "total": 300}


def test_deleted_copies_do_not_let_another_model_in(cli, data, videos, server, tmp_path):
    def evaluate(source, level):
        flags = ["--videos", source, "--level", level, "--data", data, "--out", tmp_path / "e"]
        return cli("eval", *flags, "--judge.model", "vlm", "--judge.base-url", server.url)

    assert evaluate(videos, "L1").status == 0
    shutil.rmtree(tmp_path / "e" / "videos")
    assert "is not about one of" in evaluate(write_videos(tmp_path / "other", 40), "L2").err
    assert evaluate(videos, "L2").status == 0


def test_a_generated_video_that_differs_in_any_byte_is_no_longer_the_models(
    cli, tiny_wan, data, tmp_path
):
    flags = ["--model", tiny_wan(), "--data", data, "--level", "L1", "--out", tmp_path / "made"]
    padding, encode = 2**20, Clip.to_mp4
    box = (8 + padding).to_bytes(4) + b"free" + bytes(padding)
    with patch.object(Clip, "to_mp4", lambda clip: encode(clip) + box):
        assert cli("generate", *flags).status == 0
    content = bytearray((video := tmp_path / "made/t1_L1/video.mp4").read_bytes())
    content[padding // 4] = 1
    video.write_bytes(content)
    assert "was replaced" in cli("generate", *flags).err


def test_verdicts_on_the_second_sample_alone_are_half_of_the_folder(judge, score, videos, out):
    write_videos(videos / "sample-2", 32)
    judge()
    for file in out.glob("*.json"):
        file.unlink()
    assert score().json["bounds"]["pooled"] == [50, 100]
