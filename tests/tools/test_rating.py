import io
import itertools
import json
import shutil
import signal
import socket
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import av
import numpy as np
import pytest

from labinstruct import InputError
from labinstruct.analysis.statistics import prediction_powered
from labinstruct.eval.reader import Reader
from labinstruct.files import locked
from labinstruct.tools.rating.candidates import find_candidates
from labinstruct.tools.rating.selection import plan_study
from tests.support.data import (
    IDS,
    TASKS,
    edit_json,
    frame_number,
    reply,
    write_json,
    write_tasks,
    write_video,
)
from tests.support.ffmpeg import ffmpeg, needs_ffmpeg
from tests.support.rating import answers, fetch, rate_all, rating

MODELS = ("wan-base", "wan-tuned")


@pytest.fixture
def study(tmp_path):
    return tmp_path / "ratings"


@pytest.fixture
def flags(data, study, tmp_path):
    for frames, model in enumerate(MODELS, 16):
        for task in TASKS:
            write_video(tmp_path / "outputs" / model / task / "video.mp4", frames)
    return [tmp_path / "outputs", "--data", data, "--out", study]


def test_it_serves_its_own_videos_and_takes_answers_from_its_own_page(flags, study):
    answer = {"qa_id": "q01", "verdict": "no"}
    with rating(*flags, "--rater", "a") as url:
        bare = f"http://{urlsplit(url).netloc}/"
        assert urlsplit(url).hostname == "127.0.0.1"
        assert fetch(f"{url}videos/5/file")[1][4:8] == b"ftyp"
        refused = {
            403: [
                fetch(f"{bare}videos/0/file"),
                fetch(f"{bare}videos/0", answer),
                fetch(url, Host="other.invalid"),
                fetch(f"{url}videos/0", answer, Origin="http://other.invalid"),
                fetch(f"{url}videos/0", answer, Origin=""),
            ],
            404: [
                fetch(url + route)
                for route in ("videos/6/file", "../server.py", "rating_study.json")
            ],
            400: [
                fetch(f"{url}videos/0", answer | wrong)
                for wrong in ({"verdict": "maybe"}, {"qa_id": "q99"})
            ],
            413: [fetch(f"{url}videos/0", answer | {"rationale": "x" * 5000})],
        }
    assert {code: {s for s, _ in each} for code, each in refused.items()} == {
        c: {c} for c in refused
    }
    assert answers(study) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_sends_its_security_headers_and_stops_with_only_a_summary(flags, capfd, stop):
    browser = build_opener(ProxyHandler({}))
    with rating(*flags, "--rater", "a", stop=stop) as url, browser.open(url) as page:
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]
        assert page.headers["Cache-Control"] == "no-store"
    summary = capfd.readouterr().err.partition("Press Ctrl-C to stop.")[2]
    assert summary.strip() == "0 of 6 videos are fully rated."


@pytest.mark.thorough
def test_several_raters_are_read_like_any_verdicts(cli, flags, study, data):
    with rating(*flags, "--rater", "a") as first, rating(*flags, "--rater", "b") as second:
        assert "already rating" in cli("rate", *flags, "--rater", "a").err
        orders = ([fetch(f"{u}videos/{n}/file")[1] for n in range(6)] for u in (first, second))
        assert next(orders) != next(orders)
        rate_all(first)
        rate_all(second, q07="no")

    def overall(verdicts, *more):
        return cli("score", "--verdicts", verdicts, "--json", *more).json["pooled"]["overall"]

    assert (overall(study / "a/wan-base"), overall(f"{study}/b:wan-base")) == (100, 0)
    assert overall(f"{study}:wan-tuned") == 50
    copy = shutil.copytree(study / "b/wan-base", study.with_name("copy"))
    assert overall(copy, "--data", data) == 0
    items = cli("agree", study / "a", study / "b", "--json").json["items"]
    assert (items["count"], items["agreement"]) == (42, pytest.approx(600 / 7))
    assert (
        cli("agree", copy, f"{study}:wan-base", "--data", data, "--json").json["items"]["count"]
        == 42
    )


def test_two_models_of_one_name_are_not_pooled(flags, study, data, tmp_path):
    def extend(folder, level):
        plan = plan_study(study, find_candidates([str(folder)], Reader(data, level)), 3)
        plan.save()
        return len(plan.models[0].videos)

    own = tmp_path / "outputs/wan-base"
    assert extend(own, "L1") == 1
    with pytest.raises(InputError, match="may be another model's"):
        extend(shutil.copytree(tmp_path / "outputs/wan-tuned", tmp_path / "wan-base"), "L2")
    assert extend(own, "L2") == 3


