import json
import re
import shutil

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from labinstruct import load_tasks
from labinstruct.data.addresses import Address
from labinstruct.data.leaks import PHOTO_IN_CLIP, SAME_FOOTAGE, Split, find_leaks
from labinstruct.sheets import read_records
from labinstruct.video.clip import Clip
from labinstruct.video.cutting import picture_at
from tests.support.data import edit_json, edited, scene, write_footage, write_tasks

LONG = " ".join(f"The operator lifts flask {n} with care." for n in range(6))
BILIBILI = "https://www.bilibili.com/video/BV1Ns411M7zf/"
EXPVID = "https://huggingface.co/datasets/OpenGVLab/ExpVid"


@pytest.fixture
def check(train):
    return lambda *flags: train("--dry-run", *flags)


def spec(root, task, **keys):
    [file] = root.glob(f"*/specs/{task}_spec.json")
    edit_json(file, lambda document: document.update(keys))


def photo(root, task):
    [file] = root.glob(f"*/first_frames/{task}.jpg")
    return file


def leaks_in(root):
    ours, test = (Split(load_tasks(root / name), root / name) for name in ("train", "test"))
    return find_leaks(ours, {"test": test}).pairs


def assert_refused(result, *words):
    assert result.status == 2
    assert all(word in result.err for word in ("held-out", "--allow-leaks", *words))


@pytest.mark.parametrize("split", ["dev", "test"])
def test_the_same_tasks_are_refused_before_anything_is_loaded(train, run, server, tmp_path, split):
    result = train("--data.train", tmp_path / split, "--model.path", "no/such-model")
    assert_refused(result, f"{split}2_L2 and {split}'s {split}2_L2: the same task")
    assert (server.requests, run.path.exists()) == ([], False)


def turned_by_its_metadata(picture, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(path, exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        lambda picture, path: picture.save(path, quality=25),
        lambda picture, path: picture.resize((1920, 1080)).save(path),
        lambda picture, path: picture.resize((64, 64)).save(path),
        lambda picture, path: picture.save(path, "WEBP"),
        turned_by_its_metadata,
    ],
)
def test_a_first_frame_is_known_after_renaming_saving_and_resizing(check, tmp_path, save):
    scene(1).save(photo(tmp_path, "test2_L2"), quality=95)
    save(scene(1), photo(tmp_path, "train1_L1"))
    # It is held out although this run would not score it.
    assert_refused(check("--eval.limit", 1), "train1_L1 and test's test2_L2: the first frame")


def test_one_bench_with_another_object_on_it_is_no_leak(tmp_path, recipe):
    bench = scene(1)
    bench.save(photo(tmp_path, "test1_L1"))
    ImageDraw.Draw(bench).rectangle((100, 80, 108, 90), "white")
    bench.save(photo(tmp_path, "train1_L1"))
    assert leaks_in(tmp_path) == []


def test_an_edited_copy_of_a_first_frame_is_refused(check, tmp_path):
    scene(1).save(photo(tmp_path, "test2_L2"))
    edited(scene(1)).save(photo(tmp_path, "train1_L1"))
    assert_refused(check(), "train1_L1 and test's test2_L2: the first frame is a cropped")


def test_the_same_procedure_on_another_bench_is_no_leak(tmp_path, recipe):
    for task in ("test1_L1", "train2_L2"):
        spec(tmp_path, task, prompt_for_gen=LONG)
    assert leaks_in(tmp_path) == []


def hold(path, *footage):
    """Write the frames of these videos as one clip, at another size."""
    frames = []
    for video in footage:
        with av.open(str(video)) as container:
            frames += [np.asarray(f.to_image().resize((240, 144))) for f in container.decode()]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(Clip(np.stack(frames), 8).to_mp4())


@pytest.mark.parametrize("sides", [("train", "test"), ("test", "train")])
def test_a_clip_that_holds_the_other_sides_photo_is_a_leak(tmp_path, recipe, sides):
    with_clip, with_photo = sides
    clip = write_footage(tmp_path / f"{with_clip}/video_clips/{with_clip}1_L1.mp4", 1)
    assert leaks_in(tmp_path) == []
    picture_at(clip, 3.3).resize((640, 360)).save(photo(tmp_path, f"{with_photo}1_L1"))
    assert leaks_in(tmp_path) == [f"train1_L1 and test's test1_L1: {PHOTO_IN_CLIP}"]


