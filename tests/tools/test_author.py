import json
from collections import Counter

import pytest

from labinstruct import load_tasks
from tests.support.authoring import (
    LONG_TEXT,
    asked,
    by_rote,
    by_the_pixels,
    draft,
    run_author,
    stage_of,
    tasks_in,
)
from tests.support.data import edit_json, reply, scene, write_footage
from tests.support.disk import fill_disk
from tests.support.server import completion, error

CUTS = "file,start,end,level,discipline,note\n" + "".join(
    f"{row}\n" for row in ("a.mp4,0,1,L1,chemistry,brine", "a.mp4,2,4,L2,,", "b.mp4,1.5,2.5,L1,,")
)
FIRST, SECOND, THIRD = "a_0-1", "a_2-4", "b_1.5-2.5"


@pytest.fixture
def cuts(tmp_path):
    for seed, name in enumerate("ab"):
        write_footage(tmp_path / f"{name}.mp4", seed)
    (tmp_path / "cuts.csv").write_text(CUTS)
    return tmp_path / "cuts.csv"


@pytest.fixture
def lab(tmp_path):
    return tmp_path / "lab"


@pytest.fixture
def author(cli, cuts, lab, server):
    server.respond = by_rote

    return lambda *flags, inputs=(cuts,): run_author(cli, server, lab, *inputs, *flags)


@pytest.mark.thorough
def test_from_videos_and_a_table_to_a_round_of_training(cli, train, run, author, lab, server):
    result = author()
    assert (result.status, result.json["review"]) == (0, {})
    assert result.json["placed"] == {FIRST: "train", SECOND: "train", THIRD: "dev"}
    first, second = load_tasks(lab / "train")
    assert (first.level, second.level) == ("L1", "L2")
    assert (first.spec["discipline"], second.spec["discipline"]) == ("chemistry", "physics")
    assert first.spec["domain"] == "liquid_handling | measurement"
    assert (first.photo().size, first.chinese["q01"]) == ((160, 96), "对吗")

    checked = cli("data", "check", "--data", lab / "train", "--json")
    assert (checked.status, checked.json["model_labelled"]) == (0, [FIRST, SECOND])
    assert checked.json["mix"]["levels"] == {"L1": 50, "L2": 50}
    assert checked.json["mix"]["importances"]["critical"] == 100
    assert checked.json["benchmark_mix"]["levels"]["L1"] == pytest.approx(100 * 101 / 204)

    server.respond = by_the_pixels
    assert train("--data.train", lab / "train", "--data.dev", lab / "dev", *LONG_TEXT).status == 0
    assert any(step["train/updates"] for step in run.steps)
    assert "model-labelled" in cli("score", "--verdicts", run.path / "eval/round-0001/dev").out


def test_each_stage_is_shown_what_it_may_know_and_no_more(author, server, lab):
    author()
    by_stage = {
        stage: [r for r in server.requests if stage_of(r) == stage] for stage in asked(server)
    }
    assert sorted(len(request.jpegs) for request in by_stage["spec"]) == [5, 5, 9]
    assert sum("brine" in request.text for request in by_stage["spec"]) == 1
    instructions = [task.instruction for task in tasks_in(lab).values()]
    for request in by_stage["checklist"]:
        assert (request.jpegs, "red_beaker" in request.text) == ([], False)
        assert sum(instruction in request.text for instruction in instructions) == 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("stage", "spoil", "told"),
    [
        ("spec", lambda d: d["action_sequence"][0].update(target_object="cat"), "'cat' is not"),
        ("spec", lambda d: d.update(action_sequence=d["action_sequence"][:1] * 11), "11 actions"),
        ("spec", lambda d: d.pop("scene"), "scene is missing"),
        ("instruction", lambda d: d.update(instruction="Pour red_beaker " * 9), "id red_beaker"),
        ("checklist", lambda d: d["items"].pop(), "no Visual Safety question"),
        ("checklist", lambda d: d["items"].pop(0), "no Scene Consistency question"),
        ("checklist", lambda d: d["items"][2].update(importance="standard"), "is critical"),
        ("checklist", lambda d: d.update(items="none"), "must be a list"),
    ],
)
def test_a_faulty_draft_is_asked_for_again_with_its_fault(author, server, stage, spoil, told):
    def right_once_told(request):
        document = draft(request)
        if stage_of(request) == stage and told not in str(request.body["messages"][3:]):
            spoil(document)
        return completion(document)

    server.respond = right_once_told
    assert author().status == 0
    assert asked(server)[stage] == 6


