"""A video in memory, and the MP4 encoding that is used for every generated video."""

import io
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from labinstruct.errors import InputError

MAX_FPS = 1000
# Without cpu-independent, x264's AVX-512 code reads unset memory, and its output varies.
H264 = {"crf": "18", "preset": "veryfast", "x264-params": "cpu-independent=1"}
# H.264 stores colour at half resolution, which would blur the details of a smaller video.
MIN_ENCODED_SIDE = 64
# A VAE's output may lie a little outside 0..1. A video in -1..1 or 0..255 lies far outside.
FLOAT_TOLERANCE = 0.05


class BadFrames(InputError):
    """These frames are not a video."""


class NotFinite(BadFrames):
    """The frames have the right form, but the model that made them has diverged."""


@dataclass(frozen=True)
class Clip:
    pixels: NDArray[np.uint8]
    """RGB, [frames, height, width, 3]."""
    fps: float

    @classmethod
    def of(cls, frames: Any, fps: float | None) -> Self:
        """Convert an array, a tensor, or a list of frames (arrays, tensors or PIL images)."""
        if fps is None or not 0 < fps <= MAX_FPS:
            raise InputError(
                f"fps is {fps}, but the frames that a judge sees depend on it. "
                f"Pass the video's frame rate, above 0 and at most {MAX_FPS}."
            )
        if _is_tensor(frames) and frames.is_floating_point():
            return cls(_as_bytes_on_device(_channels_last(frames.detach())), float(fps))
        return cls(_as_bytes(_channels_last(_as_array(frames))), float(fps))

    def to_mp4(self) -> bytes:
        """Encode as H.264 at CRF 18. The same pixels always give the same bytes."""
        pixels = _encodable(self.pixels)
        file = io.BytesIO()
        with av.open(file, "w", format="mp4") as container:
            rate = Fraction(self.fps).limit_denominator(1001)
            stream = container.add_stream("libx264", rate, H264)
            stream.height, stream.width = pixels.shape[1:3]
            stream.pix_fmt = "yuv420p"
            stream.codec_context.thread_count = 1  # x264's output depends on its thread count
            for picture in pixels:
                frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return file.getvalue()


def _is_tensor(frames: Any) -> bool:
    """Scoring must not import torch."""
    return hasattr(frames, "detach")


def _as_array(frames: Any) -> NDArray[Any]:
    if isinstance(frames, Image.Image):
        return np.asarray(frames.convert("RGB"))
    if isinstance(frames, list | tuple):
        pictures = [_as_array(frame) for frame in frames]
        if len({picture.shape for picture in pictures}) != 1:
            raise BadFrames("A list of frames needs at least one frame, and all of one size.")
        return np.stack(pictures)
    if _is_tensor(frames):  # numpy has no bfloat16
        tensor = frames.detach().cpu()
        frames = tensor.float() if tensor.is_floating_point() else tensor
    return np.asarray(frames)


def _channels_last(video: Any) -> Any:
    """Take an array or a tensor, and return a view of it."""
    shape = tuple(video.shape)
    if len(shape) == 4 and all(shape):
        if shape[3] == 3:
            return video
        if (shape[0] == 3) != (shape[1] == 3):
            for axis in range(shape.index(3), 3):
                video = video.swapaxes(axis, axis + 1)
            return video
    raise BadFrames(
        f"A video of shape {shape} has no single colour axis. Pass [frames, height, "
        "width, 3], [frames, 3, height, width] or [3, frames, height, width]."
    )


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    _require_unit_range(array, is_float=array.dtype.kind == "f")
    return np.asarray(np.rint(array.clip(0, 1) * 255), np.uint8)


def _as_bytes_on_device(tensor: Any) -> NDArray[np.uint8]:
    """Round as `_as_bytes` does, but on the tensor's device, so that only bytes are copied."""
    _require_unit_range(tensor, is_float=True)
    pixels = tensor.float().clamp(0, 1).mul_(255).round_().byte()
    return np.asarray(pixels.contiguous().cpu())


def _require_unit_range(video: Any, is_float: bool) -> None:
    low, high = video.min().item(), video.max().item()
    if not np.isfinite([low, high]).all():
        raise NotFinite("A video has values that are not finite: NaN or infinity.")
    if not is_float or not -FLOAT_TOLERANCE <= low <= high <= 1 + FLOAT_TOLERANCE:
        raise BadFrames(
            f"A video has {video.dtype} values from {low:g} to {high:g}. Pass uint8, or floats "
            "from 0 to 1; for floats from -1 to 1, pass (video + 1) / 2."
        )


def _encodable(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Enlarge a tiny video by an integer factor, and pad to the even size that H.264 needs."""
    if (factor := -(-MIN_ENCODED_SIDE // min(pixels.shape[1:3]))) > 1:
        pixels = pixels.repeat(factor, axis=1).repeat(factor, axis=2)
    _, height, width, _ = pixels.shape
    padded = np.pad(pixels, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    return np.ascontiguousarray(padded)
