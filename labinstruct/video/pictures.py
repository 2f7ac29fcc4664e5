"""Read a photo as an image viewer shows it."""

from pathlib import Path

from PIL import Image, ImageOps

from labinstruct.errors import InputError


def read_photo(path: Path, at_least: int | None = None) -> Image.Image:
    """Read a photo upright and in RGB. Transparent areas become white.

    With `at_least`, a JPEG may be reduced to that many pixels on each side, which is much faster.
    """
    try:
        with Image.open(path) as image:
            if at_least:
                image.draft("RGB", (at_least, at_least))
            upright = ImageOps.exif_transpose(image).convert("RGBA")
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, upright).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable picture ({error}). Replace it.") from None
