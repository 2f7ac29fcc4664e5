"""The page of a run's rollouts, as a reader uses it in Chromium."""

from dataclasses import replace

import pytest

from labinstruct.data.folder import load_tasks
from tests.support.data import write_video
from tests.support.made_up_runs import write_group, write_run
from tests.support.reports import broken_words, cut_off, open_row, play_all, rows, sort_by
from tests.support.results import NAMES, write_benchmark


@pytest.fixture
def tasks(tmp_path):
    return load_tasks(write_benchmark(tmp_path / "data"))


@pytest.fixture
def folder(tmp_path, tasks):
    return write_run(tmp_path / "trained", [])


@pytest.fixture
def show(cli, page, folder):
    def show(*flags):
        assert cli("report", folder / "rollouts", *flags).status == 0
        page.goto((folder / "rollouts/report.html").as_uri())

    return show


def steps(page):
    return [int(row[2]) for row in rows(page)]


def test_all_groups_are_listed_and_the_widest_is_found_in_two_clicks(
    show, page, folder, tasks, tmp_path
):
    video = write_video(tmp_path / "video.mp4")
    for step in range(1, 41):
        rewards = {17: [0.1, 0.9], 30: [0.5, 0.5]}.get(step, [0.4, 0.6])
        write_group(folder, step, tasks[step % 12], rewards, video=video)
    (folder / "rollouts/round-0001/step-00002/rewards.json").unlink()
    show()
    assert (page.inner_text("#count"), page.locator("video").count()) == ("40 of 40 groups", 0)

    sort_by(page, "Spread")
    group = open_row(page, "")
    assert rows(page)[0] == [NAMES[5], "1", "17", "0.500", "0.100", "0.900", "0.400"]
    assert "Reward 0.900" in group.locator("figure").first.inner_text()
    assert steps(page)[-2:] == [30, 2]  # a group without rewards has no spread, not one of 0
    sort_by(page, "Step")
    assert steps(page) == list(range(1, 41))
    sort_by(page, "Task")
    assert steps(page)[:4] == [12, 24, 36, 1]

    page.get_by_label("Spread to").fill("0")
    assert steps(page) == [30]
    page.get_by_label("Spread to").clear()
    page.get_by_label("Spread from").fill("0.11")
    assert steps(page) == [17]
    page.get_by_label("Spread from").clear()
    page.select_option("#task", NAMES[5])
    assert steps(page) == [5, 17, 29]
    page.get_by_label("Step from").fill("9")
    page.get_by_label("Step to").fill("17")
    assert steps(page) == [17]


def test_every_miss_has_its_reason_and_the_page_plays_after_a_move(
    show, page, folder, tasks, tmp_path
):
    video = write_video(tmp_path / "video.mp4")
    for step in (1, 2):
        write_group(folder, step, tasks[step], [0.4, 0], [["q03"], ["q01", "q03"]], video)
    show()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(((folder / "rollouts").rename(tmp_path / "moved") / "report.html").as_uri())
    play_all(page)
    assert all(url.startswith(("file:", "data:")) for url in requests)

    page.set_viewport_size({"width": 390, "height": 844})
    group = open_row(page, NAMES[1])
    assert group.locator(".common li").all_inner_texts() == [
        f"00{member}.mp4: No. This is a critical miss. Reason {member} on q03." for member in (0, 1)
    ]
    assert group.locator("figure .miss").all_text_contents() == [
        "Q1? No. This closes the gate. Reason 1 on q01."
    ]
    assert cut_off(page) + broken_words(page) == []


def test_a_segment_has_its_own_instruction_and_questions(show, page, folder, tasks, tmp_path):
    whole = tasks[6]
    for number in (1, 2):
        item = whole.checklist[2].model_copy(update={"question": f"Is <i>{number}</i> done?"})
        name, instruction = f"{whole.id}, segment {number}", f"Do part {number}.</script>"
        segment = replace(whole, id=name, instruction=instruction, checklist=(item,))
        write_group(folder, number, segment, [0.5, 1], [["q03"], []])
    write_group(folder, 3, tasks[7], [0, 1])
    show("--tasks", "7", "--data", tmp_path / "data")
    assert [row[0] for row in rows(page)] == [f"{whole.id}, segment {n}" for n in (1, 2)]
    text = open_row(page, "segment 2").inner_text()
    assert ("Do part 2.</script>" in text, "Is <i>2</i> done? No." in text) == (True, True)
