"""Draw a picture with an images endpoint or a diffusers pipeline. Each picture is cached."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from labinstruct.extras import require_extra
from labinstruct.files import digest, write_bytes
from labinstruct.llm.chat import ChatError
from labinstruct.llm.images import ImageClient
from labinstruct.llm.meter import Meter
from labinstruct.tools.author.settings import Endpoint
from labinstruct.tools.author.writer import DraftFailed
from labinstruct.video.pictures import DECODING_ERRORS

if TYPE_CHECKING:
    from labinstruct.tools.author.text_to_image import TextToImage


class Painter:
    def __init__(self, settings: Endpoint, out: Path, meter: Meter) -> None:
        assert settings.image
        self._image = image = settings.image
        self._meter = meter
        self._cache = settings.cache_folder(out) / "pictures-v1"
        self._pipeline: TextToImage | None = None
        self._client: ImageClient | None = None
        if image.base_url:
            self._client = ImageClient(
                image.model, image.base_url, settings.timeout, settings.retries, image.key_variable
            )
            self._client.meter = meter
        else:
            require_extra("train", "A diffusers pipeline")
            from labinstruct.tools.author import text_to_image

            self._pipeline = text_to_image.TextToImage(image, meter)

    def prepare(self) -> None:
        """Reach the endpoint or load the weights, so that a mistake is found before any request."""
        if self._client:
            self._client.check()
        elif self._pipeline:
            self._pipeline.load()

    def draw(self, prompt: str, seed: int) -> bytes:
        """Return a JPEG file. An endpoint takes no seed, so there it only separates attempts."""
        keys = {"model", "width", "height", "steps", "guidance"}
        cached = self._cache / digest(self._image.model_dump_json(include=keys), prompt, str(seed))
        if cached.exists():
            return cached.read_bytes()
        picture = self._pipeline.draw(prompt, seed) if self._pipeline else self._request(prompt)
        jpeg = jpeg_of(picture.convert("RGB"))
        with self._meter.saving(cached):
            write_bytes(cached, jpeg)
        return jpeg

    def _request(self, prompt: str) -> Image.Image:
        assert self._client
        try:
            file = self._client.draw(prompt, f"{self._image.width}x{self._image.height}")
        except ChatError as error:
            raise DraftFailed(str(error)) from None
        try:
            return Image.open(io.BytesIO(file)).convert("RGB")
        except (*DECODING_ERRORS, Image.DecompressionBombError):
            raise DraftFailed("the image model sent a file that is not a picture") from None


def jpeg_of(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return file.getvalue()