def test_a_bad_clip_stops_no_other_and_a_rerun_picks_it_up(author, server, cuts, lab):
    (cuts.parent / "broken.mp4").write_bytes(b"no video")
    cuts.write_text(CUTS + "broken.mp4,0,1,L1,,\n")
    server.respond = lambda r: completion("Sure!") if "brine" in r.text else by_rote(r)
    result = author("--attempts", 2)
    assert (result.status, sorted(tasks_in(lab))) == (1, [SECOND, THIRD])
    assert "spec.json: no valid draft in 2 attempts" in result.json["failed"][FIRST]
    assert "broken.mp4 cannot be read" in result.json["failed"]["broken_0-1"]
    assert asked(server)["spec"] == 4

    server.respond = by_rote
    assert list(author().json["failed"]) == ["broken_0-1"]
    assert (len(server.requests), len(tasks_in(lab))) == (4, 3)


def test_a_rerun_redoes_what_follows_from_an_edit_and_nothing_else(author, server, lab):
    author()
    folder = lab / "drafts" / FIRST
    assert (author().status, server.requests) == (0, [])

    text = (folder / "instruction.txt").read_text()
    (folder / "instruction.txt").write_text(f" {text}\n\n", "utf-8-sig", newline="\r\n")
    assert (author().status, server.requests) == (0, [])

    (folder / "instruction.txt").write_text("Stir the brine.")
    author()
    assert asked(server) == {"checklist": 1, "reference": 1}
    assert tasks_in(lab)[FIRST].instruction == "Stir the brine."

    edit_json(lab / "drafts" / THIRD / "spec.json", lambda d: d.update(title="Mine", by="me"))
    author()
    assert asked(server) == {"instruction": 1, "checklist": 1, "reference": 1}
    assert tasks_in(lab)[THIRD].spec["by"] == "me"

    (lab / "drafts" / SECOND / "checklist.json").unlink()
    assert (author().status, server.requests) == (0, [])  # the cache has it


def test_an_edit_is_never_overwritten_and_may_bend_the_rules(author, lab, cuts):
    author()
    checklist = lab / "drafts" / FIRST / "checklist.json"
    edit_json(checklist, lambda document: document["items"].pop())
    edited, before = checklist.read_bytes(), tasks_in(lab)[FIRST].instruction
    cuts.write_text(CUTS.replace("brine", "vinegar"))
    result = author()
    task = tasks_in(lab)[FIRST]
    assert (checklist.read_bytes(), len(task.checklist)) == (edited, 5)
    assert task.instruction != before
    kept, bent = result.json["review"][FIRST]
    assert ("checklist.json was edited" in kept, "Visual Safety" in bent) == (True, True)

    checklist.write_text("{")
    assert "is not valid JSON" in author().json["failed"][FIRST]
    assert (checklist.read_text(), tasks_in(lab)[FIRST]) == ("{", task)


def test_an_edit_in_the_data_folder_is_kept_too(author, lab, cuts):
    author()
    copy = lab / "train" / "specs" / f"{FIRST}_spec.json"
    edit_json(copy, lambda document: document.update(prompt_for_gen="Mine."))
    cuts.write_text(CUTS.replace("a.mp4,0,1,L1,chemistry,brine\n", ""))
    assert "was edited" in author().json["failed"][FIRST]
    assert tasks_in(lab)[FIRST].instruction == "Mine."


def test_a_dropped_row_leaves_the_data_folder_and_keeps_its_draft(author, lab, cuts, server):
    author()
    cuts.write_text(CUTS.replace("a.mp4,2,4,L2,,\n", ""))
    assert (author().json["withdrawn"], sorted(tasks_in(lab))) == ([SECOND], [FIRST, THIRD])
    cuts.write_text(CUTS)
    assert (len(author().json["placed"]), server.requests) == (3, [])


