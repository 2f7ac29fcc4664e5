"""The rating page in Chromium."""

import io
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.data import TASKS, edit_json, frame_number, write_tasks, write_video
from tests.support.rating import answers, fetch, rate_all, rating

MARKUP = "<img src=x onerror=\"document.title='run'\">"
QUESTIONS, FILE = re.compile(r"/videos/\d+$"), re.compile(r"/file$")
# A phone upright and sideways, a tablet, and a small laptop.
SCREENS = [(390, 664), (844, 390), (820, 1100), (1366, 650)]


@dataclass
class Served:
    url: str
    folder: Path

    def open(self, page):
        page.goto(self.url)
        on_video(page, 1)

    @property
    def answers(self):
        """The first letters of the saved verdicts on each video."""
        return sorted("".join(v[0] for v in verdicts) for verdicts in answers(self.folder))


@pytest.fixture(scope="module")
def one_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    data = write_tasks(root / "data", "t", ["L1", "L2"])
    for task in TASKS[:2]:
        write_video(root / "wan" / f"{task}.mp4")
    with rating(root / "wan", "--data", data, "--out", root / "study", "--rater", "a") as url:
        yield Served(url, root / "study")


@pytest.fixture
def study(one_server):
    """Two videos with seven questions each, and no answers yet."""
    shutil.rmtree(one_server.folder / "a", ignore_errors=True)
    return one_server


def on_video(page, number):
    expect(page.locator("h1")).to_contain_text(f"Video {number} of")
    page.locator("li").first.wait_for(state="attached")


def expect_saved(page, count):
    expect(page.locator(".unsaved")).to_have_count(0)
    expect(page.locator("[aria-pressed=true]")).to_have_count(count)


def dropping(qa_id):
    return lambda r: r.abort() if qa_id in (r.request.post_data or "") else r.continue_()


def button(page, question, name):
    return page.locator("li").nth(question - 1).get_by_role("button", name=name)


@pytest.mark.thorough
def test_rating_by_keyboard_is_saved_at_once_and_resumes(cli, data, videos, tmp_path, page):
    seen, out = [], tmp_path / "ratings"
    model = videos.rename(tmp_path / "wan-tuned")
    page.on("response", lambda response: seen.append(response))
    with rating(model, "--data", data, "--out", out, "--rater", "a", stop=signal.SIGKILL) as url:
        Served(url, out).open(page)
        page.keyboard.type("yyyyyyy\n")
        on_video(page, 2)
        for key in ("y", "n", "ArrowUp", "u"):
            page.keyboard.press(key)
        expect(page.locator("[aria-pressed=true]")).to_have_text(["Yes Y", "Unjudgeable U"])
        assert sorted(answers(out)) == [["yes", "unjudgeable"], ["yes"] * 7]
        bodies = [r.url + str(r.body()) for r in seen if r.url.startswith("http")]
        assert not any("wan-" in text for text in [*bodies, page.content()])
    page.keyboard.press("y")
    expect(page.get_by_role("alert")).to_contain_text("not saved")
    expect(page.locator("[aria-pressed=true]")).to_have_count(2)

    asked = []
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
    page.goto("about:blank")
    with rating("--out", out, "--rater", " A "):
        page.goto(url)  # the same address, and the answer that was not saved is sent now
        on_video(page, 2)
        expect(page.locator("[aria-current=true] p")).to_contain_text("4. ")
        button(page, 4, "Yes").click()
        page.keyboard.type("yyy\n")
        on_video(page, 3)
        page.keyboard.type("yyyyyyy")
        expect(page.locator("#finished")).to_be_visible()
    assert asked == ["beforeunload"]
    [model] = cli("leaderboard", out, "--json").json["models"]
    assert model["judge"] == "human"
    assert model["pooled"]["overall"] == pytest.approx(100 * (2 + 0.8**0.25) / 3)


