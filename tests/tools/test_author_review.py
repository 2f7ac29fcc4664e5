"""The review page in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.authoring import asked, by_rote, run_author, stage_of, tasks_in
from tests.support.data import reply, scene, write_footage
from tests.support.rating import fetch, serving
from tests.support.server import completion

MARKUP = "<img src=x onerror=\"document.title='run'\">"

pytestmark = pytest.mark.thorough


@pytest.fixture
def lab(tmp_path):
    return tmp_path / "lab"


@pytest.fixture
def author(cli, server, lab, tmp_path):
    """The photo `a`, and the clip `b`, which fails two questions."""

    def respond(request):
        if stage_of(request) != "reference":
            return by_rote(request)
        verdicts = reply(request.ids, q04="no", q05="no")
        verdicts["qa_results"][3]["rationale"] = MARKUP
        return completion(verdicts)

    server.respond = respond
    write_footage(tmp_path / "in/b.mp4", 0, seconds=1)
    scene(1).save(tmp_path / "in/a.png")
    (tmp_path / "in/a.txt").write_text("Stir.")
    return lambda: run_author(cli, server, lab, tmp_path / "in")


def test_edit_approve_and_reject_by_keyboard(author, page, server, lab):
    splits = author().json["placed"]
    with serving("author", "--out", lab, "--review") as url:
        page.goto(url)
        expect(page.locator("#about")).to_have_text("b · L1")
        expect(page.locator("li small").first).to_have_text(f"Your clip gets no. {MARKUP}")
        expect(page.locator("#clip")).to_have_js_property("videoWidth", 160)

        page.keyboard.press("Enter")
        page.keyboard.press("Control+a")
        page.keyboard.type("Is a jar full?")
        for key in ("Escape", "i", "ArrowDown", "ArrowDown", "x", "n", "?", "Enter", "e"):
            page.keyboard.press(key)
        page.keyboard.press("Control+a")
        page.keyboard.type("Fill a jar.")
        expect(page.locator("#saving")).to_have_text("Saved")
        edited = tasks_in(lab)["b"]
        assert (edited.instruction, edited.spec["labels"]) == ("Fill a jar.", "model-labelled")
        assert [item.qa_id for item in edited.checklist] == [f"q0{n}" for n in range(2, 8)]
        reworded = edited.checklist[2]
        assert (reworded.question, reworded.importance) == ("Is a jar full?", "standard")
        assert ("q04" in edited.chinese, "q05" in edited.chinese) == (False, True)
        expect(page.locator("li small:not(:empty)")).to_have_text(["Your clip gets no."])

        page.keyboard.press("Escape")
        page.keyboard.press("a")
        expect(page.locator("#picture")).to_have_js_property("naturalWidth", 320)
        page.keyboard.press("r")
        expect(page.locator("#progress")).to_have_text("1 approved, 1 rejected, 0 open")
        assert list(tasks_in(lab)) == ["b"]
        assert "Another process" in author().err

    result = author().json
    assert (result["approved"], result["rejected"]) == (["b"], ["a"])
    assert (tasks_in(lab), asked(server)) == ({"b": edited}, {"reference": 1})

    with serving("author", "--out", lab, "--review") as url:
        page.goto(url)
        expect(page.locator("#state")).to_have_text("approved")
        page.keyboard.press("]")
        expect(page.locator("#state")).to_have_text("rejected")
        page.keyboard.press("a")
        expect(page.locator("#state")).to_have_text("approved")
    assert tasks_in(lab)["a"].first_frame.parts[-3] == splits["a"]


def test_nothing_is_lost_or_approved_unseen(author, page, lab):
    author()
    instruction = lab / "drafts/b/instruction.txt"
    with serving("author", "--out", lab, "--review") as url:
        task = json.loads(fetch(f"{url}tasks/0")[1]) | {"decision": "approved"}
        assert fetch(f"{url}tasks/0", task, Origin="null")[0] == 403
        assert fetch(url[:-3] + "/tasks/0")[0] == 403
        assert fetch(f"{url}tasks/0", task | {"items": []})[0] == 409
        assert fetch(f"{url}tasks/2")[0] == 404
        assert fetch(f"{url}tasks/0/clip", Range="bytes=4-7") == (206, b"ftyp")

        page.goto(url)
        expect(page.locator("#about")).to_have_text("b · L1")
        page.route("**/tasks/0", lambda route: route.abort(), times=1)
        page.locator("#instruction").fill("Mine.")
        expect(page.locator("#saving")).to_have_text("Not saved")
        page.click("#next")
        expect(page.locator("#about")).to_have_text("a · L1")
        assert instruction.read_text() == "Mine.\n"

        page.click("#previous")
        expect(page.locator("#about")).to_have_text("b · L1")
        instruction.write_text("From an editor.")
        page.keyboard.press("a")
        expect(page.locator("#problem")).to_contain_text("changed in another place")
    assert (author().json["approved"], instruction.read_text()) == ([], "From an editor.")
