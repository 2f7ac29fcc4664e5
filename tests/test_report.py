import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.data import edit_json, reply
from tests.support.server import completion

ATTACK = "<img src=x onerror=\"document.title='run'\"> & {{ 7 * 7 }}"


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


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
    page.wait_for_function("[...document.querySelectorAll('video')].every(v => v.videoWidth)")
    assert page.locator("video").count() == 4
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 4
    assert page.locator(".headline b").all_inner_texts() == ["42.0 → 42.0"] * 3
    assert page.locator("body").inner_text().count(ATTACK) == 5
    assert all(url.startswith(("file:", "data:")) for url in requests)