@pytest.mark.thorough
def test_frames_step_one_by_one_and_questions_come_in_chinese(data, videos, tmp_path, page):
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

    with rating(videos, "--data", data, "--out", tmp_path / "r", "--rater", "a") as url:
        page.goto(url)
        on_video(page, 1)
        page.wait_for_function("() => video.currentTime > 0")
        assert after(*["ArrowLeft"] * 18) == 0
        assert [after(key) for key in ["ArrowRight"] * 3 + ["ArrowLeft"]] == [1, 2, 3, 2]
        expect(page.locator("#instruction")).to_have_text(MARKUP)
        expect(page.locator("li p").first).to_have_text(f"1. {MARKUP}")
        page.keyboard.press("l")
        expect(page.locator("li p").first).to_have_text("1. 烧杯满了吗")
        expect(page.locator("li p").last).to_have_text("7. Is q07 met?")
        assert page.title() != "run"


@pytest.mark.thorough
def test_a_failed_correction_is_never_called_saved(study, page):
    rate_all(study.url)
    study.open(page)
    expect(page.locator("#finished")).to_be_visible()
    page.route(QUESTIONS, lambda route: route.abort())
    button(page, 2, "No").click()
    expect(page.get_by_role("alert")).to_contain_text("not saved: video 1, question 2.")
    page.keyboard.press("]")
    expect(page.locator("#why")).to_contain_text("was not loaded")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.locator("#finished")).to_be_hidden()

    page.unroute(QUESTIONS)
    expect(page.locator("#finished")).to_be_visible()
    assert study.answers == ["ynyyyyy", "yyyyyyy"]
    page.get_by_role("button", name="Try again").click()
    on_video(page, 2)


def test_each_key_stays_with_its_question_when_a_request_is_dropped(study, page):
    study.open(page)
    page.route(QUESTIONS, dropping("q02"))
    page.keyboard.type("ynyu")
    expect(page.locator("[aria-pressed=true]")).to_have_count(3)
    expect(button(page, 4, "Unjudgeable")).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_role("alert")).to_contain_text("video 1, question 2.")
    expect(page.locator("li").nth(1)).to_contain_text("Not saved")
    page.unroute(QUESTIONS)
    expect(page.get_by_role("alert")).to_be_hidden()
    assert study.answers == ["ynyu"]


@pytest.mark.thorough
def test_a_request_that_hangs_cannot_undo_a_correction(study, page):
    study.open(page)
    held = []
    page.route(QUESTIONS, lambda route: route.continue_() if held else held.append(route))
    for key in ("y", "ArrowUp", "n"):
        page.keyboard.press(key)
    expect(page.locator("#notice")).to_have_text("Saving 1 answer.")
    expect(page.locator("[aria-pressed=true]")).to_have_text("No N", timeout=20_000)
    late = held[0].request
    assert late.post_data_json["verdict"] == "yes"
    assert fetch(late.url, late.post_data_json)[0] == 409
    assert study.answers == ["n"]


def test_an_older_tab_does_not_overwrite_an_answer(study, page):
    study.open(page)
    study.open(newer := page.context.new_page())
    newer.keyboard.press("y")
    expect_saved(newer, 1)
    page.keyboard.type("nn")
    expect(page.get_by_role("alert")).to_contain_text("question 1. This was changed in another")
    page.get_by_role("button", name="Discard").click()
    expect(page.locator("[aria-pressed=true]")).to_have_text(["Yes Y", "No N"])
    assert study.answers == ["yn"]


@pytest.mark.parametrize("slow", [QUESTIONS, FILE], ids=["questions", "file"])
def test_keys_are_ignored_until_the_video_is_on_screen(study, page, slow):
    study.open(page)
    page.evaluate("() => { performance.now = () => 1e9 }")  # so all keys are one burst
    held = []
    page.route(slow, lambda route: held.append(route))
    with page.expect_request(slow):
        page.keyboard.type("]ynu")
    expect(page.locator("#notice")).to_contain_text("ignored, because the video was not on screen")
    held[0].continue_()
    page.wait_for_function("() => video.currentTime > 0")
    page.keyboard.press("y")
    page.evaluate("() => { performance.now = () => 2e9 }")
    on_video(page, 2)
    expect_saved(page, 0)
    assert study.answers == []


