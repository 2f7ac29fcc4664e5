import json
import shutil

import pytest
from PIL import Image

from labinstruct import InputError, load_tasks
from labinstruct.data.folder import spread
from tests.support.data import edit_json, write_json, write_tasks


def test_the_official_folder_is_read_as_released(official):
    tasks = load_tasks(official)
    assert [task.level for task in tasks] == ["L1", "L2", "L2"]
    first = tasks[0]
    assert first.id == "001_L1_001_agronomy"
    assert len(first.checklist) == 10
    assert first.checklist[1].importance == "critical"
    assert first.first_frame == official / "first_frames" / "001_L1_001_agronomy.jpg"
    assert first.instruction == first.spec["prompt_for_gen"]
    assert first.spec["discipline"] == "agronomy"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them_give_the_clean_tasks(data, encoding):
    clean = load_tasks(data)
    for path in data.glob("*/*.json"):
        text = path.read_text()
        for tidy, typed in {
            "Action Fidelity": " action_fidelity",
            '"critical"': '"Critical "',
            '"L1"': '"l1"',
            '"question"': '"Question"',
            '"qa_id"': '"id"',
            '"items"': '"qa_items"',
            "\n": "\r\n",
        }.items():
            text = text.replace(tidy, typed)
        path.write_bytes(text.encode(encoding))
    (data / "specs" / "._t1_L1_spec.json").write_bytes(b"\0\5")
    assert load_tasks(data) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["items"][2].update(importance="vital"), r"items\[2\].importance is 'vital'"),
        (lambda d: d["items"][2].update(qa_id="Q01"), "q01 is repeated"),
        (lambda d: d["items"][0].pop("question"), r"items\[0\].question is missing"),
        (lambda d: d.update(items=[]), "at least 1"),
        (lambda d: d.update(items=d["items"] * 100), "at most 500"),
        (lambda d: d.update(task_id="t2_L2"), "task_id is 't2_L2'"),
        (lambda d: d.update(task_level="L2"), "the same as task_level"),
    ],
)
def test_a_wrong_checklist_is_named_with_its_field(data, change, message):
    edit_json(data / "checklists" / "t1_L1_qa.json", change)
    with pytest.raises(InputError, match=message) as raised:
        load_tasks(data)
    assert "t1_L1_qa.json" in str(raised.value)


@pytest.mark.parametrize("content", ['{"items": [', "", "[]", "[" * 100_000, " " * 2**25])
def test_a_file_that_is_no_checklist_is_named(data, content):
    (data / "checklists" / "t1_L1_qa.json").write_text(content)
    with pytest.raises(InputError, match=r"t1_L1_qa\.json"):
        load_tasks(data)


@pytest.mark.parametrize("file", ["specs/t2_L2_spec.json", "checklists/t2_L2_qa.json"])
def test_half_a_task_is_not_dropped_in_silence(data, file):
    (data / file).unlink()
    with pytest.raises(InputError, match="missing for t2_L2"):
        load_tasks(data)


def test_one_level(data):
    assert [task.id for task in load_tasks(data, "l2")] == ["t2_L2", "t3_L2"]
    with pytest.raises(InputError, match="Use L1 or L2"):
        load_tasks(data, "L3")


def test_a_first_frame_is_found_beside_linked_specs_and_in_another_format(data, tmp_path):
    spec = data / "specs" / "t1_L1_spec.json"
    document = json.loads(spec.read_text()) | {"initial_image": "..\\first_frames\\t1_L1.jpg"}
    write_json(tmp_path / "blobs" / "abc", document)
    spec.unlink()
    spec.symlink_to(tmp_path / "blobs" / "abc")
    shutil.move(data / "first_frames" / "t1_L1.jpg", data / "first_frames" / "t1_L1.JPEG")
    assert load_tasks(data)[0].first_frame == data / "first_frames" / "t1_L1.JPEG"


def test_a_photo_is_turned_upright(data):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(data / "first_frames" / "t1_L1.jpg", exif=exif)
    assert load_tasks(data)[0].photo().size == (20, 40)


@pytest.mark.parametrize(("first", "second"), [(5, 5), (1, 9), (9, 1), (0, 6), (6, 0)])
def test_a_limit_takes_that_many_tasks_from_both_levels(tmp_path, first, second):
    tasks = load_tasks(write_tasks(tmp_path, "t", ["L1"] * first + ["L2"] * second))
    for limit in range(2, 12):
        chosen = spread(tasks, limit)
        assert len({task.id for task in chosen}) == len(chosen) == min(limit, len(tasks))
        assert {task.level for task in chosen} == {task.level for task in tasks}
