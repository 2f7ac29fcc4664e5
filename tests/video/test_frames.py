"""Our frames against the ffmpeg program's."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from labinstruct.video.clip import Clip
from labinstruct.video.sampling import as_video, sample
from tests.support.data import frame_number, numbered_frames, write_video
from tests.support.ffmpeg import ffmpeg, needs_ffmpeg

H264 = ["-c:v", "libx264", "-preset", "veryfast", "-pix_fmt", "yuv420p"]
SILENCE = ["-f", "lavfi", "-t", "4", "-i", "anullsrc"]
RATES_AND_COUNTS = [(16, 65), (24, 97), (24, 124), (25, 63), (3, 7)]
RATES_AND_COUNTS += [("30000/1001", 121), ("24000/1001", 99)]


def encode(path, rate, count, options):
    raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "96x64", "-r", rate, "-i", "-"]
    ffmpeg(*raw, *options, path, stdin=numbered_frames(count).tobytes())
    return path


def pictures(folder):
    return [Image.open(path) for path in sorted(folder.glob("*.jpg"))]


def official_frames(video, rate=4):
    folder = video.parent / "ffmpeg"
    folder.mkdir()
    ffmpeg("-i", video, "-vf", f"fps={rate}", "-q:v", 3, folder / "%04d.jpg")
    return pictures(folder)


@pytest.fixture
def assert_as_ffmpeg(cli, tmp_path):
    def check(video, rate=4):
        assert cli("frames", video, "--out", tmp_path / "ours").status == 0
        ours, theirs = pictures(tmp_path / "ours"), official_frames(video, rate)
        assert list(map(frame_number, ours)) == list(map(frame_number, theirs))
        for mine, reference in zip(ours, theirs, strict=True):
            assert mine.size == reference.size
            assert np.abs(np.asarray(mine, float) - np.asarray(reference)).mean() < 2

    return check


@needs_ffmpeg
@pytest.mark.parametrize(
    ("container", "rate", "count"),
    [
        # MOV keeps time as MP4 does, and WebM in whole milliseconds as Matroska does.
        *((container, *case) for container in ("mp4", "mkv") for case in RATES_AND_COUNTS),
        ("mov", "30000/1001", 121),
        ("webm", "24000/1001", 99),
    ],
)
def test_constant_rates(assert_as_ffmpeg, tmp_path, container, rate, count):
    vp9 = ["-c:v", "libvpx-vp9", "-deadline", "realtime", "-pix_fmt", "yuv420p"]
    options = vp9 if container == "webm" else H264
    assert_as_ffmpeg(encode(tmp_path / f"v.{container}", rate, count, options))


@needs_ffmpeg
@pytest.mark.parametrize("container", ["mp4", "mkv"])
@pytest.mark.parametrize(
    "options",
    [
        ["-vf", "select='lt(n,20)+not(mod(n,7))+gt(n,70)'", "-vsync", "vfr"],
        ["-vf", "select='lt(n,10)+gt(n,60)'", "-vsync", "vfr"],
        ["-output_ts_offset", "1.37"],
        [*SILENCE, "-vf", "setpts=PTS+0.6/TB", "-vsync", "vfr", "-c:a", "aac"],
        [*SILENCE, "-c:a", "aac"],
    ],
    ids=["variable", "gap", "late start", "later than its sound", "shorter than its sound"],
)
def test_irregular_timing(assert_as_ffmpeg, tmp_path, container, options):
    assert_as_ffmpeg(encode(tmp_path / f"v.{container}", 30, 95, [*options, *H264]))


@needs_ffmpeg
def test_a_file_trimmed_without_encoding(assert_as_ffmpeg, tmp_path):
    whole = encode(tmp_path / "whole.mp4", 24, 97, H264)
    ffmpeg("-ss", 1.3, "-i", whole, "-c", "copy", tmp_path / "v.mp4")
    assert_as_ffmpeg(tmp_path / "v.mp4")


@needs_ffmpeg
@pytest.mark.parametrize(
    "matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (-1, 0, 0, 1), (0, 1, 1, 0)]
)
def test_rotated_and_mirrored_files(assert_as_ffmpeg, tmp_path, matrix):
    video = encode(tmp_path / "v.mp4", 24, 30, H264)
    content = bytearray(video.read_bytes())
    start = content.rindex(b"tkhd") + 44
    for offset, value in zip((0, 4, 12, 16), matrix, strict=True):
        content[start + offset : start + offset + 4] = (value << 16).to_bytes(4, signed=True)
    video.write_bytes(content)
    assert_as_ffmpeg(video)
    assert pictures(tmp_path / "ours")[0].size == ((96, 64) if matrix[0] else (64, 96))


@needs_ffmpeg
def test_a_long_video_gives_128_frames(assert_as_ffmpeg, tmp_path):
    assert_as_ffmpeg(encode(tmp_path / "v.mp4", 10, 400, H264), rate=3.2)
    assert len(pictures(tmp_path / "ours")) == 128


@needs_ffmpeg
@pytest.mark.parametrize(("rate", "count"), [(16, 193), (24, 289), (30000 / 1001, 100), (4, 5)])
def test_frames_in_memory(tmp_path, rate, count):
    theirs = official_frames(encode(tmp_path / "v.mp4", rate, count, H264))
    ours = sample(Clip.of(numbered_frames(count), rate)).images()
    assert list(map(frame_number, ours)) == list(map(frame_number, theirs))


@needs_ffmpeg
@pytest.mark.parametrize(
    ("rate", "options"),
    [(16, []), (24, []), ("30000/1001", []), (30, ["-vf", "select='lt(n,10)+gt(n,60)'"])],
)
def test_a_decord_reader(tmp_path, rate, options):
    decord = pytest.importorskip("decord")
    video = encode(tmp_path / "v.mp4", rate, 97, [*options, "-vsync", "vfr", *H264])
    ours = sample(as_video(decord.VideoReader(str(video)), None)).images()
    assert list(map(frame_number, ours)) == list(map(frame_number, official_frames(video)))


@needs_ffmpeg
@pytest.mark.parametrize(("name", "flags"), [("v.mp4", ["-movflags", "faststart"]), ("v.mkv", [])])
def test_a_half_copied_file_is_refused(cli, tmp_path, name, flags):
    video = encode(tmp_path / name, 24, 480, [*H264, *flags])
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    result = cli("frames", video, "--out", tmp_path / "out")
    assert result.status == 2
    assert f"{name} cannot be read" in result.err


def test_the_picks_are_not_every_nth_frame_from_zero():
    assert [frame_number(i) for i in sample(Clip(numbered_frames(17), 16)).images()] == [
        1,
        5,
        9,
        13,
    ]


def test_odd_and_tiny_sizes_are_encoded():
    assert sample(Clip(numbered_frames(4, 65, 97), 4)).images()[0].size == (98, 66)
    assert sample(Clip(numbered_frames(4, 16, 32), 4)).images()[0].size == (128, 64)


@pytest.mark.parametrize("content", [None, b"", b"not a video"])
def test_a_missing_or_corrupt_video_is_named(cli, tmp_path, content):
    if content is not None:
        (tmp_path / "v.mp4").write_bytes(content)
    result = cli("frames", tmp_path / "v.mp4", "--out", tmp_path / "out")
    assert result.status == 2
    assert "v.mp4" in result.err


def test_two_videos_frames_are_never_mixed(cli, tmp_path):
    long, short = write_video(tmp_path / "a.mp4", 32), write_video(tmp_path / "b.mp4", 16)
    statuses = [cli("frames", v, "--out", tmp_path / "out").status for v in (long, long, short)]
    assert statuses == [0, 0, 2]
    assert len(pictures(tmp_path / "out")) == 8


def test_the_same_pixels_give_the_same_bytes_whatever_lies_in_memory():
    """glibc fills new memory with the complement of MALLOC_PERTURB_."""
    script = (
        "import sys, numpy; from labinstruct.video.clip import Clip;"
        "pixels = numpy.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), 'uint8');"
        "sys.stdout.buffer.write(Clip(pixels, 8).to_mp4())"
    )
    encoded = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"MALLOC_PERTURB_": filling}
        )
        for filling in ("1", "64", "255")
    }
    assert len(encoded) == 1
