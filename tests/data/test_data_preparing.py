"""`data sources`, `data prepare` and `data check`."""

import av
import numpy as np
import pytest
from PIL import Image

from labinstruct import load_tasks
from labinstruct.data.sources import load_sources
from tests.support.data import ITEMS, edit_json, frame_number, write_video
from tests.support.ffmpeg import ffmpeg, needs_ffmpeg
from tests.support.results import NAMES, write_benchmark

BILIBILI = "https://www.bilibili.com/video/BV1Ns411M7zf/"
CLEAN_CUTS = "start_sec,end_sec,level\n0.5,1.5,L1\n2,3.25,L2\n"
FIRST, SECOND = NAMES[0], NAMES[6]


@pytest.fixture
def data(tmp_path):
    """Sources 001 and 002, with a task of each level from each."""
    folder = write_benchmark(tmp_path / "数据 1", NAMES[:2] + NAMES[6:8])
    rows = ["source_video_id,source_url,note", "001,http://a/?p=2,", "002,finebio,P03/1.mp4"]
    (folder / "video_sources.csv").write_text("\n".join(rows))
    (folder / "source_annotations").mkdir()
    for source in ("001", "002"):
        (folder / "source_annotations" / f"{source}.txt").write_text(CLEAN_CUTS)
    return folder


@pytest.fixture
def run(cli, data):
    return lambda command: cli("data", command, "--data", data, "--json")


def add_source(data, name):
    return write_video(data / "source_videos" / name, frames=64)


def numbers_in(video):
    with av.open(str(video)) as container:
        return [frame_number(frame.to_image()) for frame in container.decode(video=0)]


def test_sources_are_listed_until_collected_and_cut_as_they_come(run, data):
    assert run("sources").json["missing"][1] == {
        "source": "002",
        "url": "finebio",
        "note": "P03/1.mp4",
        "file": "source_videos/002.mp4",
        "tasks": [NAMES[1], NAMES[7]],
    }
    video = add_source(data, "001.mp4")
    assert run("prepare").json["new"] == [FIRST, SECOND]
    assert numbers_in(data / "video_clips" / f"{SECOND}.mp4") == list(range(32, 52))
    assert frame_number(Image.open(data / "first_frames" / f"{FIRST}.jpg")) == 8

    video.unlink()
    assert [source["source"] for source in run("sources").json["missing"]] == ["002"]
    add_source(data, "2.MP4")
    result = {"new": NAMES[1:8:6], "failed": {}, "without_first_frame": [], "unplaced": {}}
    assert run("prepare").json == result


def test_a_first_frame_comes_from_the_source_even_if_another_clip_is_there(run, data):
    add_source(data, "001.mp4")
    preview = write_video(data / "video_clips" / f"{FIRST}.mp4")
    content = preview.read_bytes()
    assert run("prepare").status == 0
    assert frame_number(Image.open(data / "first_frames" / f"{FIRST}.jpg")) == 8
    assert preview.read_bytes() == content


def test_a_download_is_cut_under_its_own_name_and_other_files_are_named(run, data):
    rows = ["source_video_id,source_url", f"1,{BILIBILI}?p=2", f"2,{BILIBILI}"]
    (data / "video_sources.csv").write_text("\n".join(rows))
    add_source(data, "滴定 p02 终点 [BV1Ns411M7zf_p2].mp4")
    for name in ("滴定 p01 [BV1Ns411M7zf_p1].mp4.part", "holiday.mp4", ".DS_Store"):
        (data / "source_videos" / name).touch()
    result = run("prepare")
    assert (result.status, result.json["new"]) == (0, [FIRST, SECOND])
    assert "holiday.mp4: it does not have the number" in result.err
    assert "_p1].mp4.part: its download is unfinished" in result.err
    assert len(result.json["unplaced"]) == 2


