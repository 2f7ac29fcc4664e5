"""A table is used whole and as meant, and a draft's edits and decisions stay with its row."""

import io
import json
import random
import shutil

import pyarrow
import pytest
from pyarrow import parquet

from labinstruct import InputError
from labinstruct.tools.author.inputs import read_inputs
from labinstruct.tools.author.review import EditedTask, ReviewSession
from tests.support.authoring import by_rote, draft, run_author, stage_of, tasks_in
from tests.support.data import edit_json, scene, write_footage
from tests.support.server import completion

POUR, WEIGH = "Pour the water into the beaker.", "Weigh two grams of salt."
CAP, LIGHT, RINSE = "Cap the tube tightly.", "Light a Bunsen burner.", "用蒸馏水冲洗玻璃棒三次。"


@pytest.fixture
def lab(tmp_path):
    return tmp_path / "lab"


@pytest.fixture
def author(cli, lab, tmp_path):
    """Import rows of one photo, or of (file, instruction). Returns the tasks by instruction."""
    scene(0, (64, 36)).save(tmp_path / "bench.png")

    def run(*rows):
        item = {"dimension": "Action Fidelity", "importance": "critical", "question": "Done?"}
        pairs = (row if isinstance(row, tuple) else ("bench.png", row) for row in rows)
        lines = (json.dumps({"file": f, "prompt": p, "checklist": [item]}) for f, p in pairs)
        (table := tmp_path / "t.jsonl").write_text("\n".join(lines))
        cli("author", table, "--out", lab, "--level", "L1", "--dev-share", 0)
        return {task.instruction: task for task in tasks_in(lab).values()}

    return run


def edit(lab, task, question):
    file = lab / "drafts" / task.id / "checklist.json"
    edit_json(file, lambda document: document["items"][0].update(question=question))


def decide(lab, task, decision):
    session = ReviewSession(lab)
    session.save(task.id, EditedTask.model_validate(session.task(task.id) | {"decision": decision}))


def questions(tasks):
    return {instruction: task.checklist[0].question for instruction, task in tasks.items()}


@pytest.mark.parametrize("seed", range(2))
def test_edits_and_decisions_follow_rows_that_are_inserted_moved_and_deleted(author, lab, seed):
    tasks = author(POUR, WEIGH, CAP)
    assert [tasks[row].id for row in (POUR, WEIGH, CAP)] == ["bench", "bench.2", "bench.3"]
    edit(lab, tasks[POUR], "Poured?")
    decide(lab, tasks[WEIGH], "approved")
    decide(lab, tasks[CAP], "rejected")
    chance = random.Random(seed)
    shuffled = (chance.sample([POUR, WEIGH, CAP, LIGHT, RINSE], size) for size in (2, 3, 4, 5))
    for rows in ([LIGHT, POUR, WEIGH, CAP], *shuffled):
        tasks = author(*rows)
        assert questions(tasks) == {r: "Poured?" if r == POUR else "Done?" for r in {*rows} - {CAP}}
        approved = {row for row, task in tasks.items() if task.spec["labels"] == "approved"}
        assert approved == {WEIGH} & {*rows}


def test_a_reworded_row_keeps_its_edit_and_another_row_gets_none(author, lab):
    for row, task in author(POUR, WEIGH, RINSE).items():
        edit(lab, task, f"{row}?")
    poured, rinsed = "Slowly pour the water into a beaker.", "用蒸馏水冲洗玻璃棒三次以上。"
    expected = {rinsed: f"{RINSE}?", LIGHT: "Done?", poured: f"{POUR}?"}
    assert questions(author(*expected)) == expected
    # The row that resembles this one was deleted in an earlier run.
    assert questions(author("Weigh two grams of sand.")) == {"Weigh two grams of sand.": "Done?"}


def test_a_row_that_is_wrong_for_a_while_keeps_its_draft(author, lab):
    edit(lab, author(POUR)[POUR], "Poured?")
    author(alike := POUR.replace("beaker", "flask"), ("bensh.png", POUR))
    assert questions(author(alike, POUR)) == {alike: "Done?", POUR: "Poured?"}


