"""Detect a truncated or corrupt download."""

import tempfile
from pathlib import Path

from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import sample


def is_complete_mp4(content: bytes) -> bool:
    return content[4:8] == b"ftyp" and _ends_with_a_box(content) and _decodes(content)


def _ends_with_a_box(content: bytes) -> bool:
    """An MP4 is a sequence of boxes with stated sizes. Decoders accept a truncated last box."""
    end = 0
    while end + 8 <= len(content):
        size = int.from_bytes(content[end : end + 4])
        if size == 0:  # the box extends to the end of the file
            return True
        end += max(8, int.from_bytes(content[end + 8 : end + 16]) if size == 1 else size)
    return end == len(content)


def _decodes(content: bytes) -> bool:
    """Decode the whole video, in the same way as for the judge."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "video.mp4")
        file.write_bytes(content)
        try:
            sample(file)
        except VideoError:
            return False
    return True
