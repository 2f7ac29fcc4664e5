"""An adapter knows what it was trained on, and is not scored on that."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.numpy import load_file, save_file

from labinstruct import InputError, load_tasks
from labinstruct.caveats import CHOSEN_BY_TEST, CONTAMINATED
from labinstruct.data.leaks import Split
from labinstruct.data.trained_on import History, Seen, history_of
from labinstruct.models.adapter_files import WEIGHTS, adapter_fingerprint
from labinstruct.train.plan import Plan
from labinstruct.train.recipe_file import load_recipe
from labinstruct.train.resuming import record_run
from labinstruct.video.cutting import picture_at
from tests.support.data import edit_json, edited, scene, write_footage, write_tasks

URL = "https://lab.example/videos/7"


def split_in(folder):
    return Split(load_tasks(folder), folder)


def with_photos(folder, *pictures, quality=95):
    write_tasks(folder, folder.name, ["L1"] * len(pictures))
    for task, picture in zip(load_tasks(folder), pictures, strict=True):
        picture.save(task.first_frame, quality=quality)
    return folder


def write_adapter(folder):
    folder.mkdir(parents=True)
    weights = {f"transformer.to_q.lora_{x}.weight": np.ones((4, 4), "f") for x in "AB"}
    save_file(weights, folder / WEIGHTS)
    return folder / WEIGHTS


def trained_on(data):
    """A lone file, away from any run."""
    file = write_adapter(data.with_name("adapter"))
    History.of(split_in(data), Split([]), [], rounds=1).stamp(file)
    return file.rename(data.with_name("copied.safetensors"))


def known(adapter, data):
    return sorted(Seen.by([adapter], split_in(data)).trained)


@pytest.mark.parametrize(
    ("size", "quality"), [((320, 180), 25), ((1920, 1080), 75), ((64, 64), 90)]
)
def test_a_lone_file_knows_its_photos_under_other_ids_and_encoded_again(tmp_path, size, quality):
    adapter = trained_on(with_photos(tmp_path / "own", *map(scene, range(4))))
    pictures = (scene(seed).resize(size) for seed in (2, 9, 0))
    copy = with_photos(tmp_path / "copy", *pictures, quality=quality)
    assert known(adapter, copy) == ["copy1_L1", "copy3_L1"]


def test_its_bench_with_another_object_is_a_new_task(tmp_path):
    benches = [scene(1) for _ in range(8)]
    for number, bench in enumerate(benches):
        ImageDraw.Draw(bench).rectangle((35 * number, 80, 35 * number + 14, 100), "white")
    adapter = trained_on(with_photos(tmp_path / "own", *benches[:4]))
    assert known(adapter, with_photos(tmp_path / "new", *benches[4:])) == []


def test_it_knows_a_source_and_a_clip(tmp_path):
    own = with_photos(tmp_path / "own", scene(0), scene(1))
    new = with_photos(tmp_path / "new", *map(scene, range(5, 9)))
    for spec in (own / "specs/own1_L1_spec.json", new / "specs/new1_L1_spec.json"):
        edit_json(spec, lambda keys: keys.update(source_url=URL))
    write_footage(own / "video_clips/own1_L1.mp4", 3, seconds=2)
    write_footage(new / "video_clips/new2_L1.mp4", 3, seconds=2, size=(320, 192))
    clip = write_footage(new / "video_clips/new3_L1.mp4", 4, seconds=2)
    picture_at(clip, 1).save(own / "first_frames/own2_L1.jpg")
    assert known(trained_on(own), new) == ["new1_L1", "new2_L1", "new3_L1"]


def test_the_record_is_small_tells_nothing_and_leaves_the_adapter_as_it_is(tmp_path):
    own = with_photos(tmp_path / "private", *map(scene, range(20)))
    edit_json(own / "specs/private1_L1_spec.json", lambda keys: keys.update(source_url=URL))
    plain, stamped = write_adapter(tmp_path / "plain"), trained_on(own)
    assert stamped.stat().st_size - plain.stat().st_size < 20 * 400
    assert not [w for w in (b"private", b"lab.example", b"beaker") if w in stamped.read_bytes()]
    assert adapter_fingerprint(stamped) == adapter_fingerprint(plain)
    np.testing.assert_equal(load_file(stamped), load_file(plain))


@pytest.fixture
def begin(recipe):
    """Record a run, and give it a checkpoint without a record in its header."""

    def checkpoint_of(out, allow_leaks=False, **keys):
        plan = Plan.of(load_recipe(recipe, {"lora.alpha": 4, **keys}), out, allow_leaks)
        record_run(plan)
        return write_adapter(plan.folder.checkpoint(1)).parent

    return checkpoint_of


@pytest.mark.parametrize("has_record", [True, False])
def test_a_checkpoint_in_its_run_also_knows_edited_copies(begin, run, tmp_path, has_record):
    scene(1).save(tmp_path / "train/first_frames/train1_L1.jpg")
    checkpoint = begin(run.path)
    if not has_record:
        (run.path / "trained_on.json").unlink()
    copy = with_photos(tmp_path / "copy", scene(2), edited(scene(1)))
    assert known(checkpoint, copy) == known(checkpoint / WEIGHTS, copy) == ["copy2_L1"]
    assert known(checkpoint, tmp_path / "test") == known(checkpoint, tmp_path / "dev") == []


def test_an_evaluation_in_its_folder_does_not_speak_for_an_adapter(tmp_path):
    own, other = with_photos(tmp_path / "own", scene(1)), with_photos(tmp_path / "other", scene(2))
    file = write_adapter(tmp_path / "adapter")
    History.of(split_in(own), Split([]), [], rounds=1).stamp(file)
    History.of(split_in(other), Split([]), [], rounds=1).save_in(file.parent)
    assert (known(file.parent, own), known(file.parent, other)) == (["own1_L1"], [])


@pytest.mark.parametrize(("rounds", "marks"), [(1, []), (2, [CHOSEN_BY_TEST])])
def test_dev_cannot_score_a_round_that_it_may_have_chosen(begin, run, tmp_path, rounds, marks):
    checkpoint = begin(run.path, **{"train.rounds": rounds})
    assert Seen.by([checkpoint], split_in(tmp_path / "dev")).caveats == marks


@pytest.mark.parametrize("key", ["lora.init", "model.frozen_lora"])
def test_a_run_inherits_what_its_adapters_know(begin, run, tmp_path, key):
    second = {
        key: str(begin(run.path)),
        "data.train": str(write_tasks(tmp_path / "b", "b", ["L1"])),
    }
    heir = begin(tmp_path / "heir", **second)
    assert known(heir, tmp_path / "train") == ["train1_L1", "train2_L2"]
    assert history_of(heir).caveats == []

    second["data.test"] = str(tmp_path / "train")
    with pytest.raises(InputError, match=r"(?s)was trained on them.*train1_L1.*--allow-leaks"):
        begin(tmp_path / "leaky", **second)
    assert history_of(begin(tmp_path / "leaky", True, **second)).caveats == [CONTAMINATED]


@pytest.mark.thorough
def test_no_command_gives_a_plain_score_on_training_tasks(
    cli, train, run, tiny_wan, server, tmp_path
):
    assert train("--train.steps-per-round", 1, "--eval.limit", 1).status == 0
    assert cli("export", run.path, "--out", tmp_path / "export").status == 0
    lone = shutil.copy(run.checkpoint() / WEIGHTS, tmp_path / "lone.safetensors")
    [converted] = tmp_path.glob("export/comfyui/*.safetensors")
    copy = with_photos(tmp_path / "copy", Image.open(tmp_path / "train/first_frames/train1_L1.jpg"))
    model, out = ["--model", tiny_wan(), "--data", copy], tmp_path / "eval"
    command = ["eval", *model, "--out", out, "--judge.model", "vlm", "--judge.base-url", server.url]

    server.requests.clear()
    adapters = (run.checkpoint(), tmp_path / "export", lone, converted)
    for flags in (*(["--lora", each] for each in adapters), ["--frozen-lora", lone]):
        result = cli(*command, *flags)
        assert (result.status, "copy1_L1" in result.err) == (2, True), flags
    assert (server.requests, out.exists()) == ([], False)

    assert "contaminated" in cli(*command, "--lora", lone, "--allow-leaks").out
    assert cli(*command, "--lora", lone).status == 0
    kinds = [each["kind"] for each in json.loads((out / "scores.json").read_text())["caveats"]]
    assert "contaminated" in kinds
    assert cli("generate", *model, "--lora", lone, "--out", tmp_path / "videos").status == 0
    assert (tmp_path / "videos/CONTAMINATED.txt").exists()
