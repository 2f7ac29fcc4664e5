"""Read users' files with clear errors; write ours whole or not at all."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from labinstruct.errors import InputError
from labinstruct.liveness import note_progress

MAX_DOCUMENT_BYTES = 16 * 2**20
MAX_OWN_BYTES = 2**30  # what we write for 20,000 tasks and more
SAMPLE_BYTES = 2**16
LOCK = ".lock"
# What editors and spreadsheets write. With more candidates, a lone "µL" is taken for other scripts.
ENCODINGS = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "cp1252",
    "cp1250",
    "cp1251",
    "cp932",
    "gb18030",
)


def read_json(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> Any:
    return _read(path, "JSON", lambda data: json.loads(data, object_pairs_hook=unique_keys), limit)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. Left to itself, the parser keeps the last of two values for a key."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"{key!r} is given twice, as {table[key]!r:.40} and as {value!r:.40}")
        table[key] = value
    return table


def read_toml(path: Path) -> Any:
    return _read(path, "TOML", lambda data: tomllib.loads(_decoded(data)))


def read_text(path: Path) -> str:
    """With `\\n` for every kind of line break."""
    return str(_read(path, "text", _decoded))


def _decoded(data: bytes) -> str:
    import chardet  # it is slow to import, and many commands read only JSON

    found = chardet.detect(
        data, max_bytes=MAX_DOCUMENT_BYTES, include_encodings=ENCODINGS, compat_names=False
    )
    return data.decode(found["encoding"] or "utf-8").replace("\r\n", "\n").replace("\r", "\n")


def _read(
    path: Path, kind: str, parse: Callable[[bytes], Any], limit: int = MAX_DOCUMENT_BYTES
) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is over the limit of {limit >> 20} MB.")
    try:
        return parse(path.read_bytes())
    except UnicodeError as error:
        raise InputError(f"{path} is in no known encoding ({error}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid {kind} ({error}). Repair or replace it.") from None


def check_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"{path} has format {found}, and this release reads up to {known}. Upgrade labinstruct."
        )


def require_writable(folder: Path) -> None:
    """Find out before the costly work that its result would have nowhere to go."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only command that writes to a folder. A new folder that stays empty is removed."""
    lock, is_new = folder / LOCK, not folder.exists()
    busy = f"Another command is writing to {folder}. Wait for it, or choose another --out."
    with sole_use(lock, busy):
        try:
            yield
        finally:
            if is_new and set(folder.iterdir()) == {lock}:
                shutil.rmtree(folder)


@contextmanager
def sole_use(lock: Path, refusal: str) -> Iterator[None]:
    """Hold a lock file. The system frees it when the process ends, however that happens."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise InputError(refusal) from None
    except OSError as error:
        if error.errno != errno.ENOLCK:
            raise
        raise InputError(
            f"The file system of {lock.parent} gives no file locks, so two commands could mix "
            "their results there. Choose a folder on another disk, or ask for NFS to be mounted "
            "with locking."
        ) from error
    with held:
        yield


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or a new folder, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stage = _temporary_name(path)
    try:
        yield stage
        stage.replace(path)
        note_progress()
    finally:
        _remove(stage)


def remove_whole(folder: Path) -> None:
    """So that no kill leaves half of it under its name."""
    _remove(folder.rename(_temporary_name(folder)))


def remove_leftovers(folder: Path) -> None:
    """Of processes that were killed as they wrote. No other may be writing there now."""
    for path in list(folder.rglob(".*.partial")):
        _remove(path)


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with staged(path) as stage:
        stage.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    # JSON lets a judge send half of a surrogate pair, which UTF-8 cannot hold.
    write_bytes(path, text.encode(errors="replace"))


def write_json(path: Path, document: Any) -> None:
    write_bytes(path, json_bytes(document))


def json_bytes(document: Any) -> bytes:
    text = json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False)
    return f"{text}\n".encode(errors="replace")


def digest(*parts: str | bytes) -> str:
    """A short fingerprint of contents, for telling whether a stored result still applies."""
    whole = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="replace") if isinstance(part, str) else part
        whole.update(hashlib.sha256(data).digest())
    return whole.hexdigest()[:16]


def sampled_digest(path: Path) -> str:
    """Of a file too large to read whole: its size, and its start, middle and end."""
    with path.open("rb") as file:
        return _digest_of_samples(file)


def both_digests(path: Path) -> tuple[str, str]:
    """Return a file's `sampled_digest`, and the digest of all its bytes."""
    with path.open("rb") as file:
        return _digest_of_samples(file), hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _digest_of_samples(file: BinaryIO) -> str:
    size = os.fstat(file.fileno()).st_size
    offsets = (0, size // 2, max(0, size - SAMPLE_BYTES))
    return digest(str(size), *(os.pread(file.fileno(), SAMPLE_BYTES, at) for at in offsets))
