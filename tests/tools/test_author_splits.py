"""`author` keeps a recording on one side, and keeps out whatever gives a held-out task away."""

import json
import shutil

import pytest
from PIL import ImageDraw

from labinstruct.video.cutting import cut_clip, first_frame
from tests.support.data import edit_json, scene, write_footage, write_tasks

ITEM = {"dimension": "Action Fidelity", "importance": "critical", "question": "Done?"}


@pytest.fixture
def author(cli, tmp_path):
    def run(rows, *flags):
        lines = (json.dumps(row | {"prompt": "Stir.", "checklist": [ITEM]}) for row in rows)
        (table := tmp_path / "t.jsonl").write_text("\n".join(lines))
        return cli("author", table, "--out", tmp_path / "lab", "--level", "L1", *flags)

    return run


def film(folder, recordings):
    """Three files of each recording, between which an object moves."""
    rows = []
    for view in range(recordings):
        for part in range(3):
            ImageDraw.Draw(picture := scene(view)).circle((60 + 100 * part, 90), 8, "white")
            picture.save(folder / (name := f"{view}_{part}.png"))
            rows.append({"file": name})
    return rows


def test_without_a_source_column_a_view_stays_on_one_side(author, tmp_path):
    placed = author(film(tmp_path, 4), "--dev-share", 0.3, "--json").json["placed"]
    sides = sorted({(id_[0], side) for id_, side in placed.items()})
    assert ([view for view, _ in sides], set(placed.values())) == ([*"0123"], {"train", "dev"})


def test_one_view_leaves_no_dev_until_the_sources_are_stated(author, tmp_path):
    rows = film(tmp_path, 1)
    assert "in a `source` column" in author(rows).out
    stated = [row | {"source": f"day {number}"} for number, row in enumerate(rows)]
    assert sorted(author(stated, "--json").json["placed"].values()) == ["dev", "train", "train"]


def test_splits_json_cannot_put_a_recording_on_both_sides(author, tmp_path):
    author(rows := film(tmp_path, 1))
    edit_json(tmp_path / "lab/splits.json", lambda d: d.update(dev=[d["train"].pop()]))
    result = author(rows, "--json")
    assert (result.status, [*result.json["failed"]]) == (1, ["0_0", "0_1", "0_2"])
    assert "in one list of" in result.json["failed"]["0_2"]
    assert not list(tmp_path.glob("lab/dev/*/*"))


@pytest.mark.parametrize("part", ["photo", "clip", "source"])
def test_any_part_of_a_held_out_task_keeps_its_recording_out(author, tmp_path, part):
    test = write_tasks(tmp_path / "test", "t", ["L1"])
    recording, _ = (write_footage(tmp_path / f"{n}.mp4", seed, 4) for seed, n in enumerate("ab"))
    (clip := tmp_path / "clip.mp4").write_bytes(cut_clip(recording, 2.5, 4))
    if part == "photo":
        (test / "first_frames/t1_L1.jpg").write_bytes(first_frame(clip))
    else:
        folder = test / {"clip": "video_clips", "source": "source_videos"}[part]
        folder.mkdir(exist_ok=True)
        shutil.copy(clip if part == "clip" else recording, folder / "t1_L1.mp4")
    cuts = [("a.mp4", 0, 1), ("a.mp4", 2, 4), ("b.mp4", 2, 4)]
    rows = [{"file": file, "start": start, "end": end} for file, start, end in cuts]
    found = author(rows, "--held-out", test, "--json").json
    assert (sorted(found["dropped"]), [*found["placed"]]) == (["a_0-1", "a_2-4"], ["b_2-4"])
