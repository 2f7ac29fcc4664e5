"""CPU time to sample a video, over the ffmpeg program's.

python benchmarks/frame_sampling.py
"""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from inputs import FRAMES, write_video

from labinstruct.video.sampling import sample

REPEATS = 9


def cpu_seconds(work: Callable[[], object]) -> float:
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def ratio(video: Path) -> float:
    options = ["-vf", "fps=4", "-q:v", "3", video.with_name("%04d.jpg")]
    command = ["ffmpeg", "-v", "error", "-y", "-i", video, *options]
    ours = cpu_seconds(lambda: sample(video))
    return ours / cpu_seconds(lambda: subprocess.run(command, check=True))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for level in FRAMES:
            video = write_video(Path(folder, "video.mp4"), level)
            print(f"{level}: {median(ratio(video) for _ in range(REPEATS)):.2f}")
