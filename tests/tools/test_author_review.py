"""The review page in Chromium."""

import json
import signal

import pytest
from playwright.sync_api import Error, expect

from tests.support.authoring import asked, by_rote, run_author, stage_of, tasks_in
from tests.support.data import edit_json, reply, scene, write_footage
from tests.support.rating import fetch, serving
from tests.support.server import completion

MARKUP = "<img src=x onerror=\"document.title='run'\">"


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


@pytest.mark.thorough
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
        for key in ("Escape", "i", "ArrowDown", "ArrowDown", "x", "n", "?", "Escape", "e"):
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


def lose_the_reply(route):
    route.fetch()
    route.abort()


@pytest.mark.thorough
def test_nothing_is_lost_or_approved_unseen(author, page, lab):
    author()
    instruction = lab / "drafts/b/instruction.txt"
    with serving("author", "--out", lab, "--review") as url:
        task = json.loads(fetch(f"{url}tasks/b")[1]) | {"decision": "approved"}
        assert fetch(f"{url}tasks/b", task, Origin="null")[0] == 403
        assert fetch(url[:-3] + "/tasks/b")[0] == 403
        assert fetch(f"{url}tasks/b", task | {"items": []})[0] == 409
        assert fetch(f"{url}tasks/c")[0] == 404
        assert fetch(f"{url}tasks/b/clip", Range="bytes=4-7") == (206, b"ftyp")

        page.goto(url)
        expect(page.locator("#about")).to_have_text("b · L1")
        page.route("**/tasks/b", lose_the_reply, times=1)
        page.locator("#instruction").fill("Mine")
        expect(page.locator("#saving")).to_have_text("Not saved")
        page.locator("#instruction").fill("Mine.")
        page.click("#next")
        expect(page.locator("#about")).to_have_text("a · L1")
        assert instruction.read_text() == "Mine.\n"

        page.click("#previous")
        expect(page.locator("#about")).to_have_text("b · L1")
        instruction.write_text("From an editor.")
        page.keyboard.press("a")
        expect(page.locator("#problem")).to_contain_text("changed in another place")
    assert (author().json["approved"], instruction.read_text()) == ([], "From an editor.")


def reviewing(lab, **stop):
    return serving("author", "--out", lab, "--review", **stop)


def on_task(page, task_id):
    expect(page.locator("#about")).to_have_text(f"{task_id} · L1")


def another_tab(page, url):
    """It shares the first tab's storage."""
    with page.expect_popup() as opened:
        page.evaluate("url => void open(url, '', 'noopener')", url)
    on_task(opened.value, "b")
    return opened.value


def expect_saved(page):
    expect(page.locator("#saving")).to_have_text("Saved")


@pytest.mark.thorough
def test_what_is_done_while_the_server_is_stopped_is_sent_when_it_is_back(author, page, lab):
    author()
    page.on("dialog", lambda dialog: dialog.accept())
    with reviewing(lab, stop=signal.SIGKILL) as url:
        page.goto(url)
        on_task(page, "b")
    page.locator("#instruction").fill("Mine.")
    page.click("#approve")
    expect(page.locator("#saving")).to_have_text("Not saved")
    with reviewing(lab) as again:  # now `a` is the first task
        assert again == url
        expect(page.locator("#state")).to_have_text("approved")
        assert tasks_in(lab)["b"].instruction == "Mine."
    page.locator("#instruction").fill("Mine, again.")
    expect(page.locator("#saving")).to_have_text("Not saved")
    with pytest.raises(Error, match="CONNECTION_REFUSED"):
        page.reload()
    with reviewing(lab):
        page.goto(url)
        expect(page.locator("#instruction")).to_have_value("Mine, again.")
        expect(page.locator("#state")).to_have_text("open")
    assert [task.instruction for _, task in sorted(tasks_in(lab).items())] == [
        "Stir.",
        "Mine, again.",
    ]


@pytest.mark.thorough
def test_an_older_tab_overwrites_nothing_and_keeps_its_edit(author, page, lab):
    author()
    page.on("dialog", lambda dialog: dialog.accept())
    with reviewing(lab) as url:
        page.goto(url)
        on_task(page, "b")
        newer = another_tab(page, url)
        newer.keyboard.press("a")
        on_task(newer, "a")

        page.keyboard.press("r")
        expect(page.get_by_role("alert")).to_contain_text("changed in another place")
        page.locator("#instruction").fill("Stale.")
        page.reload()
        expect(page.locator("#instruction")).to_have_value("Stale.")
        page.locator("#instruction").fill("Still stale.")
        expect(page.get_by_role("alert")).to_contain_text("changed in another place")
        page.get_by_role("button", name="Discard").click()
        expect(page.locator("#instruction")).to_have_value(tasks_in(lab)["b"].instruction)
        expect(page.get_by_role("alert")).to_be_hidden()
    assert author().json["approved"] == ["b"]


@pytest.mark.thorough
def test_a_change_that_is_taken_back_leaves_the_question_whole(author, page, lab):
    author()
    file = lab / "drafts/b/checklist.json"
    edit_json(file, lambda document: document["items"][3].update(Remark="Ask Li."))
    before = json.loads(file.read_bytes())
    with reviewing(lab) as url:
        page.goto(url)
        on_task(page, "b")
        for key in ("Enter", "s", "Backspace", "Escape", "x", "x"):
            page.keyboard.press(key)
            if key in ("s", "x"):
                expect_saved(page)
        assert json.loads(file.read_bytes()) == before


def test_keys_and_clicks_do_only_what_they_were_meant_for(author, page, lab):
    def first_question():
        expect_saved(page)
        return tasks_in(lab)["b"].checklist[3]

    author()
    with reviewing(lab) as url:
        page.goto(url)
        on_task(page, "b")
        page.keyboard.press("Alt+d")
        page.keyboard.press("Enter")
        page.keyboard.press("Control+a")
        page.keyboard.type("Is the\nwax dry?")
        assert (first_question().question, first_question().dimension) == (
            "Is the wax dry?",
            "State Correctness",
        )
        expect(page.locator("#progress")).to_have_text("0 approved, 0 rejected, 2 open")

        page.locator("li").get_by_role("button", name="Remove").last.dblclick()
        expect(page.locator(".removed")).to_have_count(1)

        dimension = page.get_by_label("Dimension").first
        dimension.focus()
        dimension.select_option("Visual Safety")
        page.keyboard.type("sa")
        on_task(page, "a")
        expect(page.locator("#progress")).to_have_text("1 approved, 0 rejected, 1 open")
        assert tasks_in(lab)["b"].checklist[3].dimension == "Visual Safety"

        held = []
        page.route("**/clip", lambda route: held.append(route), times=1)
        with page.expect_request("**/clip"):
            page.keyboard.type("]r")
        expect(page.locator("#notice")).to_contain_text("ignored")
        held[0].continue_()
        on_task(page, "b")
        expect(page.locator("#state")).to_have_text("approved")

        page.click("#reject", click_count=2, delay=150)
        on_task(page, "a")
        expect(page.locator("#progress")).to_have_text("0 approved, 1 rejected, 1 open")
