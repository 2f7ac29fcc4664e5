"""Read a photo as people see it."""

from pathlib import Path

from PIL import Image, ImageOps

from labinstruct.errors import InputError


def read_photo(path: Path, at_least: int | None = None) -> Image.Image:
    """Upright and in RGB, on white where it is transparent.

    With `at_least`, a JPEG may come as small as that many pixels a side, which is much quicker.
    """
    try:
        with Image.open(path) as image:
            if at_least:
                image.draft("RGB", (at_least, at_least))
            upright = ImageOps.exif_transpose(image).convert("RGBA")
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, upright).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable picture ({error}).") from None