def test_questions_that_the_real_execution_fails_are_flagged(author, server, lab):
    def strict(request):
        is_reference = stage_of(request) == "reference" and request.task == THIRD
        return completion(reply(request.ids, q04="no")) if is_reference else by_rote(request)

    server.respond = strict
    [[task, [doubt]]] = author().json["review"].items()
    assert (task, "gets no on q04: Is State Correctness" in doubt) == (THIRD, True)
    saved = json.loads((lab / "dev/checklists" / f"{THIRD}_qa.json").read_bytes())
    assert saved["failed_by_reference"] == ["q04"]


def test_approval_holds_until_the_task_changes(cli, author, lab):
    author()
    assert cli("approve", lab, "nothing").status == 2
    assert cli("approve", lab, lab / "drafts" / FIRST).status == 0
    assert [t.spec["labels"] for t in load_tasks(lab / "train")] == ["approved", "model-labelled"]
    assert author().json["approved"] == [FIRST]
    (lab / "drafts" / FIRST / "instruction.txt").write_text("Stir.")
    assert author().json["approved"] == []
    assert tasks_in(lab)[FIRST].spec["labels"] == "model-labelled"


def test_a_folder_of_clips_and_photos_with_more_procedures(author, server, lab, tmp_path):
    write_footage(tmp_path / "in" / "Pour 1.MP4", 5, seconds=1)
    (tmp_path / "in" / "._Pour 1.MP4").write_bytes(b"")
    scene(6).save(tmp_path / "in" / "bench.png")
    assert "bench.txt" in author("--dry-run", inputs=[tmp_path / "in"]).err
    (tmp_path / "in" / "bench.txt").write_text("Weigh\r\nthe salt.", "utf-8-sig")

    placed = author("--propose", 2, inputs=[tmp_path / "in"]).json["placed"]
    assert asked(server) == {
        "spec": 6,
        "instruction": 5,
        "checklist": 6,
        "proposals": 2,
        "reference": 1,
    }
    tasks = tasks_in(lab)
    assert (tasks["bench"].instruction, tasks["bench+p2"].level) == ("Weigh the salt.", "L2")
    for own in ("bench", "Pour_1"):
        assert placed[own] == placed[f"{own}+p1"] == placed[f"{own}+p2"]
    assert placed["bench"] != placed["Pour_1"]

    edit_json(lab / "drafts/bench/proposals.json", lambda d: d["proposals"].pop(0))
    assert author(inputs=[tmp_path / "in"]).json["withdrawn"] == ["bench+p1"]
    assert (len(tasks_in(lab)), server.requests) == (5, [])


def test_sources_keep_their_split_and_copies_share_one(author, lab, cuts):
    def rows(names):
        return "file,instruction\n" + "".join(f"{name}.jpg,Stir {name}.\n" for name in names)

    for name in range(12):
        scene(name % 10).save(cuts.parent / f"{name}.jpg", quality=95 - name)
    cuts.write_text(rows(range(6)) + "0.jpg,Shake it.\n")
    before = author("--dev-share", 0.5).json["placed"]
    cuts.write_text(rows(range(12)))
    after = author("--dev-share", 0.5).json["placed"]
    assert before.pop("0.2") == before["0"]
    assert before.items() <= after.items()
    assert (after["10"], after["11"]) == (after["0"], after["1"])
    assert 5 <= Counter(after.values())["dev"] <= 7

    edit_json(lab / "splits.json", lambda d: d.update(train=d["train"] + d["dev"], dev=[]))
    assert set(author().json["placed"].values()) == {"train"}
    assert not list(lab.glob("dev/*/*"))


def test_the_guard_knows_a_source_that_has_gone(train, author, lab, cuts, tmp_path):
    author()
    (tmp_path / "test/source_videos").mkdir()
    (cuts.parent / "a.mp4").rename(tmp_path / "test/source_videos/test1_L1.mp4")
    result = train("--data.train", lab / "train", "--dry-run")
    assert (result.status, result.err.count("the same source video")) == (2, 2)


def test_the_cap_stops_it_with_the_finished_tasks_in_place(author, server, lab):
    result = author("--max-total-tokens", 2900, "--concurrency", 1)
    assert (result.status, "max_total_tokens" in result.err) == (1, True)
    paid = len(server.requests)
    assert FIRST in tasks_in(lab) and paid < 12
    assert (author().status, len(server.requests)) == (0, 12 - paid)