@pytest.mark.thorough
def test_a_study_keeps_its_videos(cli, flags, study, tmp_path):
    def listed(*more):
        with rating(*flags, "--rater", "a", *more):
            subjects = json.loads((study / "rating_study.json").read_bytes())["subjects"]
        return [{video["task"] for video in subject["videos"]} for subject in subjects]

    one, same = listed("--sample", 1)
    assert one == same < listed("--sample", 2)[0] == listed()[0]
    write_video(tmp_path / "outputs/wan-base" / one.pop() / "video.mp4", frames=20)
    assert "not the video of this study" in cli("rate", *flags, "--rater", "a").err
    assert cli("rate", "--out", tmp_path / "data", "--rater", "a").status == 2
    assert cli("rate", *flags, "--rater", "../a").status == 2


@pytest.mark.thorough
def test_a_refused_command_leaves_the_study_as_it_was(cli, flags, study, data, tmp_path):
    def refusal(*more, rater="b"):
        before = (study / "rating_study.json").read_bytes()
        result = cli("rate", *flags, "--rater", rater, "--sample", 3, *more)
        assert (result.status, (study / "rating_study.json").read_bytes()) == (2, before)
        return result.err

    def set_chinese(text):
        for file in data.glob("checklists/*"):
            edit_json(file, lambda d: d["items"][0].update(question_zh=text))

    set_chinese("满了吗")
    with rating(*flags, "--rater", "a", "--sample", 1) as url:
        rate_all(url)
        assert "already rating" in refusal(rater="a")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Choose another port" in refusal("--port", port)
        cli("rate", *flags[:-1], tmp_path / "new", "--rater", "a", "--port", port)
        assert not (tmp_path / "new").exists()
    with locked(study):
        assert "Another command is writing" in refusal()
    (damaged := next(study.glob("a/*/*.json"))).write_text("{")
    assert str(damaged) in refusal(rater="a")
    set_chinese("空了吗")
    assert "The Chinese checklist of" in refusal()
    set_chinese("满了吗")
    for file in data.glob("specs/*"):
        edit_json(file, lambda d: d.update(prompt_for_gen="empty the red beaker"))
    assert "The instruction of" in refusal()


@needs_ffmpeg
def test_a_served_video_is_h264_with_the_same_frames_and_nothing_else(data, study, tmp_path):
    encodings = {
        "t1_L1.mp4": ["copy", "-bsf:v", f"h264_metadata=sei_user_data={'ab' * 16}+wan-tuned"],
        "t2_L2.mov": ["mpeg4", "-q:v", 2],
    }
    (videos := tmp_path / "wan-tuned").mkdir()
    inputs = ["-i", write_video(tmp_path / "plain.mp4"), "-f", "lavfi", "-i", "sine=d=1"]
    tags = ["-metadata", "comment=wan-tuned", "-metadata:s:v", "handler_name=wan-tuned"]
    for name, encoding in encodings.items():
        ffmpeg(*inputs, *tags, "-c:v", *encoding, videos / name)
        assert (videos / name).read_bytes().count(b"wan-tuned") >= 2
    with rating(videos, "--data", data, "--out", study, "--rater", "a") as url:
        served = [fetch(f"{url}videos/{position}/file")[1] for position in range(2)]
    for video in served:
        assert b"wan-tuned" not in video
        with av.open(io.BytesIO(video)) as container:
            assert [stream.codec_context.name for stream in container.streams] == ["h264"]
            assert [frame_number(f.to_image()) for f in container.decode()] == list(range(16))


@pytest.mark.thorough
@needs_ffmpeg
def test_a_damaged_video_takes_no_answers_and_the_study_can_end(cli, flags, study, tmp_path):
    no_header, cut_off = (tmp_path / "outputs/wan-base" / t / "video.mp4" for t in TASKS[:2])
    source = ["-f", "lavfi", "-i", "testsrc2=d=4:s=96x64", "-pix_fmt", "yuv420p"]
    ffmpeg("-y", *source, "-movflags", "+faststart", cut_off)
    for video in (no_header, cut_off):
        video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    with rating(*flags, "--rater", "a") as url:
        rate_all(url)
        progress = json.loads(fetch(f"{url}videos")[1])
        assert sorted(progress["states"]) == ["rated"] * 4 + ["skipped"] * 2
        skipped = f"{url}videos/{progress['states'].index('skipped')}"
        replies = [fetch(skipped), fetch(skipped, {"qa_id": "q01", "verdict": "no"})]
    assert [(status, b"wan-" in body) for status, body in replies] == [(200, False), (500, False)]
    assert len(answers(study)) == 4
    unjudged = cli("score", "--verdicts", f"{study}:wan-base", "--json").json["unjudged"]
    assert list(unjudged) == TASKS[:2]
    assert all(why.startswith("skipped, because it cannot be read: ") for why in unjudged.values())