@pytest.mark.parametrize("sides", [("train", "test"), ("test", "train")])
def test_a_clip_is_known_inside_a_longer_one_that_was_encoded_again(tmp_path, recipe, sides):
    short, long = (tmp_path / f"{side}/video_clips/{side}1_L1.mp4" for side in sides)
    other = write_footage(tmp_path / "other.mp4", 2, seconds=12)
    hold(long, other, write_footage(short, 1, seconds=2))
    assert leaks_in(tmp_path) == [f"train1_L1 and test's test1_L1: {SAME_FOOTAGE}"]


def test_clips_that_share_only_a_fade_or_cannot_be_read_are_no_leak(tmp_path, recipe):
    (black := tmp_path / "black.mp4").write_bytes(
        Clip(np.zeros((40, 96, 160, 3), "u1"), 8).to_mp4()
    )
    for seed, side in enumerate(("train", "test")):
        own = write_footage(tmp_path / f"{seed}.mp4", seed, seconds=1)
        hold(tmp_path / f"{side}/video_clips/{side}1_L1.mp4", black, own)
        (tmp_path / f"{side}/video_clips/{side}2_L2.mp4").write_text(side)
    assert leaks_in(tmp_path) == []


def test_a_recording_that_both_sides_name_is_a_leak(tmp_path, recipe):
    spec(tmp_path, "train1_L1", source_video_id="Titration-May")
    spec(tmp_path, "test2_L2", source_video_id="titration may")
    [leak] = leaks_in(tmp_path)
    assert leak.startswith("train1_L1 and test's test2_L2: the same source video, by its name")
    spec(tmp_path, "train1_L1", source_stated=False)
    assert leaks_in(tmp_path) == []


def test_a_held_out_task_without_a_first_frame_is_known_by_its_words_alone(check, tmp_path):
    photo(tmp_path, "test2_L2").unlink()
    assert leaks_in(tmp_path) == []
    for task in ("train1_L1", "test2_L2"):
        spec(tmp_path, task, prompt_for_gen=LONG)
    assert_refused(check("--data.only-prepared", "true"), "test2_L2: the same task")


def test_ids_and_source_numbers_are_local_to_a_folder(check, tmp_path):
    own = write_tasks(tmp_path / "elsewhere" / "own", "test", ["L1"])
    scene(5).save(photo(own.parent, "test1_L1"))
    spec(own.parent, "test1_L1", prompt_for_gen="Weigh the salt.", source_video_id="007")
    edit_json(own / "checklists/test1_L1_qa.json", lambda d: d["items"].pop())
    spec(tmp_path, "test1_L1", source_video_id="007")
    for seed, folder in enumerate((own, tmp_path / "test")):
        write_footage(folder / "source_videos/007.mp4", seed)
        (folder / "video_sources.csv").write_text("source_video_id,source_url\n007,own\n")
    assert check("--data.train", own).status == 0


def test_a_source_video_is_known_by_its_address(check, tmp_path):
    spec(tmp_path, "test1_L1", source_video_id="032")
    spec(tmp_path, "train2_L2", source_video_id="001")
    (tmp_path / "test/video_sources.csv").write_text(f"source_video_id,source_url\n032,{BILIBILI}")
    (tmp_path / "train/video_sources.csv").write_text(
        f"Source_URL;source_video_id\r\n{BILIBILI}?p=1&vd_source=a1;1\r\n", "utf-8-sig"
    )
    assert_refused(check(), "train2_L2 and test's test1_L1: the same source video, by its address")


@pytest.mark.parametrize(("size", "how"), [((160, 96), "content"), ((320, 192), "footage")])
def test_a_source_video_is_known_by_what_it_holds(check, tmp_path, size, how):
    spec(tmp_path, "dev1_L1", source_video_id="003")
    write_footage(tmp_path / "dev/source_videos/3.MP4", 1)
    mine = write_footage(tmp_path / "holiday.mp4", 1, size=size)
    spec(tmp_path, "train1_L1", source_file=str(mine))
    assert_refused(check(), f"train1_L1 and dev's dev1_L1: the same source video, by its {how}")


