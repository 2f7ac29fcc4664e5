"""Draw a smoke run's videos in one picture, with a row of frames each, to show their quality."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from labinstruct.files import staged
from labinstruct.video.sampling import sample

ROLLOUTS_SHOWN = 8
FRAMES = 6
FRAME_WIDTH = 320
LABEL_HEIGHT = 28


def write_contact_sheet(file: Path, folder: Path) -> None:
    """The frames are among those that a judge sees."""
    rows = [_row(label, video) for label, video in _videos_by_label(folder).items()]
    with staged(file) as stage:
        Image.fromarray(np.concatenate(list(map(np.asarray, rows)))).save(stage, "PNG")


def _videos_by_label(folder: Path) -> dict[str, Path]:
    shown = {
        f"{title}: {video.parent.name}": video
        for table, title in (("eval", "Evaluation"), ("final_eval", "Final evaluation"))
        for video in folder.glob(f"{table}/**/*.mp4")
    }
    # Show every group's first video before any group's second.
    rollouts = sorted(folder.glob("rollouts/**/*.mp4"), key=lambda video: (video.name, video))
    for video in sorted(rollouts[:ROLLOUTS_SHOWN]):
        shown[f"Rollout {video.stem} of {video.parents[1].name}: {video.parent.name}"] = video
    return shown


def _row(label: str, video: Path) -> Image.Image:
    frames = sample(video).images()
    width, height = frames[0].size
    size = (FRAME_WIDTH, max(1, round(height * FRAME_WIDTH / width)))
    row = Image.new("RGB", (FRAMES * FRAME_WIDTH, LABEL_HEIGHT + size[1]), "white")
    font = ImageFont.load_default(size=16)
    ImageDraw.Draw(row).text((4, 6), f"{label}, {width} x {height}", "black", font)
    for column, time in enumerate(np.linspace(0, len(frames) - 1, FRAMES).round().astype(int)):
        row.paste(frames[time].resize(size), (column * FRAME_WIDTH, LABEL_HEIGHT))
    return row
