"""A client for OpenAI-compatible images endpoints, with the chat client's retries and errors."""

import base64
from typing import Any

from labinstruct.errors import InputError
from labinstruct.llm.chat import ChatClient, ChatError
from labinstruct.llm.replies import as_text
from labinstruct.llm.usage import Usage

ONE_IMAGE = Usage(images=1)


class ImageClient(ChatClient):
    NAME = "The image model"

    def __init__(
        self, model: str, base_url: str, timeout: float, retries: int, key_variable: str
    ) -> None:
        super().__init__(model, base_url, timeout, retries, key_variable, no_json_request=True)
        # Some servers send a link without this option, and OpenAI's models reject it.
        self._as_data: dict[str, Any] = {"response_format": "b64_json"}

    def draw(self, prompt: str, size: str) -> bytes:
        """Return the picture's file, or raise ChatError."""
        body = self._with_retries(lambda: self._generate(prompt, size))
        match body:
            case {"data": [{"b64_json": str(data)}, *_]} if data:
                try:
                    return base64.b64decode(data)
                except ValueError:
                    raise ChatError("the picture in the reply is not valid base64") from None
            case {"data": [{"url": str()}, *_]}:
                raise InputError(
                    f"{self._base_url} sends links instead of pictures. Use an endpoint that "
                    "supports the response format b64_json."
                )
        raise ChatError(f"the reply holds no picture: {self._quote(as_text(body))}")

    def _generate(self, prompt: str, size: str) -> Any:
        options, generate = self._as_data, self._client.images.with_raw_response.generate
        body, error = self._send(
            lambda: generate(model=self._model, prompt=prompt, size=size, **options),
            ONE_IMAGE,
            used=lambda _: None,
        )
        if not error:
            return body
        if options and error.rejects_json_request:
            self._as_data = {}
            return self._generate(prompt, size)
        raise self._classify(error)
