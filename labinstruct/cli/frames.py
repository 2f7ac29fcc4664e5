from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.files import write_bytes
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import sample


def run(video: Path, /, out: Path) -> int:
    """Write the frames of a video that a judge would see.

    Args:
        video: An mp4, mov, mkv or webm file.
        out: The folder for 0001.jpg, 0002.jpg and so on.
    """
    try:
        frames = sample(video)
    except VideoError as error:
        raise InputError(f"{error}.") from None
    pictures = {out / f"{number:04}.jpg": jpeg for number, jpeg in enumerate(frames.jpegs, 1)}
    if any(pictures.get(path) != path.read_bytes() for path in out.glob("*.jpg")):
        raise InputError(f"{out} already holds other pictures. Choose another --out.")
    for path, jpeg in pictures.items():
        write_bytes(path, jpeg)
    print(f"{len(pictures)} frames, {frames.fps:.3g} to a second, are in {out}")
    return 0
