"""The three ways to tasks: from nothing, from tables, and from long recordings and data sets."""

import csv
import io
import json
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pyarrow
import pytest
from PIL import ImageOps
from pyarrow import parquet

from labinstruct import load_tasks
from labinstruct.data.sources import read_source_list
from labinstruct.tools.author.benches import plan_benches
from labinstruct.tools.author.inputs import read_inputs
from labinstruct.tools.author.known_sources import why_held_out
from labinstruct.video.clip import Clip
from tests.support.authoring import (
    LONG_TEXT,
    asked,
    by_rote,
    by_the_pixels,
    draft,
    picture,
    run_author,
    stage_of,
    tasks_in,
)
from tests.support.data import ITEMS, edit_json, scene, write_footage, write_tasks
from tests.support.rating import fetch, serving
from tests.support.server import completion, error

CHECKLIST = [{"dimension": d, "importance": i, "question": f"Is {d} {i}?"} for d, i in ITEMS[:3]]


@pytest.fixture
def lab(tmp_path):
    return tmp_path / "lab"


@pytest.fixture
def author(cli, server, lab):
    server.respond = by_rote
    return partial(run_author, cli, server, lab)


@pytest.fixture
def benches(author, server):
    image = ["--image.model", "painter", "--image.base-url", server.url]
    return lambda count, *flags: author("--benches", count, *image, *flags)


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_parquet(path, count):
    """Photos inside the table, as the `datasets` library stores them."""
    rows = []
    for seed in range(count):
        scene(seed).save(file := io.BytesIO(), "PNG")
        image = {"bytes": file.getvalue(), "path": None}
        rows.append({"image": image, "caption": f"Stir {seed}.", "checklist": CHECKLIST, "fps": 8})
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def write_recording(path, shots):
    """Still shots of these lengths in seconds."""
    stills = [np.asarray(scene(seed, (96, 64))) for seed in range(len(shots))]
    path.write_bytes(Clip(np.repeat(stills, [8 * length for length in shots], 0), 8).to_mp4())
    return path


def rows_of(table):
    return list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))


# From nothing


def test_benches_follow_the_benchmarks_mix(tmp_path):
    planned = plan_benches(1000, tmp_path, None, "")
    assert plan_benches(10, tmp_path, None, "") == planned[:10]
    kinds = Counter(kind for t in planned for kind in (t.level, t.discipline, t.domain))
    paper = {"L1": 101 / 204, "physics": 73 / 204, "materials_science": 13 / 204}
    for kind, share in (paper | {"liquid_handling": 59 / 251, "heating_cooling": 7 / 251}).items():
        assert kinds[kind] == pytest.approx(1000 * share, abs=4)
    assert len({(t.level, t.discipline, t.domain) for t in planned}) > 65  # of 70


def test_benches_are_paid_for_once_and_avoid_earlier_ones(benches, server, lab):
    assert benches(2, "--discipline", "biology").status == 0
    first, second = (r.text for r in server.requests if stage_of(r) == "bench")
    title = json.loads((lab / "drafts/bench_0001/bench.json").read_bytes())["title"]
    assert (title in first, title in second) == (False, True)

    assert benches(3, "--discipline", "biology").status == 0
    stages = ("bench", "image", "check", "spec", "instruction", "checklist")
    assert asked(server) == dict.fromkeys(stages, 1)
    assert {(t.spec["synthetic"], t.spec["discipline"]) for t in tasks_in(lab).values()} == {
        (True, "biology")
    }
    shutil.rmtree(lab / "drafts/bench_0002")
    assert (benches(3, "--discipline", "biology").status, server.requests) == (0, [])

    edit_json(lab / "drafts/bench_0002/bench.json", lambda d: d.update(procedure="Cap it."))
    benches(3, "--discipline", "biology")
    assert (asked(server)["image"], "Cap it." in server.requests[0].text) == (0, True)


def test_a_refused_picture_fails_alone_and_is_drawn_anew(benches, server, lab):
    seeds = iter(range(99))

    def respond(request):
        if stage_of(request) == "image":
            is_blocked = "acid" in request.body["prompt"]
            return error(400, "moderation_blocked") if is_blocked else picture(next(seeds))
        if "bench 0001" in request.text:
            return completion(draft(request) | {"objects": ["tongs"]})
        if "bench 0002" in request.text:
            return completion(draft(request) | {"picture": "A jar of acid."})
        if "tongs" in request.text:
            return completion({"missing": ["tongs"], "begun": True, "realistic": True})
        return by_rote(request)

    server.respond = respond
    result = benches(3, "--attempts", 2)
    assert (result.status, list(tasks_in(lab)), asked(server)["image"]) == (1, ["bench_0003"], 4)
    assert "It lacks tongs. The work has already begun." in result.json["failed"]["bench_0001"]
    assert "moderation_blocked" in result.json["failed"]["bench_0002"]

    server.respond = by_rote
    assert (benches(3).status, asked(server)["image"], asked(server)["bench"]) == (0, 2, 0)


