"""Choose a video's width and height from its photo's shape."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import product
from pathlib import Path

from PIL import ExifTags, Image

from labinstruct.video.pictures import DECODING_ERRORS, read_photo

MAX_SIDE = 4096
PAPER_AREA = 832 * 480
MAX_ASPECT_RATIO = 4
# A size stands for a photo's shape if it keeps this share of the photo.
KEPT_BY_A_CHOSEN_SIZE, KEPT_BY_A_CANVAS = 0.95, 0.9
QUARTER_TURNS = range(5, 9)  # of EXIF's orientations

Size = tuple[int, int]
"""(width, height)"""
Canvas = Callable[[Size, int], Size]
"""Takes the photo's size and the model's `side_multiple`, and returns the video's size."""


def same_area(photo: Size, multiple: int) -> Size:
    """A canvas with the photo's aspect ratio and the area of 832 x 480."""
    scale = math.sqrt(PAPER_AREA / math.prod(photo)) / multiple
    # The margin keeps 832 x 480 itself from being rounded down.
    width, height = (max(1, int(side * scale + 1e-6)) * multiple for side in photo)
    return width, height


def short_side_480(photo: Size, multiple: int) -> Size:
    """A canvas with the photo's aspect ratio, up to 4:1, and a short side of 480."""
    width, height = (min(side, MAX_ASPECT_RATIO * min(photo)) for side in photo)
    return scaled((width, height), 480 / min(photo), multiple)


def scaled(size: Size, scale: float, multiple: int) -> Size:
    """Scale a size, and round each side to the nearest multiple."""
    width, height = (max(1, round(side * scale / multiple)) * multiple for side in size)
    return width, height


def kept_share(photo: Size, video: Size) -> float:
    """Return the share of a photo that is left after cropping it to a video's shape."""
    one, other = photo[0] * video[1], photo[1] * video[0]
    return min(one, other) / max(one, other)


def in_shape_of(photo: Size, size: Size, multiple: int, kept: float) -> Size:
    """Give `size` the photo's shape. It never gains pixels, so that no photo needs more memory."""
    for given in (size, size[::-1]):
        if kept_share(photo, given) >= kept:
            return given
    area = math.prod(size)
    scale = math.sqrt(area / math.prod(photo)) / multiple
    most = max(1, min(MAX_SIDE // multiple, area // multiple**2))
    widths, heights = (
        {min(max(1, whole(side * scale)), most) * multiple for whole in (math.floor, math.ceil)}
        for side in photo
    )
    fitting = (each for each in product(widths, heights) if math.prod(each) <= area)
    return max(fitting, key=lambda each: (kept_share(photo, each), each), default=size)


def photo_size(path: Path) -> Size:
    """Return the size of the upright photo. A plan asks this for thousands, many times each."""
    with suppress(OSError):
        found = path.stat()
        return _photo_size(path, (found.st_ino, found.st_size, found.st_ctime_ns))
    return read_photo(path).size  # it names what is wrong


@lru_cache(maxsize=2**16)
def _photo_size(path: Path, state_of_file: object) -> Size:
    with suppress(*DECODING_ERRORS, Image.DecompressionBombError), Image.open(path) as image:
        if image.format in ("JPEG", "MPO"):  # its header is enough
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
            return image.size[::-1] if is_turned else image.size
    return read_photo(path).size