def test_a_wrong_key_stops_everything(author, server):
    server.respond = lambda _: error(401)
    assert (author("--concurrency", 1).status, len(server.requests)) == (2, 1)


def test_a_draft_that_cannot_be_cached_is_kept_and_stops_the_spending(author, server, tmp_path):
    blocked = tmp_path / "cache" / "drafts-v1"
    blocked.parent.mkdir()
    blocked.touch()
    flags = ["--cache", blocked.parent, "--concurrency", 1]
    result = author(*flags)
    assert (result.status, len(server.requests), str(blocked) in result.err) == (1, 1, True)
    blocked.unlink()
    assert (author(*flags).status, len(server.requests)) == (0, 12 - 1)


def test_a_full_disk_is_named_although_the_draft_fails_too(author, server, lab, monkeypatch):
    server.respond = lambda request: fill_disk(monkeypatch, lab) or by_rote(request)
    result = author("--concurrency", 1)
    assert (result.status, len(server.requests), str(lab) in result.err) == (1, 1, True)


def test_a_thinking_model_on_a_server_without_json_mode(author, server):
    def respond(request):
        if "response_format" in request.body:
            return error(400, "response_format.type: Input should be 'json_schema'")
        return completion(f'<think>Like {{"title": 1}}.</think>{json.dumps(draft(request))}')

    server.respond = respond
    server.listing_status, server.listing_message = 401, "Invalid bearer token"
    assert "--no-json-request" in author().err
    assert (author("--no-json-request").status, len(server.requests)) == (0, 12)


def test_a_table_as_a_spreadsheet_saves_it(author, cuts, server):
    clean = author().json
    rows = [
        "Cuts, March;;;;;",
        "",
        " File ;Start (s);END;Level;Discipline;Note;",
        "a.mp4;0:00;00:00:01,0;level 1;Chemistry ; brine",
        ";;;;;",
        "a.mp4;2;0:04.0;2;;",
        '"b.mp4";1,5;2,5;l1',
    ]
    cuts.write_text("\r\n".join(rows), "utf-8-sig", newline="")
    assert (author().json, server.requests) == (clean, [])


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("b.mp4,5,1:23.5,L1", "the cut from 5 to 83.5 s is outside b.mp4"),
        ("b.mp4,3,2,L1", "'3' to '2' is not a valid time range"),
        ("b.mp4,3,,L1", "'3' to '' is not a valid time range"),
        ("b.mp4,1,2,L3", "the level is 'L3'"),
        ("c.mp4,1,2,L1", "there is no file"),
        ("a.mp4,0.0,1,L1,chemistry,brine", "line 2 would both be a_0-1"),
        ("a.mp4,1,5,L1,,pour,stir", "'stir' is in a column without a heading"),
    ],
)
def test_a_wrong_row_is_named_with_its_reason(author, cuts, row, said):
    cuts.write_text(CUTS + row)
    found = author("--dry-run").json
    assert (found["tasks"], said in found["failed"][f"{cuts}, line 5"]) == (3, True)


def test_a_wrong_row_fails_alone_and_keeps_its_earlier_task(author, cuts, lab):
    author()
    cuts.write_text(CUTS.replace("a.mp4,2,4,L2", "a.mp4,2,4,L3") + "b.mp4,3,4,L1")
    result = author()
    assert (result.status, f"Failed: {cuts}, line 3: the level is 'L3'" in result.err) == (2, True)
    assert sorted(tasks_in(lab)) == [FIRST, SECOND, THIRD, "b_3-4"]


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("file,start,end\na.mp4,1,5,3,5", "line 2: '3 5' is in a column without a heading"),
        ("file,from,to\na.mp4,1,2", "from is not a known column"),
        ("file,start,end,End\na.mp4,1,2,3", "two columns named end"),
        ("a.mp4,1,2", "needs a header"),
    ],
)
def test_a_table_without_a_usable_row_is_refused_before_any_work(
    author, cuts, server, lab, table, said
):
    cuts.write_text(table)
    result = author()
    assert (result.status, server.requests, lab.exists()) == (2, [], False)
    assert said in result.err


def test_the_mix_of_the_released_tasks(cli, official):
    checked = cli("data", "check", "--data", official, "--json").json
    for group in ("dimensions", "importances"):
        assert checked["mix"][group] == checked["benchmark_mix"][group]