def test_repeated_benches_and_pictures_are_dropped(benches, server, lab):
    def respond(request):
        if stage_of(request) == "image":
            return picture(0)
        if stage_of(request) == "bench" and "bench 0003" not in request.text:
            words = "A tall beaker of blue water stands beside a funnel and a flask."
            return completion(draft(request) | {"picture": words})
        return by_rote(request)

    server.respond = respond
    dropped = benches(3).json["dropped"]
    assert "same words as bench_0001" in dropped["bench_0002"]
    assert "near copy of that of bench_0001" in dropped["bench_0003"]
    assert (list(tasks_in(lab)), asked(server)["image"]) == (["bench_0001"], 2)
    assert (benches(3).json["dropped"], server.requests) == (dropped, [])


def test_pictures_count_towards_the_cap(benches, server):
    def respond(request):
        if "prompt" in request.body and "response_format" in request.body:
            return error(400, "Unknown parameter: 'response_format'.")
        return by_rote(request)

    server.respond = respond
    prices = ["--input-price", 0, "--output-price", 0, "--max-cost", 2.5, "--concurrency", 1]
    assert "image.price" in benches(4, *prices).err
    result = benches(4, *prices, "--image.price", 1)
    assert (result.status, "2 pictures" in result.err, asked(server)["image"]) == (1, True, 1 + 2)
    assert (benches(4, "--concurrency", 1).status, asked(server)["image"]) == (0, 1 + 2)


def test_dev_gets_the_real_photos(benches, cli, lab, tmp_path):
    placed = benches(3, "--level", "L1", write_parquet(tmp_path / "t.parquet", 1)).json["placed"]
    assert [id_[:2] for id_, split in placed.items() if split == "dev"] == ["t_"]
    assert len(cli("data", "check", "--data", lab / "train", "--json").json["synthetic"]) == 3


def test_the_dry_run_counts_the_requests_that_follow(benches, server, lab, tmp_path):
    write_footage(tmp_path / "in/a.mp4", 0, seconds=1)
    command = (1, tmp_path / "in", "--propose", 2)
    forecast = benches(*command, "--dry-run").json
    assert (server.requests, lab.exists()) == ([], False)
    assert forecast["tasks"] == len(benches(*command).json["placed"]) == 6
    assert (forecast["requests"], forecast["images"]) == (len(server.requests) - 1, 1)

    assert benches(*command, "--dry-run").json["requests"] == 0
    (lab / "drafts/a+p1/instruction.txt").write_text("Stir.")
    assert list(benches(*command, "--dry-run").json["stages"]) == ["checklist.json"]


# Tables


def test_a_table_with_checklists_needs_no_model(cli, lab, tmp_path):
    table = write_parquet(tmp_path / "t.parquet", 2)
    assert "needs an instruction and a level" in cli("author", table, "--out", lab).err
    assert cli("author", table, "--out", lab, "--level", "L2").status == 0
    task = min(tasks_in(lab).values(), key=lambda task: task.instruction)
    assert (task.instruction, task.level, task.photo().size) == ("Stir 0.", "L2", (320, 180))
    assert (task.spec["extra"], task.spec["labels"]) == ({"fps": 8}, "imported")
    assert [item.qa_id for item in task.checklist] == ["q01", "q02", "q03"]

    bare = write_lines(tmp_path / "t.jsonl", [{"image": str(task.first_frame), "prompt": "Tip."}])
    assert "Pass --model" in cli("author", bare, "--out", lab).err