def test_a_late_request_or_a_swapped_video_changes_no_answer(flags, study, tmp_path):
    with rating(*flags, "--rater", "a") as url:

        def send(verdict, at):
            return fetch(f"{url}videos/0", {"qa_id": "q01", "verdict": verdict, "sent_at": at})[0]

        assert [send("no", 2), send("yes", 1)] == [200, 409]
        for video in tmp_path.glob("outputs/*/*/video.mp4"):
            write_video(video, frames=20)
        assert [send("yes", 3), fetch(f"{url}videos/1/file")[0]] == [409, 409]
    assert answers(study) == [["no"]]


@pytest.mark.thorough
def test_a_larger_sample_moves_the_videos_so_an_older_page_cannot_answer(flags, study):
    with rating(*flags, "--rater", "a", "--sample", 1) as older:
        assert (study / ".a.address").stat().st_mode & 0o077 == 0
    with rating(*flags, "--rater", "a", "--sample", 3):
        assert fetch(f"{older}videos/0", {"qa_id": "q01", "verdict": "no"})[0] == 403


@pytest.fixture
def rated(flags, study):
    with rating(*flags, "--rater", "a") as url:
        rate_all(url)
    return study


def test_agree_and_calibrate_use_what_both_sides_share(cli, rated, data, tmp_path):
    shutil.copytree(rated / "a/wan-base", rated / "b/wan-base")
    result = cli("agree", rated / "a", rated / "b", "--json").json
    assert (result["items"]["count"], result["coverage"]) == (21, {"judged": 3, "total": 6})
    assert "Models with no video judged by both: wan-tuned." in result["notes"]

    for model, task in itertools.product(MODELS, TASKS):
        write_json(tmp_path / "judged" / model / f"{task}.json", reply())
    places = [tmp_path / "judged", "--ratings", rated / "b", "--data", data]
    result = cli("calibrate", *places, "--json").json
    assert [views["pooled"]["rated"] for views in result["models"].values()] == [3, 0]
    assert any("do not record which video" in note for note in result["notes"])

    assert "agree with themselves" in cli("agree", rated, rated / "b").err
    nothing = cli("agree", f"{rated}/a:wan-tuned", f"{rated}/b:wan-tuned")
    assert (nothing.status, "No video has verdicts on both sides" in nothing.err) == (2, True)


@pytest.mark.thorough
def test_answers_stay_tied_to_their_video_and_wording(cli, rated, data, server, tmp_path):
    videos, verdicts = tmp_path / "outputs/wan-base", tmp_path / "verdicts"
    people, copy = f"{rated}:wan-base", shutil.copytree(rated / "a/wan-base", tmp_path / "copy")

    def after_judging(videos, out):
        judge = ["--model", "vlm", "--base-url", server.url, "--out", out]
        cli("judge", "--videos", videos, "--data", data, *judge)
        commands = [
            ["agree", out, people],
            ["agree", out, copy],
            ["calibrate", out, "--ratings", people],
            ["report", people, "--videos", videos, "--out", tmp_path / "page/report.html"],
        ]
        return [cli(*command, "--data", data) for command in commands]

    assert [result.status for result in after_judging(videos, verdicts)] == [0] * 4
    other = shutil.copytree(videos, tmp_path / "other")
    write_video(other / "t2_L2/video.mp4", frames=24)
    results = after_judging(other, tmp_path / "later")
    assert [(result.status, "t2_L2" in result.err) for result in results] == [(2, True)] * 4
    refused = cli("agree", verdicts, tmp_path / "later", "--data", data)
    assert (refused.status, "has different videos for t2_L2" in refused.err) == (2, True)

    file = rated / "a/wan-tuned/t1_L1.json"
    edit_json(file, lambda d: d["qa_results"][2].update(question="Is it red?"))
    assert "answers another question q03" in cli("score", "--verdicts", f"{rated}:wan-tuned").err
    shutil.copy(rated / "a/wan-base/t1_L1.json", file)
    assert "about another video" in cli("score", "--verdicts", f"{rated}:wan-tuned").err


@pytest.mark.thorough
def test_ratings_are_scored_with_the_checklists_in_data(cli, flags, study, data):
    with rating(*flags, "--rater", "a") as url:
        rate_all(url, q02="no")
    edit_json(
        data / "checklists/t1_L1_qa.json", lambda d: d["items"][1].update(importance="critical")
    )
    edit_json(data / "checklists/t2_L2_qa.json", lambda d: d["items"][1].update(question="Red?"))
    stored, edited = (
        cli("score", "--verdicts", f"{study}:wan-base", "--json", *more).json
        for more in ([], ["--data", data])
    )
    assert edited["L1"]["overall"] < stored["L1"]["overall"]
    assert edited["unjudged"] == {"t2_L2": "q02 was reworded after it was judged"}


