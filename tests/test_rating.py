import io
import json
import shutil
import signal
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from labinstruct.eval.analysis.statistics import prediction_powered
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
from tests.support.rating import fetch, rate_all, rating

MARKUP = "<img src=x onerror=\"document.title='run'\">"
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


def answers(study):
    files = study.glob("*/*/*.json")
    return [[r["verdict"] for r in json.loads(f.read_bytes())["qa_results"]] for f in files]


def test_rating_by_keyboard_is_saved_at_once_and_resumes(cli, flags, study, page):
    seen = []
    page.on("response", lambda response: seen.append(response.url + str(response.body())))
    with rating(*flags, "--rater", "a", stop=signal.SIGKILL) as url:
        page.goto(url)
        expect(page.locator("li")).to_have_count(7)
        page.keyboard.type("yyyyyyy\nyn")
        page.keyboard.press("ArrowUp")
        page.keyboard.press("u")
        expect(page.locator("[aria-pressed=true]")).to_have_text(["Yes Y", "Unjudgeable U"])
        assert sorted(answers(study)) == [["yes", "unjudgeable"], ["yes"] * 7]
        assert not any("wan-" in text for text in [*seen, page.content()])
    page.keyboard.press("y")
    expect(page.get_by_role("alert")).to_contain_text("not saved")
    expect(page.locator("[aria-pressed=true]")).to_have_count(2)

    with rating("--out", study, "--rater", " A ") as url:
        page.goto(url)
        expect(page.locator("h1")).to_have_text("Video 2 of 6")
        expect(page.locator("[aria-current=true] p")).to_contain_text("3. ")
        page.locator("li").nth(2).get_by_role("button", name="Yes").click()
        page.keyboard.type("yyyy" + "\nyyyyyyy" * 4)
        expect(page.locator("#finished")).to_be_visible()
    board = cli("leaderboard", study, "--json")
    assert (board.status, [model["judge"] for model in board.json["models"]]) == (0, ["human"] * 2)
    overalls = sorted(model["pooled"]["overall"] for model in board.json["models"])
    assert overalls == pytest.approx([100 * (2 + 0.8**0.25) / 3, 100])


def test_frames_step_one_by_one_and_questions_come_in_chinese(flags, data, page):
    for task in TASKS:
        edit_json(data / f"specs/{task}_spec.json", lambda d: d.update(prompt_for_gen=MARKUP))
        texts = {"question": MARKUP, "question_zh": "烧杯满了吗"}
        edit_json(data / f"checklists/{task}_qa.json", lambda d, t=texts: d["items"][0].update(t))

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        page.wait_for_function("() => video.paused && !video.seeking")
        png = page.evaluate("""async () => {
            const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
            canvas.getContext("2d").drawImage(video, 0, 0);
            return [...new Uint8Array(await (await canvas.convertToBlob()).arrayBuffer())];
        }""")
        return frame_number(Image.open(io.BytesIO(bytes(png))))

    with rating(*flags, "--rater", "a") as url:
        page.goto(url)
        page.wait_for_function("() => video.currentTime > 0")
        assert after(*["ArrowLeft"] * 18) == 0
        assert [after(key) for key in ["ArrowRight"] * 3 + ["ArrowLeft"]] == [1, 2, 3, 2]
        expect(page.locator("#instruction")).to_have_text(MARKUP)
        expect(page.locator("li p").first).to_have_text(f"1. {MARKUP}")
        page.keyboard.press("l")
        expect(page.locator("li p").first).to_have_text("1. 烧杯满了吗")
        expect(page.locator("li p").last).to_have_text("7. Is q07 met?")
        assert page.title() != "run"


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
                for wrong in ({"verdict": "maybe"}, {"qa_id": "q99"}, {"rationale": "x" * 5000})
            ],
        }
    assert {code: {s for s, _ in each} for code, each in refused.items()} == {
        c: {c} for c in refused
    }
    assert answers(study) == []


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
    assert "(contaminated" in estimate and "Contaminated: " in estimate


def test_a_sample_of_one_level_says_nothing_of_both(cli, tmp_path):
    data = write_tasks(tmp_path / "many", "m", ["L1", "L2"] * 20)
    tasks = [spec.name.removesuffix("_spec.json") for spec in sorted(data.glob("specs/*"))]
    for task in tasks:
        write_json(tmp_path / "wan" / f"{task}.json", reply())
    rated = {task: {"wan": dict.fromkeys(IDS, "yes")} for task in tasks if task.endswith("L1")}
    write_json(file := tmp_path / "ratings.json", rated)
    found = cli("calibrate", tmp_path / "wan", "--ratings", file, "--data", data, "--json").json
    assert [view["estimate"] for view in found["models"]["wan"].values()] == [100, None, None]


def test_ratings_are_never_paired_with_other_videos(cli, train, run, study):
    train()
    with rating(f"{run.path}:1", "--out", study, "--rater", "a") as url:
        rate_all(url)
    assert cli("agree", f"{run.path}:1", study).status == 0
    for command in (
        ["agree", f"{run.path}:0", study],
        ["calibrate", f"{run.path}:0", "--ratings", study],
    ):
        assert "have different videos" in cli(*command).err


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
