"""The report's page, as a reader uses it in Chromium."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from labinstruct.eval.reader import Reader
from labinstruct.report.charts import Chart
from labinstruct.report.html_report import write_report
from tests.support.data import edit_json, reply, write_video
from tests.support.ffmpeg import ffmpeg, needs_ffmpeg
from tests.support.reports import (
    broken_words,
    cut_off,
    is_in_view,
    linked_videos,
    next_frames,
    play_all,
    write_long_results,
)
from tests.support.results import NAMES, write_benchmark, write_verdicts, zeros
from tests.support.server import completion

ATTACK = "<img src=x onerror=\"document.title='run'\"> & {{ 7 * 7 }}"
PHONE, TABLET, LAPTOP = (
    {"width": width, "height": height} for width, height in ((390, 844), (820, 1180), (1366, 650))
)


@pytest.mark.thorough
def test_the_report_plays_offline_after_a_move_and_keeps_text_as_text(
    train, run, recipe, server, page, tmp_path
):
    answer = reply(q03="no")
    answer["qa_results"][2]["rationale"] = ATTACK
    server.respond = lambda _: completion(answer)
    test = recipe.parent / "test"
    edit_json(test / "specs/test1_L1_spec.json", lambda d: d.update(prompt_for_gen=ATTACK))
    for file in list(test.glob("*/test2_L2*")):
        file.rename(file.with_name(file.name.replace("test2", "试 #2%")))
    edit_json(test / "specs/试 #2%_L2_spec.json", lambda d: d.pop("task_id"))
    assert train("--eval.text-tokens", 64).status == 0

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size(LAPTOP)
    page.goto((run.path.rename(tmp_path / "moved") / "report.html").as_uri())
    assert all(map(is_in_view, page.locator("dl, .headline, .notes, #example video").all()))
    play_all(page)
    assert page.locator("article video").count() == 4
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 6
    assert page.locator(".headline b").all_inner_texts() == ["+0.0"] * 3
    assert page.locator("body").text_content().count(ATTACK) == 5
    assert all(url.startswith(("file:", "data:")) for url in requests)
    page.get_by_role("link", name="试 #2%_L2").last.click()
    page.reload()
    assert is_in_view(page.locator("h3", has_text="试 #2%_L2"))


@pytest.fixture
def report(cli, tmp_path):
    """Of two models, laid out as the official tools do it. Returns the page's file."""
    write_verdicts(tmp_path / "judged" / "a", zeros(0, 6) | {7: {"q03": "no", "q04": "no"}})
    write_verdicts(tmp_path / "judged" / "b", zeros(1) | {8: {"q05": "unjudgeable"}})
    (tmp_path / "judged" / "b" / f"{NAMES[11]}.json").unlink()
    for model in "ab":
        write_video(tmp_path / "outputs" / model / NAMES[0] / "video.mp4")
    places = ["--data", write_benchmark(tmp_path / "data"), "--videos", tmp_path / "outputs"]

    def write(*flags):
        out = tmp_path / "page" / "report.html"
        assert cli("report", tmp_path / "judged", *places, "--out", out, *flags).status == 0
        return out

    return write


def shown_tasks(page):
    return list(map(NAMES.index, page.locator("article:not([hidden]) h3").all_text_contents()))


@pytest.mark.thorough
def test_tasks_are_filtered_by_level_dimension_and_outcome(report, page):
    errors = []
    page.on("pageerror", errors.append)
    page.goto(report().as_uri())
    page.select_option("#cause", "scene_gate")
    assert shown_tasks(page) == [1]  # at first, only the second model's misses count
    assert "a video of b has the outcome “Scene gate closed”" in page.inner_text("#criteria")

    def shown(**choices):
        for control in ("level", "dimension", "cause", "model"):
            page.select_option(f"#{control}", choices.get(control, ""))
        return shown_tasks(page)

    assert shown(level="L2") == list(range(6, 12))
    assert shown(cause="scene_gate") == [0, 1, 6]
    assert shown(cause="scored_zero", model="a", level="L2") == [6, 7]
    assert shown(cause="unjudged") == [11]
    assert shown(dimension="STATE_CORRECTNESS") == [8]
    assert page.inner_text("#count") == "1 of 12 tasks"
    task = page.locator("article:not([hidden])")
    rows = task.locator("tbody tr:not([hidden])")
    assert rows.locator("td").all_text_contents() == ["yes", "unjudgeable"]
    assert "hidden: 6 of 7" in task.text_content()
    task.get_by_role("button", name="Show all questions").click()
    assert rows.count() == 7
    assert errors == []


