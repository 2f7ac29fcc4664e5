"""A cut, a judge's frames and a photo show what a player or a viewer shows."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from labinstruct import InputError
from labinstruct.data.folder import PICTURE_SUFFIXES
from labinstruct.data.sources import VIDEO_SUFFIXES
from labinstruct.video.cutting import cut_clip, duration, first_frame, picture_at
from labinstruct.video.decoding import VideoError
from labinstruct.video.pictures import read_photo
from labinstruct.video.sampling import sample
from tests.support.data import frame_number, numbered_frames, scene
from tests.support.ffmpeg import ffmpeg, needs_ffmpeg

pytestmark = needs_ffmpeg

H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -sc_threshold 0"
CODECS = {
    "h264": H264,
    "h264, open GOP": f"{H264} -x264-params open-gop=1",
    "h264, interlaced": f"{H264} -flags +ildct+ilme -top 1",
    "hevc": "-c:v libx265 -preset ultrafast -pix_fmt yuv420p -x265-params log-level=none",
    "av1": "-c:v libaom-av1 -cpu-used 8 -usage realtime -pix_fmt yuv420p",
    "vp8": "-c:v libvpx -deadline realtime",
    "vp9": "-c:v libvpx-vp9 -deadline realtime -pix_fmt yuv420p",
    "mpeg2": "-c:v mpeg2video -q:v 2 -bf 2 -sc_threshold 1000000000",
    "mpeg4": "-c:v mpeg4 -q:v 2 -bf 2 -sc_threshold 1000000000",
    "mjpeg": "-c:v mjpeg -q:v 2",
    "prores": "-c:v prores",
    "sorenson": "-c:v flv -q:v 2",
    "wmv": "-c:v wmv2 -q:v 2",
    "raw": "-c:v rawvideo -pix_fmt bgr24",
    "raw, palette": "-c:v rawvideo -pix_fmt pal8",
}
CODECS_BY_SUFFIX = {
    ".mp4": ["h264", "h264, open GOP", "hevc", "av1", "vp9", "mpeg4"],
    ".m4v": ["h264"],
    ".3gp": ["h264"],
    ".mov": ["h264", "hevc", "prores", "mjpeg"],
    ".mkv": ["h264", "hevc", "av1", "vp9"],
    ".webm": ["vp9", "vp8", "av1"],
    ".flv": ["h264", "sorenson"],
    ".avi": ["h264", "mpeg4", "mjpeg", "raw", "raw, palette"],
    ".ts": ["h264", "hevc", "mpeg2"],
    ".mts": ["h264", "h264, interlaced"],
    ".m2ts": ["h264"],
    ".mpg": ["mpeg2"],
    ".mpeg": ["mpeg2"],
    ".mxf": ["mpeg2"],
    ".wmv": ["wmv"],
}
COLOURS = [(200, 60, 30), (70, 170, 80), (128, 128, 128), (255, 255, 255), (40, 40, 40), (0, 0, 0)]
BARS = np.array([COLOURS], np.uint8).repeat(64, axis=0).repeat(16, axis=1)
SILENCE = "-f lavfi -t 8 -i anullsrc"


def encode(path, frames, options=H264, rate=25):
    size = f"{frames.shape[2]}x{frames.shape[1]}"
    raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", rate, "-i", "-"]
    ffmpeg(*raw, *options.split(), path, stdin=frames.tobytes())
    return path


def cut(source, start, end):
    (clip := source.with_name("clip.mp4")).write_bytes(cut_clip(source, start, end))
    return clip


def numbers_in(clip):
    with av.open(str(clip)) as container:
        return [frame_number(frame.to_image()) for frame in container.decode(video=0)]


def photo_of(clip):
    return Image.open(io.BytesIO(first_frame(clip)))


def colour_error(picture):
    return np.abs(np.asarray(picture, int)[30, 8::16] - COLOURS).max()


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        pytest.param(suffix, codec, marks=[pytest.mark.thorough] if index else [])
        for suffix in VIDEO_SUFFIXES
        for index, codec in enumerate(CODECS_BY_SUFFIX[suffix])
    ],
)
def test_a_cut_holds_the_frames_of_its_times(tmp_path, suffix, codec):
    source = encode(tmp_path / f"v{suffix}", numbered_frames(125), f"{CODECS[codec]} -g 50")
    for first, stop in ((0, 5), (10, 110), (49, 53), (50, 53), (120, 125)):
        clip = cut(source, first / 25, stop / 25)
        assert numbers_in(clip) == list(range(first, stop))
        assert frame_number(photo_of(clip)) == first
    assert frame_number(picture_at(source, 0.4)) == 10


def test_a_still_of_a_screen_recording_lasts_as_long_in_the_cut(tmp_path):
    stills = f"{H264} -vf select=not(mod(n\\,50)) -fps_mode vfr"
    clip = cut(encode(tmp_path / "v.mp4", numbered_frames(151), stills), 1, 5)
    assert list(map(frame_number, sample(clip).images())) == [0] * 4 + [50] * 8 + [100] * 4


@pytest.mark.parametrize("options", ["-bf 0", "-x264-params b-adapt=0", "-c:v mpeg4 -bf 2"])
def test_a_variable_rate_ends_where_its_last_frame_does(tmp_path, options):
    thinned = f"{H264} -vf select=lt(n\\,30)+not(mod(n\\,9)) -fps_mode vfr {options}"
    video = encode(tmp_path / "v.mp4", numbered_frames(120), thinned, rate=30)
    assert len(sample(video).jpegs) == 16
    assert numbers_in(cut(video, 0, duration(video)))[-1] == 117


@pytest.mark.parametrize(
    ("suffix", "options", "size"),
    [
        (".mp4", "-vf setsar=4/3", (128, 72)),
        (".mkv", "-aspect 16:9", (128, 72)),
        (".ts", "-vf setsar=3/4", (72, 72)),
        (".mp4", "-vf setsar=1280/1281:max=2000", (96, 72)),
    ],
)
def test_pixels_that_are_not_square(tmp_path, suffix, options, size):
    source = encode(tmp_path / f"v{suffix}", numbered_frames(25, 72, 96), f"{H264} {options}")
    clip = cut(source, 0, 1)
    assert {photo_of(clip).size, sample(clip).size, sample(source).size} == {size}


def test_wide_pixels_are_stretched_before_the_picture_is_turned(tmp_path):
    wide = encode(tmp_path / "v.mp4", numbered_frames(25, 72, 96), f"{H264} -vf setsar=4/3")
    content = bytearray(wide.read_bytes())
    start = content.rindex(b"tkhd") + 44
    content[start : start + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    wide.write_bytes(content)
    assert photo_of(cut(wide, 0, 1)).size == (72, 128)


@pytest.mark.parametrize(
    ("transfer", "primaries", "matrix", "range_", "tolerance"),
    [
        ("bt709", "bt709", "bt709", "tv", 4),
        ("bt709", "bt709", "bt709", "pc", 4),
        # Untouched, HLG's white is 191. Its contrast depends on the screen, so colours vary more.
        pytest.param("arib-std-b67", "bt2020", "bt2020nc", "tv", 20, marks=pytest.mark.thorough),
        pytest.param("smpte2084", "bt2020", "bt2020nc", "tv", 8, marks=pytest.mark.thorough),
    ],
)
def test_a_cut_has_the_colours_of_its_scene(
    tmp_path, transfer, primaries, matrix, range_, tolerance
):
    options = (
        f"-vf format=gbrp,zscale=tin=bt709:pin=bt709:min=gbr:rin=full:npl=203:t={transfer}:"
        f"p={primaries}:m={matrix}:r={range_},format=yuv420p10le -c:v libx264 -color_trc {transfer}"
        f" -color_primaries {primaries} -colorspace {matrix} -color_range {range_}"
    )
    clip = cut(encode(tmp_path / "v.mov", np.stack([BARS] * 10), options), 0, 0.4)
    assert colour_error(photo_of(clip)) <= tolerance
    assert colour_error(sample(clip).images()[0]) <= tolerance
    with av.open(str(clip)) as container:
        frame = next(container.decode(video=0))
    assert (frame.color_trc, frame.color_primaries, frame.colorspace) == (1, 1, 1)  # BT.709


def test_interlaced_footage_has_no_combs(tmp_path):
    fields = np.zeros((50, 64, 96, 3), np.uint8)
    for number, field in enumerate(fields):  # a bar that moves by its own width in each field
        field[:, number % 8 * 12 :][:, :12] = 255
    options = f"{CODECS['h264, interlaced']} -vf tinterlace=interleave_top"
    clip = cut(encode(tmp_path / "v.mts", fields, options, rate=50), 0.4, 0.8)
    rows = np.asarray(photo_of(clip).convert("L"), float)[:24]
    assert np.abs(np.diff(rows, axis=0)).mean() < 10


def test_the_default_track_is_read_and_not_the_cover(tmp_path):
    scene(0).save(tmp_path / "cover.png")
    inputs = ["-i", tmp_path / "cover.png", "-i", encode(tmp_path / "v.mp4", numbered_frames(100))]
    tracks = ["-map", 0, "-map", 1, "-c", "copy", "-disposition:0", 0, "-disposition:1", "default"]
    ffmpeg(*inputs, *tracks, video := tmp_path / "v.mkv")
    assert sample(video).jpegs == sample(tmp_path / "v.mp4").jpegs
    assert numbers_in(cut(video, 1, 2)) == list(range(25, 50))


def test_a_recording_that_changes_its_size(tmp_path):
    frames = numbered_frames(50)
    first = encode(tmp_path / "a.ts", frames[:25], f"{H264} -bf 0")
    smaller = f"{H264} -bf 0 -s 48x32 -output_ts_offset 1"
    second = encode(tmp_path / "b.ts", frames[25:], smaller)
    (video := tmp_path / "v.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert numbers_in(cut(video, 0, 2)) == list(range(50))


def test_joined_files_are_not_judged_by_their_first_part(tmp_path):
    video = encode(tmp_path / "v.ts", numbered_frames(50))
    video.write_bytes(video.read_bytes() * 2)
    with pytest.raises(VideoError, match="jumps back"):
        sample(video)


@pytest.mark.parametrize("suffix", [".mkv", ".flv"])
def test_a_half_copied_file_with_sound_is_refused(tmp_path, suffix):
    options = f"{SILENCE} {H264} -c:a aac"
    video = encode(tmp_path / f"v{suffix}", numbered_frames(200), options)
    assert len(sample(video).jpegs) == 32
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    with pytest.raises(VideoError, match="cannot be read"):
        sample(video)
    with pytest.raises(VideoError, match="cannot be read"):
        cut(video, 1, 7.9)


def test_a_cut_beyond_the_end_of_a_file_that_states_no_length(tmp_path):
    video = encode(tmp_path / "v.webm", numbered_frames(50), f"{CODECS['vp8']} -live 1")
    assert duration(video) == pytest.approx(2)
    with pytest.raises(VideoError, match="right video"):
        cut(video, 1, 5)


@pytest.mark.parametrize("suffix", PICTURE_SUFFIXES)
def test_every_kind_of_photo_is_read_upright(tmp_path, suffix):
    exif, stored = Image.Exif(), Image.fromarray(BARS)
    if suffix != ".bmp":  # it has no orientation
        exif[0x0112], stored = 6, stored.transpose(Image.Transpose.ROTATE_90)
    lossy = {} if suffix.startswith(".tif") else {"quality": 95}
    stored.save(path := tmp_path / f"p{suffix}", exif=exif.tobytes(), **lossy)
    assert colour_error(read_photo(path)) <= 4
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="not a readable picture"):
        read_photo(path)


@pytest.mark.parametrize(("name", "dtype"), [("p.png", "<u2"), ("p.tif", "<u2"), ("p.tif", ">u2")])
def test_a_16_bit_grey_ramp(tmp_path, name, dtype):
    Image.fromarray((np.arange(256) * 257).astype(dtype)[None]).save(tmp_path / name)
    assert np.asarray(read_photo(tmp_path / name))[0, :, 0].tolist() == list(range(256))


def test_values_without_a_fixed_white_are_refused(tmp_path):
    Image.new("F", (8, 8), 0.5).save(tmp_path / "p.tif")
    with pytest.raises(InputError, match="8 or 16 bits"):
        read_photo(tmp_path / "p.tif")


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("name", ["p.png", "p.jpg", "p.heic"])
def test_a_colour_profile_is_applied(tmp_path, name):
    exchanged = srgb_profile().replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ")
    stored = Image.fromarray(BARS[..., ::-1])
    stored.save(tmp_path / name, quality=95, icc_profile=exchanged.replace(b"....", b"bXYZ"))
    assert colour_error(read_photo(tmp_path / name)) <= 4


@pytest.mark.parametrize("profile", [None, srgb_profile(), b"damaged"], ids=["no", "sRGB", "bad"])
def test_an_ordinary_photo_keeps_its_values(tmp_path, profile):
    scene(0).save(tmp_path / "p.png", icc_profile=profile)
    assert read_photo(tmp_path / "p.png").tobytes() == scene(0).tobytes()


def test_a_png_with_linear_values(tmp_path):
    (chunks := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", 100_000))
    Image.new("L", (8, 8), 56).save(tmp_path / "p.png", pnginfo=chunks)
    assert read_photo(tmp_path / "p.png").getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "RGB", "I;16"])
def test_transparent_areas_are_white(tmp_path, mode):
    keys = {"RGBA": {}, "LA": {}, "RGB": {"transparency": (0, 0, 0)}}.get(mode, {"transparency": 0})
    Image.new(mode, (8, 8)).save(tmp_path / "p.png", icc_profile=srgb_profile(), **keys)
    assert read_photo(tmp_path / "p.png").getpixel((0, 0)) == (255, 255, 255)