def test_a_key_too_many_changes_nothing(study, page):
    study.open(page)
    page.keyboard.type("yyyyyyyn")
    expect(page.locator("#notice")).to_contain_text("ignored, because no question is selected")
    expect_saved(page, 7)
    page.keyboard.type("][")
    on_video(page, 1)
    page.keyboard.press("n")
    expect_saved(page, 7)
    assert study.answers == ["yyyyyyy"]
    page.keyboard.press("ArrowUp")
    page.keyboard.press("u")
    expect_saved(page, 7)
    assert study.answers == ["yyyyyyu"]


def test_enter_and_space_press_a_button_that_was_reached_with_tab(study, page):
    study.open(page)
    button(page, 1, "Yes").focus()
    for key in ("Tab", "Enter", "Tab", "Tab", "Space"):
        page.keyboard.press(key)
    expect_saved(page, 2)
    assert study.answers == ["ny"]

    # After an answer by key or by mouse, Enter goes on to the next video again.
    page.keyboard.type("u\n")
    on_video(page, 2)
    button(page, 1, "No").click()
    page.keyboard.press("Enter")
    on_video(page, 1)
    expect(page.locator("#notice")).to_have_text("4 questions left.")
    assert study.answers == ["n", "nyu"]


@pytest.mark.thorough
def test_a_video_that_the_browser_cannot_play_takes_no_answers(study, page, cli):
    page.route(FILE, lambda route: route.fulfill(body=b"no video"), times=1)
    page.goto(study.url)
    expect(page.locator("#why")).to_contain_text("cannot play")
    page.keyboard.press("y")
    page.get_by_role("button", name="Skip this video").click()
    on_video(page, 2)
    page.keyboard.type("nnnnnnn")
    expect(page.locator("#finished")).to_contain_text("except for 1 skipped")
    assert study.answers == ["nnnnnnn"]
    unjudged = cli("score", "--verdicts", study.folder, "--json").json["unjudged"]
    assert list(unjudged.values()) == ["skipped, because the rater's browser cannot play it"]

    page.keyboard.press("[")
    on_video(page, 1)
    expect(page.locator("#finished")).to_be_hidden()


@pytest.mark.thorough
def test_the_video_stays_in_view_beside_a_long_official_checklist(official, tmp_path, page):
    write_video(tmp_path / "wan/121_L2_013_materials_science.mp4")
    out = tmp_path / "ratings"
    page.route(QUESTIONS, dropping("q19"))
    page.on("dialog", lambda dialog: dialog.accept())
    with rating(tmp_path / "wan", "--data", official, "--out", out, "--rater", "a") as url:
        for width, height in SCREENS:
            shutil.rmtree(out / "a", ignore_errors=True)
            page.set_viewport_size({"width": width, "height": height})
            Served(url, out).open(page)
            expect(page.locator("#instruction")).to_be_in_viewport()
            page.keyboard.type("y" * 19)
            expect(page.get_by_role("alert")).to_contain_text("question 19.")
            for part in ("video", "#unfinished", "#problem", "li:last-child"):
                expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
            assert page.locator("video").bounding_box()["height"] >= 160
            assert page.evaluate("() => document.documentElement.scrollWidth") == width


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_themes_are_readable(study, page, scheme):
    def luminance(colour):
        linear = [(int(value) / 255) ** 2.2 for value in re.findall(r"\d+", colour)]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    page.emulate_media(color_scheme=scheme)
    study.open(page)
    page.keyboard.type("ynu")
    expect_saved(page, 3)
    texts = page.locator("h1, p, output, small, button").evaluate_all("""all => all.map(each => {
        let behind = each;
        while (getComputedStyle(behind).backgroundColor.startsWith("rgba"))
            behind = behind.parentElement;
        return [getComputedStyle(each).color, getComputedStyle(behind).backgroundColor];
    })""")
    pairs = [[luminance(colour) for colour in pair] for pair in texts]
    assert min(max(pair) / min(pair) for pair in pairs) >= 4.5  # WCAG's level AA
    ink, paper = pairs[0]
    assert (paper < ink) == (scheme == "dark")