SOURCES = f"""source_video_id,source_url,note
001,{BILIBILI},
002,{BILIBILI}?p=2,
003,https://www.bilibili.com/video/BV1ds4y137Yh,
004,https://www.bilibili.com/video/BV1w4411P78p/?p=7,
005,https://www.youtube.com/watch?v=0UymyTJATLc,
006,FineBio,FineBio/all_w640/finebio_videos_w640/P02_01_02.mp4
007,https://huggingface.co/datasets/OpenGVLab/ExpVid,ExpVid/videos/level_2/segments/2465/clip_5.mp4
"""


@pytest.fixture
def listed(tmp_path):
    folder = write_benchmark(
        tmp_path / "my data", [f"{n:03}_L1_{n:03}_physics" for n in range(1, 8)]
    )
    (folder / "video_sources.csv").write_text(SOURCES)
    return folder


def placed(folder, files):
    for name, content in files.items():
        (file := folder / "source_videos" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    return {s.id: s.video.name for s in load_sources(folder, load_tasks(folder)) if s.video}


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("Titration p01 Set-up [BV1Ns411M7zf_p1].mp4", "001"),
        ("P1 laboratories p02 End point [BV1Ns411M7zf_p2].MKV", "002"),
        ("[P02]End point_BV1Ns411M7zf.flv", "002"),
        ("Titration p20 [BV1Ns411M7zf_p20].mp4", None),
        ("BV1Ns411M7zf.mp4", None),  # it could be either part
        ("Titration [BV1Ns411M7zf_p2_0].flv", None),  # one piece of the part
        ("称量 [BV1ds4y137Yh].mp4", "003"),
        ("Weighing [BV1ds4y137Yh_p1].f30080.mp4", "003"),
        ("Weighing [BV1ds4y137Yh_p2].mp4", None),
        ("Weighing P2 of 3 [BV1ds4y137Yh].mp4", "003"),
        ("Staining for p53 [BV1ds4y137Yh].f30080.mp4", "003"),
        ("【BV1ds4y137Yh】p53 染色.mp4", "003"),
        ("Titration P2 of 3 [BV1Ns411M7zf_p1].mp4", "001"),
        ("Titration P2 of 3 [BV1Ns411M7zf].mp4", None),  # a title does not say which part it is
        ("Titration [BV1Ns411M7zf][P2].mp4", "002"),
        ("Reply to BV1ds4y137Yh [BV1xx411c7mD].mp4", None),
        ("Reply to 0UymyTJATLc [aaaaaaaaaaa] (1).mp4", None),
        ("[Experiments] Pendulum-0UymyTJATLc.mp4", "005"),
        ("Optics [BV1w4411P78p_p7].mp4", "004"),
        ("Optics [BV1w4411P78p].mp4", None),
        ("Pendulum [0UymyTJATLc].webm", "005"),
        ("youtube/Pendulum-0UymyTJATLc.mp4", "005"),
        ("Pendulum [0UymyTJATLC].webm", None),
        ("Pendulum [0UymyTJATLc].m4a", None),
        ("P02_01_02.MP4", "006"),
        ("finebio/w640/P02_01_02.mp4", "006"),
        ("P02_01_02_T1.mp4", None),
        ("2465/clip_5.mp4", "007"),
        ("downloads/expvid-main/videos/level_2/segments/2465/clip_5.mp4", "007"),
        ("ExpVid/videos/level_1/segments/2465/clip_5.mp4", None),
        ("clip_5.mp4", None),
        ("playlist/001.mp4", None),
    ],
)
def test_a_file_is_placed_only_if_its_name_leaves_no_doubt(listed, name, source):
    assert [*placed(listed, {name: ""})] == ([source] if source else [])


def test_of_several_files_the_numbered_one_is_used_or_else_the_largest(listed):
    files = {"a [0UymyTJATLc].f140.webm": "audio", "a [0UymyTJATLc].f248.webm": "the video"}
    assert placed(listed, files) == {"005": "a [0UymyTJATLc].f248.webm"}
    assert placed(listed, {"5.mkv": ""}) == {"005": "5.mkv"}


