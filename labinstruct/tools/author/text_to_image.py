"""Run a diffusers text-to-image pipeline. No other module of `author` imports torch."""

import inspect
import threading
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from labinstruct.errors import InputError
from labinstruct.llm.meter import Meter
from labinstruct.tools.author.settings import ImageSettings


class TextToImage:
    def __init__(self, settings: ImageSettings, meter: Meter) -> None:
        self._settings, self._meter = settings, meter
        options = {
            "width": settings.width,
            "height": settings.height,
            "num_inference_steps": settings.steps,
            "guidance_scale": settings.guidance,
        }
        self._options = {name: value for name, value in options.items() if value is not None}
        self._pipeline: Any = None
        self._lock = threading.RLock()  # a pipeline's scheduler holds the state of one picture

    def load(self) -> None:
        with self._lock:
            if self._pipeline is None:
                self._pipeline = self._loaded()

    def draw(self, prompt: str, seed: int) -> Image.Image:
        with self._lock:
            self._meter.raise_if_stopped()
            self.load()
            generator = torch.Generator().manual_seed(seed)
            try:
                output = self._pipeline(prompt=prompt, generator=generator, **self._options)
            except (ValueError, torch.OutOfMemoryError) as error:
                raise InputError(
                    f"{self._settings.model} cannot draw with these settings: {error} "
                    "Change --image.width, --image.height or --image.device."
                ) from None
        picture: Image.Image = output.images[0]
        return picture

    def _loaded(self) -> Any:
        model = self._settings.model
        device = self._settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        try:
            pipeline = DiffusionPipeline.from_pretrained(model, dtype=dtype, use_safetensors=True)
            pipeline.to(device)
        except (OSError, ValueError, RuntimeError, AssertionError) as error:
            raise InputError(
                f"--image.model is {model}, which diffusers cannot load on {device}: {error}\n"
                "For a model at an endpoint, pass --image.base-url too."
            ) from None
        takes = inspect.signature(pipeline.__call__).parameters.keys()
        if "num_frames" in takes or not {"prompt", "width", "height"} <= takes:
            raise InputError(
                f"--image.model is {model}, a {type(pipeline).__name__}. "
                "Choose a text-to-image pipeline."
            )
        if unknown := self._options.keys() - takes:
            raise InputError(f"{model} does not take {min(unknown)}. Leave out its --image flag.")
        pipeline.set_progress_bar_config(disable=True)
        return pipeline
