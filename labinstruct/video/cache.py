"""Keep what the leak guard computes from a picture or a clip in the user's cache."""

import random
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import platformdirs

from labinstruct.files import write_bytes
from labinstruct.liveness import note_progress
from labinstruct.progress import track

T = TypeVar("T")


def cached(name: str, compute: Callable[[], bytes]) -> bytes:
    file = platformdirs.user_cache_path("labinstruct") / name
    note_progress()
    with suppress(OSError, zlib.error):  # zlib's checksum reveals any damage
        return zlib.decompress(file.read_bytes())
    data = compute()
    with suppress(OSError):  # a cache that is read-only or full costs only time
        write_bytes(file, zlib.compress(data, level=1))
    return data


def read_all(read: Callable[[Path], T], files: Sequence[Path], description: str) -> list[T]:
    # All ranks of a run arrive here at once. Each goes in an order of its own, and so finds most
    # entries already written by the others. No lock is needed, since an entry appears whole.
    order = random.SystemRandom().sample(files, len(files))
    with ThreadPoolExecutor() as pool:
        found = dict(zip(order, track(pool.map(read, order), description, len(order)), strict=True))
    return [found[file] for file in files]