def test_the_usual_names_a_mapping_and_bad_lines(tmp_path):
    write_footage(tmp_path / "a.mp4", 0, seconds=2)
    scene(0).save(tmp_path / "a.png")
    rows = [
        {"Video": "a.mp4", "image": "a.png", "t0": 0.5, "t1": 2, "long": "Pour.", "level": 1.0},
        {"image": "a.png", "long": "Tip.", "prompt": "Short.", "t0": float("nan"), "tags": [1]},
        {"image": "a.png", "long": ["One.", "Two."]},
        {"image": "a.png", "long": "Tip.", "level": "L1", "checklist": [{"question": "Why?"}]},
        [],
    ]
    table = write_lines(tmp_path / "t.jsonl", rows)
    table.write_text(table.read_text() + "\n{", "utf-8-sig", newline="\r\n")
    found = read_inputs([table], columns="start=t0, end=T1,instruction=long")
    clip, photo = found.tasks
    assert (clip.id, clip.level, clip.extra) == ("a_0.5-2", "L1", {"image": "a.png"})
    assert (photo.instruction, photo.extra) == ("Tip.", {"prompt": "Short.", "tags": [1]})
    reasons = ("several values", "dimension is missing", "not a JSON object", "not valid JSON")
    for reason, said in zip(reasons, found.bad_rows.values(), strict=True):
        assert reason in said


def test_a_folder_of_format_1_is_not_redrafted_for_columns_that_it_ignored(
    author, server, lab, tmp_path
):
    write_footage(tmp_path / "a.mp4", 0, seconds=1)
    (table := tmp_path / "t.csv").write_text("file,start,end\na.mp4,0,1")
    author(table)
    edit_json(lab / ".author/a_0-1.json", lambda record: record.update(format=1))
    table.write_text(",file,start,end,caption,domain\n0,a.mp4,0,1,Pour.,measurement")
    assert (author(table).status, server.requests) == (0, [])
    author(table, "--columns", "instruction=caption")
    assert tasks_in(lab)["a_0-1"].instruction == "Pour."


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("t.csv --columns prompt=a", "COLUMN is one of"),
        ("t.csv --columns note=remarc", "remarc, but no table"),
        ("t.parquet", "not a readable parquet table"),
        ("t.csv --prompts rules", "L1_vlm_annotation.txt is missing"),
        ("t.csv --held-out lab/dev", "would match themselves"),
        ("--benches 2", "--image.model"),
        ("--benches 2 --image.model m --image.base-url http://a/v1 --image.steps 4", "no effect"),
        ("t.csv --review", "cannot be combined"),
        ("t.csv --cuts-from finebio", "no annotation of FineBio"),
    ],
)
def test_wrong_flags_are_refused_before_any_request(
    author, server, tmp_path, monkeypatch, arguments, said
):
    monkeypatch.chdir(tmp_path)
    for name in ("t.csv", "t.parquet"):
        (tmp_path / name).write_text("file,remark\na.mp4,b\n")
    result = author(*arguments.split())
    assert (result.status, said in result.err, server.requests) == (2, True, [])


def test_a_leak_is_dropped_before_it_is_paid_for_and_stays_dropped(author, server, lab, tmp_path):
    test = write_tasks(tmp_path / "test", "t", ["L1"])
    scene(1).save(test / "first_frames/t1_L1.jpg")
    for seed in range(2):
        scene(seed).save(tmp_path / f"{seed}.png")
    rows = [{"image": f"{seed}.png", "prompt": "Stir."} for seed in range(2)]
    table = write_lines(tmp_path / "t.jsonl", rows)
    assert list(author(table, "--held-out", test, "--dry-run").json["dropped"]) == ["1"]
    assert "leaks t1_L1" in author(table, "--held-out", test).json["dropped"]["1"]
    assert asked(server)["spec"] == 1
    assert (author(table).status, server.requests, list(tasks_in(lab))) == (0, [], ["0"])

    (lab / "drafts/1/dropped.txt").unlink()
    assert len(author(table, "--propose", 2).json["placed"]) == 6
    author(table, "--held-out", test)
    assert sorted(tasks_in(lab)) == ["0", "0+p1", "0+p2"]


@pytest.mark.thorough
def test_an_edited_copy_of_a_held_out_picture_is_dropped(author, server, lab, tmp_path):
    test = write_tasks(tmp_path / "test", "t", ["L1"])
    scene(1).save(test / "first_frames/t1_L1.jpg")
    ImageOps.mirror(ImageOps.crop(scene(1), (30, 10, 10, 20))).save(tmp_path / "copy.png")
    scene(0).save(tmp_path / "own.png")
    rows = [{"image": f"{name}.png", "prompt": "Stir."} for name in ("copy", "own")]
    result = author(write_lines(tmp_path / "t.jsonl", rows), "--held-out", test)
    assert "cropped, mirrored" in result.json["dropped"]["copy"]
    assert (list(tasks_in(lab)), asked(server)["spec"]) == (["own"], 1)


