"""Read a photo as an image viewer shows it."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps
from pillow_heif import register_heif_opener

from labinstruct.errors import InputError

register_heif_opener()

SRGB_GAMMA = 2.2
# Pillow's and libheif's decoders report a damaged file with any of these.
DECODING_ERRORS = (OSError, EOFError, RuntimeError, SyntaxError, ValueError)


def read_photo(path: Path, at_least: int | None = None) -> Image.Image:
    """Read a photo upright and in 8-bit sRGB. Transparent areas become white.

    With `at_least`, a JPEG may be reduced to that many pixels on each side, which is much faster.
    """
    try:
        with Image.open(path) as image:
            if at_least:
                image.draft("RGB", (at_least, at_least))
            upright = _in_8_bits(ImageOps.exif_transpose(image))
            colours = _in_srgb(upright).convert("RGBA")
            if upright.has_transparency_data:
                colours.putalpha(upright.convert("RGBA").getchannel("A"))
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, colours).convert("RGB")
    except (*DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable picture ({error}). Replace it.") from None


def jpeg_of(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow reduces 16-bit colour by itself, but would cut off deep grey values at 255."""
    if image.mode in ("I", "F"):
        raise ValueError("its values have no fixed white; save it with 8 or 16 bits per channel")
    if not image.mode.startswith("I;16"):
        return image
    values = np.asarray(image)
    grey = Image.fromarray(np.rint(values / 257).astype(np.uint8))
    grey.info = dict(image.info)
    if (transparent := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def _in_srgb(image: Image.Image) -> Image.Image:
    colours = image.convert({"LA": "L", "1": "L", "P": "RGBA", "PA": "RGBA"}.get(image.mode))
    if profile := image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a damaged profile too
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                colours, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            return converted or colours
    elif (gamma := image.info.get("gamma")) and "srgb" not in image.info:  # a PNG's own curve
        return colours.convert("RGB").point(lambda v: 255 * (v / 255) ** (1 / gamma / SRGB_GAMMA))
    return colours
