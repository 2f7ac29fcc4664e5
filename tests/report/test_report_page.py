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
from tests.support.made_up_runs import write_run
from tests.support.reports import (
    broken_words,
    cut_off,
    is_in_view,
    legend_at,
    linked_videos,
    next_frames,
    open_row,
    play_all,
    rows,
    sort_by,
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
    assert page.locator("canvas").count() == 6
    assert page.locator(".headline b").all_inner_texts() == ["+0.0"] * 3
    task = open_row(page, "test1_L1")
    assert (task.locator("video").count(), task.text_content().count(ATTACK)) == (2, 4)
    assert all(url.startswith(("file:", "data:")) for url in requests)
    task = open_row(page, "试 #2%_L2")
    page.reload()
    assert is_in_view(task.locator("video").first)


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
    return [NAMES.index(row[0]) for row in rows(page)]


@pytest.mark.thorough
def test_tasks_are_filtered_by_level_discipline_dimension_and_cause(report, page):
    errors = []
    page.on("pageerror", errors.append)
    page.goto(report().as_uri())
    page.select_option("#cause", "scene_gate")
    assert shown_tasks(page) == [1]  # at first, only the second model's misses count
    assert "a video of b has the cause “Scene gate closed”" in page.inner_text("#criteria")

    def shown(**choices):
        for control in ("level", "discipline", "dimension", "cause", "model"):
            page.select_option(f"#{control}", choices.get(control, ""))
        return shown_tasks(page)

    assert shown(level="L2") == list(range(6, 12))
    assert shown(cause="scene_gate") == [0, 1, 6]
    assert shown(cause="scored_zero", model="a", level="L2") == [6, 7]
    assert shown(discipline="Materials science") == [4, 5, 10, 11]
    assert shown(cause="unjudged") == [11]
    assert shown(dimension="STATE_CORRECTNESS") == [8]
    assert page.inner_text("#count") == "1 of 12 tasks"
    task = open_row(page, NAMES[8])
    questions = task.locator("[data-dimension]:not([hidden])")
    assert questions.locator("td b").all_text_contents() == ["Yes.", "Unjudgeable."]
    assert "hidden: 6 of 7" in task.text_content()
    task.get_by_role("button", name="Show all questions").click()
    assert questions.count() == 7
    assert errors == []


def test_tasks_sort_by_score_and_by_change_and_a_link_keeps_the_view(report, page):
    page.set_viewport_size(LAPTOP)
    page.goto(report().as_uri())
    assert rows(page)[1] == [
        NAMES[1],
        "1",
        "Physics",
        "100.0",
        "0.0",
        "-100.0",
        "Scene gate closed",
    ]
    assert rows(page)[11][3:6] == ["100.0", "0.0 to 100.0", "n/a"]
    page.click("[data-name=score-1]")
    assert shown_tasks(page)[:4] == [0, 6, 7, 1]
    sort_by(page, "Change")
    assert shown_tasks(page) == [1, 8, 2, 3, 4, 5, 9, 10, 0, 6, 7, 11]
    sort_by(page, "Change")
    assert shown_tasks(page) == [0, 6, 7, 2, 3, 4, 5, 9, 10, 8, 1, 11]

    page.select_option("#level", "L2")
    task = open_row(page, NAMES[8])
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    next_frames(page)
    assert shown_tasks(page) == [6, 7, 9, 10, 8, 11]
    assert is_in_view(task.get_by_text("Q1?"))


def test_a_verdict_and_its_effect_are_sentences_of_their_own(report, page):
    page.goto(report().as_uri())
    for number, question, said in ((7, "Q3?", "is a critical miss"), (6, "Q1?", "closes the gate")):
        row = open_row(page, NAMES[number]).locator("[data-dimension]", has_text=question)
        assert row.locator("td").all_inner_texts() == [f"No. This {said}.", "Yes."]


def test_before_and_after_play_in_step_by_one_scrubber(report, page, tmp_path):
    for model, frames in (("a", 4), ("b", 8)):
        write_video(tmp_path / "outputs" / model / NAMES[1] / "video.mp4", frames=frames, fps=4)
    page.goto(report().as_uri())
    task = open_row(page, NAMES[1])

    def wait_until(condition):
        page.wait_for_function(
            f"(([a, b]) => !a.seeking && !b.seeking && {condition})"
            "(document.querySelectorAll('#list video'))"
        )

    wait_until("b.currentTime > 0")
    task.get_by_role("slider").fill("0.6")
    wait_until("a.paused && b.paused && a.currentTime == 0.6 && b.currentTime == 0.6")
    task.get_by_role("slider").fill("1.5")
    wait_until("a.currentTime == 1 && b.currentTime == 1.5")  # the shorter one waits at its end
    task.get_by_role("button", name="Play").click()
    wait_until("!a.paused && b.currentTime < 1 && Math.abs(a.currentTime - b.currentTime) < 0.1")
    task.get_by_role("button", name="Pause").click()
    wait_until("a.paused && b.paused && a.currentTime == Math.min(b.currentTime, 1)")


@pytest.mark.thorough
def test_only_the_videos_in_view_are_loaded_after_a_fast_scroll(report, page, tmp_path):
    for model in "ab":
        for name in NAMES[1:]:
            shutil.copytree(*(tmp_path / "outputs" / model / each for each in (NAMES[0], name)))
    page.set_viewport_size(LAPTOP)
    page.goto(report().as_uri())
    assert page.locator("#list video").count() == 0
    page.check("#open-all")
    for task in page.locator("#list > tbody").all():
        task.evaluate("task => task.scrollIntoView()")
        next_frames(page)
    page.wait_for_function(
        "v => v.currentTime > 0", arg=task.locator("video").last.element_handle()
    )
    loaded = page.evaluate(
        """[...document.querySelectorAll("video")].filter(video => video.readyState)
            .map(video => video.getBoundingClientRect().toJSON())"""
    )
    assert all(box["bottom"] >= 0 and box["top"] <= LAPTOP["height"] for box in loaded)
    assert page.locator("#list video").count() <= 10


@pytest.fixture
def runs(cli, page, tmp_path, monkeypatch):
    """Opens the report of some rows. Dev chooses round 1 of `b2`, and round 2 of the others."""
    monkeypatch.chdir(tmp_path)
    write_benchmark(tmp_path / "data")
    misses = {"a1": (12, 11), "a2": (10, 9), "b1": (6, 3), "b2": (0, 1)}
    for name, later in misses.items():
        rounds = [range(count) for count in (12, *later)]
        write_run(tmp_path / name, rounds, seed=int(name[1]), learning_rate=ord(name[0]))

    def show(*words):
        assert cli("report", *words).status == 0
        page.goto((tmp_path / "report.html").as_uri())

    return show


def test_two_rounds_of_a_run_are_marks_on_its_one_curve_which_shows_its_values(cli, runs, page):
    runs("b1:1", "b1:2")
    chart = page.locator(".charts figure").first
    assert "Dotted lines mark b1:1 and b1:2." in chart.inner_text()
    assert chart.locator("tr:visible").count() == 1
    [row] = cli("leaderboard", "b1:2", "--json").json["models"]
    low, high = row["intervals"]["pooled"]["overall"]
    assert legend_at(chart, 1) == ["round 2", f"b1 75.0 [{low:.1f}, {high:.1f}]"]
    assert legend_at(page.locator(".charts figure").last, 0) == ["step 1", "b1 0.1"]


def test_two_methods_name_their_rounds_pair_their_seeds_and_say_what_is_noise(runs, page):
    runs("A=a1,a2", "B=b2,b1")
    assert "B (unchecked; rounds 2, 1) minus A (unchecked; round 2)" in page.inner_text(".top h2")
    words = page.locator(".headline .noise").all_inner_texts()
    assert words == ["Within noise", "Within noise", "Beyond noise"]
    seeds = page.get_by_role("table", name="Overall within each seed").locator("tbody tr")
    assert [text.split()[1:3] for text in seeds.all_inner_texts()] == [["1", "8.3"], ["2", "25.0"]]
    assert "a1:2 for A, b1:2 for B" in page.inner_text("#tasks")
    cells = page.get_by_role("table", name="task by task").locator("td", has_text="[")
    assert [text.endswith(" noise") for text in cells.all_inner_texts()] == [True] * 27

    runs("Base=a1:0", "A=a1,a2", "B=b2,b1")
    assert "Base (unchecked; round 0; subset)" in page.inner_text(".top")
    pairs = page.get_by_role("table", name="Differences in Overall").locator("tbody tr")
    assert [(text.split("\t")[0], text.split()[-3]) for text in pairs.all_inner_texts()] == [
        ("A minus Base", "within"),
        ("B minus Base", "within"),
        ("B minus A, seeds paired", "beyond"),
    ]


@needs_ffmpeg
def test_a_video_that_cannot_play_gives_a_message(report, page, tmp_path):
    for number, sound in ((1, []), (2, ["-f", "lavfi", "-i", "sine=d=1"])):
        video = tmp_path / "outputs" / "a" / f"{NAMES[number]}.mp4"
        ffmpeg("-f", "lavfi", "-i", "testsrc2=d=1:s=64x64", *sound, "-c:v", "mpeg4", video)
    file = report()
    next(video for video in linked_videos(file) if NAMES[0] in video.name).unlink()
    page.goto(file.as_uri())
    for name in NAMES[:3]:
        open_row(page, name).get_by_text("This video cannot be played").first.wait_for()
    assert open_row(page, NAMES[3]).get_by_text("No video was found").count() == 2


def test_the_pages_folder_holds_all_that_it_needs(report, page, tmp_path):
    sent = report("--published").parent.rename(tmp_path / "sent")
    shutil.rmtree(tmp_path / "outputs")
    page.goto((sent / "report.html").as_uri())
    play_all(page)
    assert open_row(page, NAMES[0]).locator("video").count() == 2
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
    task = open_row(page, rows(page)[-1][0])
    for size in (PHONE, TABLET, LAPTOP):
        page.set_viewport_size(size)
        task.scroll_into_view_if_needed()
        next_frames(page)
        assert cut_off(page) + broken_words(page) == []
        assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
        if models > 2:
            continue
        row = task.locator("[data-dimension]").nth(-4)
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
    page.goto((tmp_path / "report.html").as_uri())
    for theme, paper, ink in (("light", 255, 37), ("dark", 23, 231)):
        page.emulate_media(color_scheme=theme)
        for part in ("h1", "canvas"):
            grey = np.asarray(Image.open(io.BytesIO(page.locator(part).screenshot())).convert("L"))
            assert np.median(grey) == pytest.approx(paper, abs=3)
            assert np.isclose(grey, ink, atol=3).sum() > 100