def test_the_users_copy_of_the_official_prompts(author, server, lab, tmp_path):
    (rules := tmp_path / "rules").mkdir()
    for level in ("L1", "L2"):
        form = '{"title": 0, "prompt_for_gen": 0} There must be 3 to 10.'
        (rules / f"{level}_vlm_annotation.txt").write_text(level + " {{DURATION}} {{TASK}} " + form)
    (rules / "qa_generation.txt").write_text('{"items"} {{MIN_QAS}} {{TEXT_INSTRUCTION}}')

    def respond(request):
        document = draft(request)
        if "items" in document:
            return completion({"qa_items": document["items"]})
        return completion(document | {"prompt_for_gen": "A hand pours."})

    server.respond = respond
    write_footage(tmp_path / "a.mp4", 0, seconds=2)
    table = write_lines(tmp_path / "t.jsonl", [{"video": "a.mp4", "level": 2, "note": "rinse"}])
    assert author(table, "--prompts", rules).status == 0
    spec, checklist, _ = server.requests
    assert (spec.text[:12], checklist.text) == ("L2 2.0 rinse", '{"items"} 10 A hand pours.')
    assert tasks_in(lab)["a"].instruction == "A hand pours."


# Long recordings and data sets


def test_cuts_stay_within_shots_and_an_edited_table_is_kept(author, server, lab, tmp_path):
    video = write_recording(tmp_path / "long.mp4", [5, 2, 44])
    (tmp_path / "broken.mp4").write_text("no video")
    result = author(tmp_path, "--cuts-from", "video")
    assert (result.status, list(result.json["failed"])) == (1, [str(tmp_path / "broken.mp4")])
    # The long shot's two halves look alike, so the second may be answered from the cache.
    assert sorted(len(request.jpegs) for request in server.requests) in ([5, 22], [5, 22, 22])
    rows = rows_of(table := lab / "video_cuts.csv")
    assert [(r["start"], r["end"]) for r in rows] == [("0", "3"), ("7", "10"), ("29", "32")]
    assert (rows[0]["level"], rows[0]["note"]) == ("L1", "Pours.")

    assert (author(video, "--cuts-from", "video").json["cuts"], server.requests) == (3, [])
    table.write_text("file\n")
    assert (author(video, "--cuts-from", "video").status, table.read_text()) == (2, "file\n")


def test_finebios_steps_become_cuts(cli, lab, tmp_path):
    annotation = """start_sec,end_sec,task,hand_side,verb,manipulated_object,affected_object
1.0,5.5,add_pbs,,,,
1.2,2.0,,right,take,blue_pipette,
2.5,5.0,,right,insert,blue_pipette,blue_tip
6,30,vortex,,,,
6,20.5,,left,take,micro_tube,none
21,29,,left,press,micro_tube,vortex_mixer
"""
    (root := tmp_path / "FineBio/videos").mkdir(parents=True)
    for trial in ("P04_01_01", "P02_01_02", "P06_01_01"):
        (root.parent / f"{trial}.txt").write_text(annotation)
    (root / "P04_01_01.mp4").touch()
    found = cli("author", root.parent, "--cuts-from", "finebio", "--out", lab, "--json").json
    [[dropped], [failed]] = found["dropped"], found["failed"]
    assert ("P02_01_02" in dropped, "P06_01_01" in failed) == (True, True)
    assert [
        (r["start"], r["end"], r["level"], r["note"]) for r in rows_of(lab / "finebio_cuts.csv")
    ] == [
        ("1.0", "5.5", "L1", "add pbs: take blue pipette; insert blue pipette / blue tip"),
        ("6.0", "20.5", "L2", "vortex: take micro tube"),
        ("20.5", "30.0", "L2", "vortex: press micro tube / vortex mixer"),
    ]


def test_expvids_clips_become_tasks_without_the_tests_videos(cli, lab, tmp_path):
    clips = [f"videos/level_1/{name}.mp4" for name in ("55531/clip_12", "2465/clip_30")]
    rows = [{"video_path": clip, "asr_caption": "Add buffer."} for clip in clips]
    for name in ("tools", "materials"):
        write_lines(tmp_path / f"ExpVid/annotations/level1/{name}.jsonl", rows)
    write_footage(tmp_path / "ExpVid" / clips[0], 0, seconds=1)
    result = cli("author", tmp_path / "ExpVid", "--cuts-from", "expvid", "--out", lab)
    assert (result.status, "video 2465 is a source of the test set" in result.err) == (0, True)
    [task] = read_inputs([lab / "expvid_cuts.csv"]).tasks
    assert (task.id, task.source, task.note) == ("55531_clip_12", "expvid_55531", "Add buffer.")


