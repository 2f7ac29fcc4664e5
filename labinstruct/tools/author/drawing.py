"""Draw a picture with an images endpoint or a diffusers pipeline. Each picture is cached."""

import io
from pathlib import Path

from PIL import Image

from labinstruct.extras import require_extra
from labinstruct.files import digest, write_bytes
from labinstruct.llm.chat import ChatError
from labinstruct.llm.images import ImageClient
from labinstruct.llm.meter import Meter
from labinstruct.tools.author.settings import Endpoint
from labinstruct.tools.author.writer import DraftFailed
from labinstruct.video.pictures import DECODING_ERRORS, jpeg_of


class Painter:
    def __init__(self, settings: Endpoint, out: Path, meter: Meter) -> None:
        assert settings.image
        self._image = image = settings.image
        self._meter = meter
        self._cache = settings.cache_folder(out) / "pictures-v1"
        if image.base_url:
            self._client = ImageClient(
                image.model, image.base_url, settings.timeout, settings.retries, image.key_variable
            )
            self._client.meter = meter
            self._prepare, self._draw = self._client.check, self._request
        else:
            require_extra("train", "A diffusers pipeline")
            from labinstruct.tools.author.text_to_image import TextToImage

            pipeline = TextToImage(image, meter)
            self._prepare, self._draw = pipeline.load, pipeline.draw

    def prepare(self) -> None:
        """Reach the endpoint or load the weights, so that a mistake is found before any request."""
        self._prepare()

    def draw(self, prompt: str, seed: int) -> bytes:
        """Return a JPEG file. An endpoint takes no seed, so there it only separates attempts."""
        keys = {"model", "width", "height", "steps", "guidance"}
        cached = self._cache / digest(self._image.model_dump_json(include=keys), prompt, str(seed))
        if cached.exists():
            return cached.read_bytes()
        jpeg = jpeg_of(self._draw(prompt, seed).convert("RGB"))
        with self._meter.saving(cached):
            write_bytes(cached, jpeg)
        return jpeg

    def _request(self, prompt: str, seed: int) -> Image.Image:
        try:
            file = self._client.draw(prompt, f"{self._image.width}x{self._image.height}")
        except ChatError as error:
            raise DraftFailed(str(error)) from None
        try:
            return Image.open(io.BytesIO(file)).convert("RGB")
        except (*DECODING_ERRORS, Image.DecompressionBombError):
            raise DraftFailed("the image model sent a file that is not a picture") from None