def test_files_of_one_name_keep_their_drafts_when_they_are_reordered_or_moved(
    author, lab, tmp_path
):
    for day in (1, 2):
        (folder := tmp_path / f"day{day}/camera").mkdir(parents=True)
        scene(day, (64, 36)).save(folder / "1.png")
    first, second = ("day1/camera/1.png", POUR), ("day2/camera/1.png", POUR + " Slowly.")
    edit(lab, author(first)[POUR], "Poured?")
    assert questions(author(second)) == {second[1]: "Done?"}
    shutil.move(tmp_path / "day1", tmp_path / "monday")
    moved = ("monday/camera/1.png", POUR)
    assert questions(author(second, moved)) == {second[1]: "Done?", POUR: "Poured?"}


def test_a_photo_is_known_by_all_its_bytes(author, tmp_path):
    (picture := scene(0, (640, 360))).save(tmp_path / "bench.bmp")
    author(("bench.bmp", POUR))
    picture.paste("magenta", (0, 80, 640, 100))
    picture.save(tmp_path / "bench.bmp")
    pixel = author(("bench.bmp", POUR))[POUR].photo().getpixel((320, 90))
    assert pixel == pytest.approx((255, 0, 255), abs=8)


def test_two_different_rows_for_one_clip_both_fail(tmp_path):
    write_footage(tmp_path / "a.mp4", 0, seconds=2)
    (table := tmp_path / "t.csv").write_text(
        "file,start,end,note\na.mp4,0,1,new\na.mp4,0,1,old\na.mp4,1,2,"
    )
    found = read_inputs([table])
    assert ([task.id for task in found.tasks], len(found.bad_rows)) == (["a_1-2"], 2)


def test_a_new_proposal_does_not_inherit_a_rejection(cli, server, lab, tmp_path):
    scene(0, (64, 36)).save(tmp_path / "bench.png")
    (table := tmp_path / "t.csv").write_text(f"file,instruction\nbench.png,{POUR}")
    server.respond = by_rote
    run_author(cli, server, lab, table, "--propose", 2)
    decide(lab, tasks_in(lab)["bench+p1"], "rejected")

    def with_another_first(request):
        if stage_of(request) != "proposals":
            return by_rote(request)
        ideas = draft(request)["proposals"]
        return completion({"proposals": [ideas[0] | {"procedure": "Dry it."}, *ideas]})

    server.respond = with_another_first
    found = run_author(cli, server, lab, table, "--propose", 3).json
    assert (found["rejected"], [*found["placed"]]) == (
        ["bench+p1"],
        ["bench", "bench+p2", "bench+p3"],
    )
    assert sum("Dry it." in request.text for request in server.requests) == 1


def classes(*names):
    return {"_type": "ClassLabel", "names": names}


ITEM = {"dimension": classes("Visual Safety", "Action Fidelity"), "importance": classes("critical")}
CODED = {"dimension": 1, "importance": 0, "question": "Done?"}
NAMED = {"dimension": "Action Fidelity", "importance": "critical", "question": "Done?"}
LISTS = {key: [value] for key, value in CODED.items()}


@pytest.mark.parametrize(
    ("feature", "checklist"),
    [
        ({"_type": "List", "feature": ITEM}, [CODED]),
        ([ITEM], [CODED]),
        ({key: {"_type": "List", "feature": each} for key, each in ITEM.items()}, LISTS),
        ({"_type": "Sequence", "feature": ITEM}, LISTS),
        ({"_type": "List", "feature": {"_type": "Json"}}, [json.dumps(NAMED)]),
    ],
)
def test_each_way_in_which_datasets_stores_a_checklist(tmp_path, feature, checklist):
    scene(0, (64, 36)).save(tmp_path / "a.png")
    table = pyarrow.Table.from_pylist([{"file": "a.png", "text": POUR, "checklist": checklist}])
    metadata = {"huggingface": json.dumps({"info": {"features": {"checklist": feature}}})}
    parquet.write_table(table.replace_schema_metadata(metadata), tmp_path / "t.parquet")
    [task] = read_inputs([tmp_path / "t.parquet"], level="L1").tasks
    assert task.checklist.checklist[0].model_dump(mode="json") == NAMED | {"qa_id": "q01"}


