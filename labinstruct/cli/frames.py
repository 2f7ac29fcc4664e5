from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.files import locked, write_bytes
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import sample


def run(video: Path, /, out: Path) -> int:
    """Write the frames of a video that a judge would see.

    Args:
        video: A video file, such as an mp4, mov, mkv or webm file.
        out: Output folder for 0001.jpg, 0002.jpg and so on.
    """
    try:
        frames = sample(video)
    except VideoError as error:
        raise InputError(f"{error}.") from None
    images = {out / f"{number:04}.jpg": jpeg for number, jpeg in enumerate(frames.jpegs, 1)}
    with locked(out):
        if any(images.get(path) != path.read_bytes() for path in out.glob("*.jpg")):
            raise InputError(f"{out} already holds other images. Choose another --out.")
        for path, jpeg in images.items():
            write_bytes(path, jpeg)
    print(f"{len(images)} frames, {frames.fps:.3g} per second, are in {out}")
    return 0
