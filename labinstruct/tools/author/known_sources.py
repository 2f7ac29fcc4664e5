"""Recognise the test set's 18 sources from FineBio and ExpVid by name, without their files.

The names are those in the official release's video_sources.csv.
"""

import re
from pathlib import Path

# A trial's name is also part of those of its other views and its frames, as in P01_01_01_T3.mp4.
FINEBIO_TRIAL = re.compile(r"(?<![A-Z])P\d\d_\d\d_\d\d(?!\d)")
FINEBIO_TRIALS = (
    *("P01_01_01", "P02_01_02", "P03_01_02", "P05_01_02", "P07_01_01"),
    *("P08_01_01", "P08_02_01", "P11_01_02", "P14_02_02", "P20_01_01"),
    *("P20_02_01", "P22_01_03", "P22_02_03", "P28_01_01", "P28_02_02"),
)
# ExpVid has one video as level_1/2465/clip_12.mp4, level_2/video_segments/2465/clip_5.mp4 and
# level_3/2465_.mp4. These overlap, so all of them are left out.
EXPVID_PATH = re.compile(
    r"/(\d+)/clip_?\d+[^/]*$|/level_?3/(\d+)[^/]*$|/(\d+)_\.\w+$|/expvid_(\d+)$"
)
EXPVID_VIDEOS = ("2355", "2465", "3250")


def why_held_out(*names: Path | str) -> str:
    """Why a file, source or URL of one of these names must not be trained on. Otherwise empty."""
    for file in map(Path, names):
        for trial in FINEBIO_TRIAL.findall("/".join(file.parts[-2:]).upper()):
            if trial in FINEBIO_TRIALS:
                return f"FineBio's trial {trial} is a source of the test set."
        found = EXPVID_PATH.search(f"/{file.as_posix().lower()}")
        if found and (video := "".join(found.groups(""))) in EXPVID_VIDEOS:
            return f"ExpVid's video {video} is a source of the test set."
    return ""