def test_a_table_from_datasets_gives_the_names_of_its_classes(tmp_path):
    from datasets import ClassLabel, Dataset, Features, Image, Json, List, Value

    scene(0, (64, 36)).save(photo := io.BytesIO(), "PNG")
    features = Features(
        image=Image(),
        text=Value("string"),
        level=ClassLabel(names=["L1", "L2"]),
        discipline=ClassLabel(names=["biology", "physics"]),
        domain=List(ClassLabel(names=["measurement", "liquid_handling"])),
        room={"wing": ClassLabel(names=["east", "west"]), "more": Json()},
    )
    room = {"wing": "west", "more": {"floor": 2}}
    row = {"image": {"bytes": photo.getvalue()}, "domain": [1, 0], "room": room}
    rows = [
        row | {"text": POUR, "level": "L2", "discipline": "biology"},
        row | {"text": WEIGH, "level": "L1", "discipline": -1},
    ]
    (dataset := Dataset.from_list(rows, features)).to_parquet(tmp_path / "t.parquet")
    tasks = read_inputs([tmp_path / "t.parquet"], media=tmp_path).tasks
    assert [(task.level, task.discipline) for task in tasks] == [("L2", "biology"), ("L1", "")]
    assert (tasks[0].domain, tasks[0].extra) == ("liquid_handling | measurement", {"room": room})

    dataset.remove_columns("image").add_column("file", ["a.png"] * 2).to_json(tmp_path / "t.jsonl")
    with pytest.raises(InputError, match="gives the level as the numbers of classes"):
        read_inputs([tmp_path / "t.jsonl"])


def test_no_cell_is_lost_or_rounded(tmp_path):
    scene(0, (64, 36)).save(tmp_path / "a.png")
    (tmp_path / "t.csv").write_text("file,text,remark,Remark\na.png,Tip.,one,two")
    (tmp_path / "t.jsonl").write_text('{"file": "a.png", "text": "Tip.", "note": 0.0005}')
    first, second = read_inputs([tmp_path / "t.csv", tmp_path / "t.jsonl"]).tasks
    assert ([*first.extra.values()], second.note) == (["one", "two"], "0.0005")


def test_a_source_is_the_same_however_its_accents_are_stored(tmp_path):
    scene(0, (64, 36)).save(tmp_path / "a.png")
    rows = "file,text,source\na.png,Tip.,caf\u00e9\na.png,Stir.,cafe\u0301"
    (tmp_path / "t.csv").write_text(rows, "utf-8")
    assert {task.source for task in read_inputs([tmp_path / "t.csv"]).tasks} == {"caf\u00e9"}


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_too_many_rows_are_refused_before_any_is_used(tmp_path, name):
    """An embedded file would be written, and the open quote at the end would be refused."""
    table = tmp_path / name
    if name == "t.parquet":
        parquet.write_table(pyarrow.table({"file": [b"x"] * 20_001}), table)
    elif name == "t.csv":
        table.write_text("file,note\n" + "a.mp4,b\n" * 30_000 + 'a.mp4,"b\nc')
    else:
        table.write_text('{"other": 1}\n' * 30_000)
    with pytest.raises(InputError, match="limit of 20,000"):
        read_inputs([table], media=tmp_path / "media")
    assert not (tmp_path / "media").exists()


def test_a_renamed_file_is_held_out_by_its_source_or_its_url(tmp_path):
    rows = ["a.mp4,P01_01_01,", "b.mp4,expvid_2465,", "c.mp4,,https://host/level_1/2355/clip_3.mp4"]
    (table := tmp_path / "t.csv").write_text("\n".join(["file,source,url", *rows]))
    assert len(read_inputs([table]).held_out) == 3