def test_a_download_counts_under_its_own_name(check, tmp_path):
    spec(tmp_path, "test1_L1", source_video_id="032")
    (tmp_path / "test/video_sources.csv").write_text(f"source_video_id,source_url\n032,{BILIBILI}")
    write_footage(tmp_path / "test/source_videos/Titration [BV1Ns411M7zf_p1].mp4", 1)
    write_footage(tmp_path / "train/source_videos/train1_L1.mp4", 1)
    assert_refused(check(), "train1_L1 and test's test1_L1: the same source video, by its content")


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ([BILIBILI], ["m.bilibili.com/video/BV1Ns411M7zf?spm_id_from=333"], True),
        ([BILIBILI], [BILIBILI + "?p=2"], False),
        (["https://youtu.be/0UymyTJATLc?t=5"], ["youtube.com/watch?x=1&v=0UymyTJATLc"], True),
        (["https://youtu.be/0UymyTJATLc"], ["https://youtu.be/0UymyTJATLC"], False),
        (["http://www.Lab.example/v/1/?utm_source=x"], ["https://lab.example/v/1", "a.mp4"], True),
        (["https://lab.example/v?id=1"], ["https://lab.example/v?id=2"], False),
        (["FineBio", "FineBio/w640/P02_01_02.mp4"], ["finebio", r"D:\full\P02_01_02.MOV"], True),
        (["FineBio", "FineBio/w640/P02_01_02.mp4"], ["FineBio", "w640/P02_01_03.mp4"], False),
        ([EXPVID, "ExpVid/videos/2465/clip_5.mp4"], [EXPVID, "/my/2465/clip_5.mp4"], True),
        ([EXPVID, "ExpVid/videos/2465/clip_5.mp4"], [EXPVID, "/my/3250/clip_5.mp4"], False),
        (["n/a"], ["n/a"], False),
    ],
)
def test_addresses(first, second, same):
    assert Address.of(*first).is_same(Address.of(*second)) is same


def test_the_official_sources_have_81_addresses(official):
    rows = read_records(official / "video_sources.csv", ["source_url", "note"]).values()
    addresses = [Address.of(row["source_url"], row["note"]) for row in rows]
    assert sum(a.is_same(b) for a in addresses for b in addresses) == len(addresses) == 81


@pytest.mark.thorough
def test_the_override_marks_everything_that_is_made_from_the_run(cli, train, run, server, tmp_path):
    shutil.copy(photo(tmp_path, "test1_L1"), photo(tmp_path, "train1_L1"))
    assert "(contaminated" in train("--allow-leaks").out
    assert train().status == 0  # it resumes without the flag
    assert "train1_L1 and test's test1_L1" in (run.path / "CONTAMINATED.txt").read_text()

    adapter, data = tmp_path / "adapter", ["--data", tmp_path / "test"]
    cli("export", run.path, "--out", adapter)
    assert "> **Contaminated" in (adapter / "README.md").read_text()
    page = (run.path / "report.html").read_text()
    captions = re.findall(r"(?s)<caption>.*?</caption>", page)
    assert len(captions) > 3
    assert all("(contaminated" in caption for caption in captions)

    model = ["--model", run_model(run), "--lora", adapter, *data]
    judge = ["--model", "vlm", "--base-url", server.url]
    cli("generate", *model, "--out", tmp_path / "videos")
    cli("judge", *data, "--videos", tmp_path / "videos", "--out", tmp_path / "v", *judge)
    judge[::2] = "--judge.model", "--judge.base-url"
    for command in (
        ["score", "--verdicts", run.path],
        ["score", "--verdicts", run.path / "eval/round-0001/test/verdicts", *data],
        ["score", "--verdicts", tmp_path / "v", *data],
        ["explain", run.path],
        ["leaderboard", run.path, "--published"],
        ["compare", f"{run.path}:0", run.path],
        ["agree", run.path, run.path / "eval/round-0001/test"],
        ["eval", *model, *judge, "--out", tmp_path / "again"],
    ):
        assert "(contaminated" in cli(*command).out, command
        assert "contaminated" in cli(*command, "--format", "csv").out.lower(), command
    assert cli("leaderboard", run.path, "--json").json["models"][0]["contaminated"]

    scene(0).save(photo(tmp_path, "train1_L1"))
    heir = train("--lora.init", run.checkpoint(), "--dry-run", out=tmp_path / "heir")
    assert (heir.status, "Contaminated" in heir.out) == (0, True)


def run_model(run):
    return json.loads((run.path / "run.json").read_text())["recipe"]["model"]["path"]


def test_the_override_marks_nothing_where_nothing_leaks(check):
    assert "ontaminated" not in check("--allow-leaks").out


@pytest.mark.thorough
def test_a_leak_that_comes_to_light_marks_a_run_that_has_trained(cli, train, run, tmp_path):
    assert train().status == 0
    for task in ("train/source_videos/train1_L1.mp4", "test/source_videos/test1_L1.mp4"):
        write_footage(tmp_path / task, 1)
    assert_refused(train(out=tmp_path / "new"))
    assert train().status == 0
    assert "(contaminated" in cli("score", "--verdicts", f"{run.path}:0").out
