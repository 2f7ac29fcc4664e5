"""Draw several videos in one picture, with a row of frames each, to show their quality at once."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from labinstruct.files import staged
from labinstruct.video.sampling import sample

FRAMES = 6
FRAME_WIDTH = 320
LABEL_HEIGHT = 28


def write_contact_sheet(file: Path, videos: Mapping[str, Path]) -> None:
    """The keys of `videos` are the rows' labels. The frames are among those that a judge sees."""
    rows = [_row(label, video) for label, video in videos.items()]
    with staged(file) as stage:
        Image.fromarray(np.concatenate(list(map(np.asarray, rows)))).save(stage, "PNG")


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
