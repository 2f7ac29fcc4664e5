import shutil

import pytest

from tests.support.data import edit_json, reply, write_video
from tests.support.results import NAMES, write_benchmark, write_verdicts, zeros
from tests.support.server import completion

ATTACK = "<img src=x onerror=\"document.title='run'\"> & {{ 7 * 7 }}"


def play_all(page):
    for video in page.locator("video").element_handles():
        video.scroll_into_view_if_needed()
        page.wait_for_function("video => video.currentTime > 0", arg=video)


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
    assert train().status == 0

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((run.path.rename(tmp_path / "moved") / "report.html").as_uri())
    play_all(page)
    assert page.locator("video").count() == 4
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 5
    assert page.locator(".headline b").all_inner_texts() == ["42.0 → 42.0"] * 3
    assert page.locator("body").inner_text().count(ATTACK) == 5
    assert all(url.startswith(("file:", "data:")) for url in requests)


@pytest.fixture
def report(cli, tmp_path):
    """Of two models, laid out as the official tools do it."""
    write_verdicts(tmp_path / "judged" / "a", zeros(0, 6) | {7: {"q03": "no", "q04": "no"}})
    write_verdicts(tmp_path / "judged" / "b", zeros(1) | {8: {"q05": "unjudgeable"}})
    (tmp_path / "judged" / "b" / f"{NAMES[11]}.json").unlink()
    for model in "ab":
        write_video(tmp_path / "outputs" / model / NAMES[0] / "video.mp4")
    places = ["--data", write_benchmark(tmp_path / "data"), "--videos", tmp_path / "outputs"]
    out = ["--out", tmp_path / "page" / "report.html"]
    return lambda *flags: cli("report", tmp_path / "judged", *places, *out, *flags)


def test_tasks_are_filtered_by_level_dimension_and_failure(report, page, tmp_path):
    assert report().status == 0
    errors = []
    page.on("pageerror", errors.append)
    page.goto((tmp_path / "page" / "report.html").as_uri())

    def shown(**choices):
        for control in ("level", "dimension", "cause", "model"):
            page.select_option(f"#{control}", choices.get(control, ""))
        return list(map(NAMES.index, page.locator("article:not([hidden]) h3").all_text_contents()))

    assert shown(level="L2") == list(range(6, 12))
    assert shown(cause="scene_gate") == [0, 1, 6]
    assert shown(cause="scored_zero", model="a", level="L2") == [6, 7]
    assert shown(cause="unjudged") == [11]
    assert shown(dimension="STATE_CORRECTNESS") == [8]
    rows = page.locator("article:not([hidden]) tbody tr:not([hidden])")
    assert rows.locator("td").all_text_contents() == ["yes", "unjudgeable"]
    assert page.locator("#count").inner_text() == "1 of 12 tasks"
    assert errors == []
    assert page.evaluate(
        "[...document.querySelectorAll('.tables > *')].every(t => t.scrollWidth <= t.clientWidth)"
    )


def test_the_pages_folder_holds_all_that_it_needs(report, page, tmp_path):
    assert report("--published").status == 0
    shutil.rmtree(tmp_path / "outputs")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(((tmp_path / "page").rename(tmp_path / "sent") / "report.html").as_uri())
    play_all(page)
    assert page.locator("video").count() == 2
    assert page.get_by_text("Wan 2.2 (published)").count() == 4
    assert all("subset" in title for title in page.locator("caption").all_text_contents())
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_another_page_is_not_overwritten(report, tmp_path):
    assert [report().status, report().status] == [0, 0]
    (tmp_path / "page" / "report.html").write_text("mine")
    assert report().status == 2
