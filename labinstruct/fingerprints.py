"""Know a file or a folder by all of its content.

A large file is read once. Its fingerprint is then kept in the user's cache, with the file's size
and times, so that a rerun on 60 GB of weights takes seconds.
"""

import hashlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from labinstruct.errors import InputError
from labinstruct.files import digest, write_text
from labinstruct.liveness import note_progress

logger = logging.getLogger(__name__)

CACHE = "fingerprints-v1"
LENGTH = 16
ANNOUNCED_BYTES = 2**30
LARGE_BYTES = 2**24
CHUNK_BYTES = 2**22
READERS = 8
# A file system's clock moves in ticks. Some count only whole seconds, and FAT every second one.
FINE_TICK_SECONDS, COARSE_TICK_SECONDS = 0.05, 2.0


def of_file(path: Path) -> str:
    """Return the start of the SHA-256 of all the file's bytes."""
    try:
        found = path.stat()
        if found.st_size < LARGE_BYTES:
            return _read_whole(path)
        # A program can set a file's mtime back, but not its ctime.
        stamp = f"{found.st_size} {found.st_ino} {found.st_mtime_ns} {found.st_ctime_ns}"
        return _read_once(path.resolve(), stamp)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def of_folder(path: Path) -> str:
    """Cover the names and contents of the files at every depth, wherever the folder lies."""
    return of_files(path, files_in(path))


def of_files(folder: Path, files: Iterable[Path]) -> str:
    """Like `of_folder`, for some of the folder's files."""
    names = sorted(file.relative_to(folder).as_posix() for file in files)
    readers = ThreadPoolExecutor(READERS)
    try:
        return digest(*names, *readers.map(of_file, (folder / name for name in names)))
    finally:
        readers.shutdown(wait=False, cancel_futures=True)


def files_in(folder: Path) -> Iterator[Path]:
    """Follow links. Hidden files and bytecode are left out, since tools add them by themselves."""
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):
            yield from files_in(path)


@cache
def _read_once(path: Path, stamp: str) -> str:
    # Nodes that share a home folder may each have their own file at this path.
    entry = platformdirs.user_cache_path("labinstruct") / CACHE / digest(os.fsencode(path), stamp)
    with _turn(entry.with_suffix(".lock")):
        with suppress(OSError, ValueError):
            if len(fingerprint := entry.read_text()) == LENGTH:
                return fingerprint
        if path.stat().st_size > ANNOUNCED_BYTES:
            logger.info(f"Reading {path} once, to know it by its content.")
        # Once the stamp's tick is over, no write can leave the stamp as it is.
        is_coarse = path.stat().st_ctime_ns % 10**7 == 0
        time.sleep(COARSE_TICK_SECONDS if is_coarse else FINE_TICK_SECONDS)
        fingerprint = _read_whole(path)
        with suppress(OSError):  # a cache that is read-only or full costs only time
            write_text(entry, fingerprint)
        return fingerprint


@contextmanager
def _turn(file: Path) -> Iterator[None]:
    """Wait for another process that reads the same file. If it hangs, the watchdog names it."""
    lock = FileLock(file)
    with suppress(OSError, NotImplementedError):  # without locks, each process reads for itself
        while not lock.is_locked:
            note_progress()
            with suppress(Timeout):
                lock.acquire(timeout=0.2)
    try:
        yield
    finally:
        lock.release()


def _read_whole(path: Path) -> str:
    whole = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            whole.update(chunk)
            note_progress()
    return whole.hexdigest()[:LENGTH]