def test_a_data_set_may_be_linked_instead_of_copied(listed, tmp_path):
    (tmp_path / "FineBio").mkdir()
    (tmp_path / "FineBio/P02_01_02.mp4").touch()
    (listed / "source_videos").mkdir(exist_ok=True)
    (listed / "source_videos/FineBio").symlink_to(tmp_path / "FineBio")
    assert placed(listed, {}) == {"006": "P02_01_02.mp4"}


def test_the_list_for_yt_dlp_has_one_address_for_each_missing_web_video(cli, listed, tmp_path):
    def write(file):
        return cli("data", "sources", "--data", listed, "--batch-file", file)

    urls = tmp_path / "urls.txt"
    assert write(urls).status == 0
    placed(listed, {"Weighing [BV1ds4y137Yh_p1].mp4": ""})
    result = write(urls)
    assert urls.read_text().splitlines()[1:] == [
        "https://www.bilibili.com/video/BV1Ns411M7zf?p=1",  # without p, yt-dlp gets every part
        "https://www.bilibili.com/video/BV1Ns411M7zf?p=2",
        "https://www.bilibili.com/video/BV1w4411P78p?p=7",
        "https://www.youtube.com/watch?v=0UymyTJATLc",
    ]
    assert f"--paths '{listed}/source_videos'" in result.out
    assert "yourself: 006, 007." in result.out
    assert write(listed / "video_sources.csv").status == 2
    assert (listed / "video_sources.csv").read_text() == SOURCES


@pytest.mark.thorough
@needs_ffmpeg
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("mp4", "-r 30000/1001 -g 12"),
        ("mkv", "-r 25"),
        ("webm", "-r 24 -deadline realtime"),
        ("flv", "-r 25 -c:v libx264 -g 12"),
        ("avi", "-r 25 -q:v 2"),
        ("ts", "-r 25 -c:v libx264 -g 25"),
        ("mov", "-vf select=mod(n\\,3) -fps_mode vfr"),
    ],
)
def test_cuts_hold_the_frames_of_the_official_ffmpeg_commands(run, data, tmp_path, suffix, options):
    (data / "source_videos").mkdir()
    source, clip = data / "source_videos" / f"001.{suffix}", tmp_path / "clip.mp4"
    ffmpeg("-i", write_video(tmp_path / "raw.mp4", frames=240, fps=60), *options.split(), source)
    (data / "source_annotations" / "001.txt").write_text("s,e,l\n0,1.013,L1\n2,3.25,L2")
    assert run("prepare").status == 0
    for task, start, length in ((FIRST, "0", "1.013"), (SECOND, "2", "1.25")):
        encoding = ["-c:v", "libx264", "-preset", "veryfast", "-crf", "18", "-pix_fmt", "yuv420p"]
        seek = ["-ss", start] if start != "0" else []  # ffmpeg fails to seek to an FLV's start
        ffmpeg("-y", *seek, "-i", source, "-t", length, *encoding, clip)
        ffmpeg("-y", "-i", clip, "-frames:v", "1", "-q:v", "2", tmp_path / "first.jpg")
        ours, theirs = map(numbers_in, (data / "video_clips" / f"{task}.mp4", clip))
        # The program repeats frames to make the rate constant, and may keep one more at the end.
        assert ours in (sorted(set(theirs)), sorted(set(theirs))[:-1])
        pictures = (data / "first_frames" / f"{task}.jpg", tmp_path / "first.jpg")
        assert np.abs(np.subtract(*(np.array(Image.open(p), float) for p in pictures))).mean() < 2


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffStart;End;Level\r\n\r\n0,5; 1,5 ;l1\r\n;;\r\n0:02;00:00:03,25;L2\r\n",
        "0.5\t1.5\tL1\n2\t3.25\tL2",
    ],
)
def test_annotations_as_spreadsheets_save_them(run, data, text):
    (data / "source_annotations" / "001.txt").write_bytes(text.encode())
    add_source(data, "001.mp4")
    assert run("prepare").status == 0
    assert numbers_in(data / "video_clips" / f"{FIRST}.mp4") == list(range(8, 24))
    assert numbers_in(data / "video_clips" / f"{SECOND}.mp4") == list(range(32, 52))


