"""The size of video that the paper's runs gave a photo. Sizes are (width, height)."""

import math
from collections.abc import Callable

Size = tuple[int, int]
Canvas = Callable[[Size, int], Size]
"""From the photo's size, and the number of which the model's sides are multiples."""

PAPER_AREA = 832 * 480
COSMOS_SIZES = ((640, 640), (736, 544), (544, 736), (832, 480), (480, 832))
WAN_5B_SIZES = ((1280, 704), (704, 1280))
MINIMAX_MAX_RATIO = 4


def same_area(photo: Size, multiple: int) -> Size:
    """The photo's shape, at the area of 832 x 480."""
    scale = math.sqrt(PAPER_AREA / math.prod(photo)) / multiple
    # The margin keeps 832 x 480 itself from being rounded down.
    width, height = (max(1, int(side * scale + 1e-6)) * multiple for side in photo)
    return width, height


def ltx_canvas(photo: Size, multiple: int) -> Size:
    """832 wide, or 448 high if upright. The paper's first stage ran at half of that."""
    width, height = photo
    return _scaled(photo, 832 / width if width >= height else 448 / height, 2 * multiple)


def cosmos_canvas(photo: Size, multiple: int) -> Size:
    return min(COSMOS_SIZES, key=lambda size: abs(size[0] / size[1] - photo[0] / photo[1]))


def wan_5b_canvas(photo: Size, multiple: int) -> Size:
    """Its native size. The paper did not run this model."""
    wide, upright = WAN_5B_SIZES
    return wide if photo[0] >= photo[1] else upright


def minimax_canvas(photo: Size, multiple: int) -> Size:
    """A short side of 480."""
    width, height = (min(side, MINIMAX_MAX_RATIO * min(photo)) for side in photo)
    return _scaled((width, height), 480 / min(photo), multiple)


def _scaled(size: Size, scale: float, multiple: int) -> Size:
    width, height = (max(1, round(side * scale / multiple)) * multiple for side in size)
    return width, height