def test_all_18_sources_are_known_by_name(official, tmp_path):
    files = [row["note"] for row in read_source_list(official).values() if ".mp4" in row["note"]]
    assert (len(files), all(why_held_out(tmp_path / file) for file in files)) == (18, True)


def test_other_views_and_parts_of_those_sources_are_left_out_too(tmp_path):
    leaks = ["p02_01_02_T3.MP4", "P02_01_02_000120.jpg", "P02_01_02/step_1.mp4"]
    leaks += ["level_1/2465/clip_30.mp4", "level_3/2465_.mp4"]
    others = ["P02_01_01.mp4", "level_1/24650/clip_1.mp4", "level_3/24650_.mp4", "2465.mp4"]
    assert not any(why_held_out(tmp_path / name) for name in others)
    (tmp_path / "link.mp4").symlink_to("P01_01_01.mp4")
    rows = [{"video": name} for name in (*leaks, "link.mp4")]
    found = read_inputs([write_lines(tmp_path / "t.jsonl", rows)])
    assert list(found.held_out) == [str(tmp_path / name) for name in (*leaks, "P01_01_01.mp4")]

    embedded = [{"video": {"bytes": b"", "path": leaks[0]}}]
    parquet.write_table(pyarrow.Table.from_pylist(embedded), table := tmp_path / "t.parquet")
    assert list(read_inputs([table], media=tmp_path).held_out) == leaks[:1]


# All the way


def review(lab):
    """Reject the first task, and approve the others."""
    with serving("author", "--out", lab, "--review") as url:
        for position, id_ in enumerate(json.loads(fetch(f"{url}tasks")[1])["ids"]):
            task = json.loads(fetch(f"{url}tasks/{id_}")[1])
            decision = {"decision": "approved" if position else "rejected"}
            assert fetch(f"{url}tasks/{id_}", task | decision)[0] == 200


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["nothing", "parquet", "video"])
def test_through_review_to_a_round_of_training(cli, train, run, server, lab, tmp_path, way):
    server.respond = by_rote
    author = partial(run_author, cli, server, lab, "--dev-share", 0)
    if way == "nothing":
        from tests.support.pipelines import save_tiny_text_to_image

        image = ["--image.width", 16, "--image.height", 16, "--image.steps", 2, "--image.model"]
        wrong = author("--benches", 3, *image, tmp_path / "train")
        assert (wrong.status, "cannot load" in wrong.err, server.requests) == (2, True, [])
        result = author("--benches", 3, *image, save_tiny_text_to_image(tmp_path / "painter"))
    elif way == "parquet":
        result = author("--level", "L1", write_parquet(tmp_path / "t.parquet", 3))
    else:
        author(write_recording(tmp_path / "long.mp4", [4, 4, 4]), "--cuts-from", "video")
        result = author(lab / "video_cuts.csv")
    assert (result.status, len(result.json["placed"])) == (0, 3)
    review(lab)
    assert [task.spec["labels"] for task in load_tasks(lab / "train")] == ["approved"] * 2

    server.respond = by_the_pixels
    trained = train("--data.train", lab / "train", "--train.steps-per-round", 1, *LONG_TEXT)
    assert trained.status == 0, trained.err
    scores = json.loads((run.path / "eval/round-0001/test/scores.json").read_bytes())
    kinds = [caveat["kind"] for caveat in scores["caveats"]]
    assert ("trained_on_synthetic" in kinds) == (way == "nothing")


@pytest.mark.thorough
def test_every_result_says_that_tasks_are_synthetic(cli, train, run, tiny_wan, server, tmp_path):
    edit_json(tmp_path / "train/specs/train1_L1_spec.json", lambda d: d.update(synthetic=True))
    assert train("--train.steps-per-round", 1).status == 0
    export = tmp_path / "export"
    assert cli("export", run.path, "--out", export).status == 0
    for page in (export / "README.md", run.path / "report.html"):
        assert "Synthetic training data" in page.read_text("utf-8")

    flags = ["--model", tiny_wan(), "--lora", export, "--data", tmp_path / "train", "--level", "L1"]
    judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
    assert cli("eval", *flags, *judge, "--allow-leaks", "--out", tmp_path / "eval").status == 0
    caveats = cli("score", "--verdicts", tmp_path / "eval", "--json").json["caveats"]
    assert {"synthetic", "trained_on_synthetic"} <= {caveat["kind"] for caveat in caveats}