@pytest.mark.parametrize(
    "text", ["h\n0,1,L1", "h\n0,1,L2\n2,3,L1", "h\n0,1,L1\n3,2,L2", "h\n0,1,L1\nsoon,3,L2"]
)
def test_annotations_that_do_not_fit_are_named_before_any_cut(run, data, text):
    (data / "source_annotations" / "002.txt").write_text(text)
    for name in ("001.mp4", "002.mp4"):
        add_source(data, name)
    result = run("prepare")
    assert (result.status, (data / "video_clips").exists()) == (2, False)
    assert "002.txt" in result.err


@pytest.mark.parametrize("first", ["N/A,1,L1", ",1,L1", "L1,0,1"])
def test_a_mistyped_first_cut_is_not_taken_for_the_header(run, data, first):
    (data / "source_annotations" / "001.txt").write_text(f"start,end,level\n{first}\n2,3,L2")
    add_source(data, "001.mp4")
    assert "001.txt, line 2" in run("prepare").err


def test_a_corrupt_or_short_source_fails_its_own_tasks_alone(run, data):
    add_source(data, "001.mp4").write_bytes(b"<html>")
    write_video(data / "source_videos" / "002.mp4", frames=32)
    result = run("prepare")
    assert (result.status, result.json["new"]) == (1, [NAMES[1]])
    assert "right video" in result.json["failed"][NAMES[7]]
    assert [path.stem for path in (data / "video_clips").iterdir()] == [NAMES[1]]


def test_a_first_frame_of_ones_own_is_kept(run, data):
    (photo := data / "first_frames" / f"{FIRST}.jpg").parent.mkdir()
    photo.write_bytes(b"mine")
    add_source(data, "001.mp4")
    run("prepare")
    assert photo.read_bytes() == b"mine"


def test_check_lists_every_problem_at_once(run, data):
    checklists = sorted((data / "checklists").iterdir())
    checklists[0].write_text('{"items": [')
    edit_json(checklists[1], lambda d: d["items"][0].update(importance="vital"))
    edit_json(checklists[2], lambda d: d["items"][1].update(qa_id="Q01"))
    (data / "first_frames").mkdir()
    (data / "first_frames" / f"{NAMES[7]}.jpg").write_text("no picture")
    result = run("check")
    assert result.status == 2
    named = [*(path.name for path in checklists[:3]), f"{NAMES[7]}.jpg"]
    assert all(n in problem for n, problem in zip(named, result.json["problems"], strict=True))


def test_check_knows_the_whole_benchmark_by_its_tasks_and_items(cli, tmp_path):
    names = [f"{n + 1:03}_L{1 if n < 101 else 2}_{n % 81:03}_physics" for n in range(204)]
    sizes = [12] + [13] * 100 + [19] * 63 + [18] * 40
    write_benchmark(tmp_path, names, lambda number: (ITEMS * 3)[: sizes[number]])
    result = cli("data", "check", "--data", tmp_path)
    assert result.status == 0
    assert "The whole benchmark: 204 tasks with 3,229 items" in result.out
    edit_json(tmp_path / "checklists" / f"{names[0]}_qa.json", lambda d: d["items"].pop())
    assert cli("data", "check", "--data", tmp_path, "--json").json["whole_benchmark"] is False


def test_the_official_list_of_sources(cli, official):
    result = cli("data", "sources", "--data", official, "--json")
    assert [source["file"][-7:-4] for source in result.json["missing"]] == ["001", "002", "013"]