@pytest.mark.thorough
def test_a_filter_leads_to_its_first_match_and_a_link_keeps_filter_and_task(report, page):
    page.set_viewport_size(LAPTOP)
    page.goto(report().as_uri())
    page.locator("article").last.scroll_into_view_if_needed()
    page.select_option("#model", "")
    page.locator("article").last.scroll_into_view_if_needed()
    page.select_option("#level", "L2")
    next_frames(page)
    assert is_in_view(page.locator("h3", has_text=NAMES[6]))

    page.locator("h3 a", has_text=NAMES[9]).click()
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    next_frames(page)
    assert (shown_tasks(page), page.input_value("#model")) == (list(range(6, 12)), "")
    assert is_in_view(page.locator("h3", has_text=NAMES[9]))


@pytest.mark.thorough
def test_only_the_videos_in_view_play_after_a_fast_scroll(report, page, tmp_path):
    for model in "ab":
        for name in NAMES[1:]:
            shutil.copytree(*(tmp_path / "outputs" / model / each for each in (NAMES[0], name)))
    page.set_viewport_size(LAPTOP)
    page.goto(report().as_uri())
    page.evaluate(
        """async () => {
            for (const task of document.querySelectorAll("article")) {
                task.scrollIntoView();
                await new Promise(requestAnimationFrame);
                await new Promise(requestAnimationFrame);
            }
        }"""
    )
    page.wait_for_function("[...document.querySelectorAll('video')].at(-1).currentTime > 0")
    next_frames(page)
    playing = page.evaluate(
        """[...document.querySelectorAll("video")].filter(video => !video.paused)
            .map(video => video.getBoundingClientRect().toJSON())"""
    )
    assert playing
    assert all(box["bottom"] >= 0 and box["top"] <= LAPTOP["height"] for box in playing)


@needs_ffmpeg
def test_a_video_that_cannot_play_gives_a_message(report, page, tmp_path):
    for number, sound in ((1, []), (2, ["-f", "lavfi", "-i", "sine=d=1"])):
        video = tmp_path / "outputs" / "a" / f"{NAMES[number]}.mp4"
        ffmpeg("-f", "lavfi", "-i", "testsrc2=d=1:s=64x64", *sound, "-c:v", "mpeg4", video)
    file = report()
    next(video for video in linked_videos(file) if NAMES[0] in video.name).unlink()
    page.goto(file.as_uri())
    for task in page.locator("article").all()[:3]:
        task.scroll_into_view_if_needed()
        task.get_by_text("This video cannot be played").first.wait_for(timeout=10_000)
    assert page.locator("article").nth(3).get_by_text("No video was found").count() == 2


def test_the_pages_folder_holds_all_that_it_needs(report, page, tmp_path):
    sent = report("--published").parent.rename(tmp_path / "sent")
    shutil.rmtree(tmp_path / "outputs")
    page.goto((sent / "report.html").as_uri())
    play_all(page)
    assert page.locator("article video").count() == 2
    assert page.get_by_text("Wan 2.2 (published)").count() == 3


def test_tables_with_intervals_fit_a_phone(report, page):
    page.set_viewport_size(PHONE)
    page.goto(report().as_uri())
    assert cut_off(page) + broken_words(page) == []


@pytest.mark.thorough
@pytest.mark.parametrize("models", [2, 5])
def test_long_checklists_and_wide_tables_are_readable_at_every_size(
    cli, official, page, tmp_path, models
):
    names = [f"wan2.2_i2v_a14b_with_a_long_name_{number}" for number in range(models)]
    results = write_long_results(tmp_path, official, names)
    assert cli("report", *results, "--published", "--out", tmp_path / "page").status == 0
    page.goto((tmp_path / "page" / "report.html").as_uri())
    task = page.locator("article").last
    for size in (PHONE, TABLET, LAPTOP):
        page.set_viewport_size(size)
        assert cut_off(page) + broken_words(page) == []
        assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
        if models > 2:
            continue
        row = task.locator("tbody tr").nth(-4)
        row.evaluate("row => row.scrollIntoView({block: 'end'})")
        next_frames(page)
        videos, verdicts = task.locator("video").all(), row.locator("td").all()
        assert all(map(is_in_view, [*videos, *verdicts]))
        if size is not LAPTOP:  # there, the videos are beside the checklist
            columns = [[each.bounding_box()["x"] for each in side] for side in (videos, verdicts)]
            assert columns[0] == pytest.approx(columns[1], abs=1)


def test_the_dark_theme_covers_the_text_and_the_charts(page, tmp_path):
    results = Reader(write_benchmark(tmp_path / "data")).results(write_verdicts(tmp_path / "a"))
    chart = Chart("Reward", "step", {"reward": [(0, 0), (1, 1)]})
    write_report(tmp_path / "report.html", "A title", results, [chart])
    for theme, paper, ink in (("light", 255, 37), ("dark", 23, 231)):
        page.emulate_media(color_scheme=theme)
        page.goto((tmp_path / "report.html").as_uri())
        for part in ("h1", "img"):
            grey = np.asarray(Image.open(io.BytesIO(page.locator(part).screenshot())).convert("L"))
            assert np.median(grey) == pytest.approx(paper, abs=3)
            assert np.isclose(grey, ink, atol=3).sum() > 100