def test_two_models_are_not_rated_as_one(cli, flags, tmp_path):
    for task, lora in zip(TASKS, ["a", "a", "b"], strict=True):
        meta = {"format": 1, "model": "wan", "lora": lora}
        write_json(tmp_path / "outputs/wan-tuned" / task / "meta.json", meta)
    assert "one score cannot mix them" in cli("rate", *flags, "--rater", "a").err


def test_the_human_score_of_the_whole_set_is_estimated(cli, study, tmp_path):
    """The judge passes all 40 videos, and people find a critical miss in each of 12."""
    data = write_tasks(tmp_path / "many", "m", ["L1"] * 36 + ["L2"] * 4)
    for spec in data.glob("specs/*"):
        task = spec.name.removesuffix("_spec.json")
        write_video(tmp_path / "videos/wan" / f"{task}.mp4", frames=2)
        write_json(tmp_path / "wan" / f"{task}.json", reply())
    places = ["--data", data, "--out", study]
    with rating(tmp_path / "videos/wan", *places, "--rater", "a", "--sample", 12) as url:
        rate_all(url, q03="no")
    result = cli("calibrate", tmp_path / "wan", "--ratings", study, "--data", data, "--json")
    found = result.json["models"]["wan"]
    low, high = found["pooled"]["interval"]
    assert (found["pooled"]["judge"], found["pooled"]["rated"]) == (100, 12)
    assert low < found["pooled"]["estimate"] == pytest.approx(50 * 0.5**0.25) and high < 70
    assert found["L2"]["estimate"] is None
    assert cli("calibrate", study, "--ratings", tmp_path / "wan", "--data", data).status == 2


def test_a_study_carries_the_mark_of_contamination(cli, flags, study, data, tmp_path):
    (tmp_path / "outputs/wan-tuned/CONTAMINATED.txt").write_text("")
    for task in TASKS:
        write_json(tmp_path / "wan-tuned" / f"{task}.json", reply())
    with rating(*flags, "--rater", "a") as url:
        rate_all(url)
    assert "(contaminated" not in cli("score", "--verdicts", f"{study}:wan-base").out
    assert "(contaminated" in cli("score", "--verdicts", f"{study}:wan-tuned").out
    estimate = cli("calibrate", tmp_path / "wan-tuned", "--ratings", study, "--data", data).out
    assert "; contaminated)" in estimate and "Contaminated: " in estimate


def test_a_sample_of_one_level_says_nothing_of_both(cli, tmp_path):
    data = write_tasks(tmp_path / "many", "m", ["L1", "L2"] * 20)
    tasks = [spec.name.removesuffix("_spec.json") for spec in sorted(data.glob("specs/*"))]
    for task in tasks:
        write_json(tmp_path / "wan" / f"{task}.json", reply())
    rated = {task: {"wan": dict.fromkeys(IDS, "yes")} for task in tasks if task.endswith("L1")}
    write_json(file := tmp_path / "ratings.json", rated)
    found = cli("calibrate", tmp_path / "wan", "--ratings", file, "--data", data, "--json").json
    assert [view["estimate"] for view in found["models"]["wan"].values()] == [100, None, None]


@pytest.mark.thorough
def test_ratings_are_never_paired_with_other_videos(cli, train, run, study):
    train()
    with rating(f"{run.path}:1", "--out", study, "--rater", "a") as url:
        rate_all(url)
    assert cli("agree", f"{run.path}:1", study).status == 0
    for command in (
        ["agree", f"{run.path}:0", study],
        ["calibrate", f"{run.path}:0", "--ratings", study],
    ):
        assert "has different videos" in cli(*command).err


@pytest.mark.parametrize(("passing", "following"), [(0.6, 0.85), (0.05, 0.4), (0.6, 0)])
def test_the_interval_covers_whatever_the_judge_is_worth(passing, following):
    random, covered = np.random.default_rng(0), []
    for _ in range(500):
        human, own = (100 * random.random(204) * (random.random(204) < p) for p in (passing, 0.6))
        judge = np.where(random.random(204) < following, human, own)
        _, (low, high) = prediction_powered(human[:30], judge[:30], judge)
        covered.append(low <= human.mean() <= high)
    assert np.mean(covered) >= 0.94


def test_a_judge_that_follows_people_corrects_an_unlucky_sample():
    human = np.linspace(0, 60, 200)
    estimate, (low, high) = prediction_powered(human[:40], human[:40] + 30, human + 30)
    assert estimate == pytest.approx(30) and high - low < 12
    assert prediction_powered(human, human[::-1], human) == (
        pytest.approx(30),
        pytest.approx((30, 30)),
    )
