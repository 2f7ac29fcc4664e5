"""Read what a run has sent to W&B so far. Each start of the run has made a part of its own."""

import json
import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

from labinstruct.runs.metrics_file import Row

IN_SUMMARY = re.compile(r"round|step|(result|cost|alert)/.*")
# A part is a LevelDB log: blocks of chunks, each with a checksum, a length and a kind.
CHUNK, BLOCK = struct.Struct("<4xHB"), 32768
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4


class EarlierParts:
    """Reading them also mends them: `wandb sync` skips all that follows a part that was killed."""

    def __init__(self, folder: Path) -> None:
        self._files = sorted(folder.glob("*run-*/*.wandb"))
        self._keys: dict[float, set[str]] = defaultdict(set)
        self.summary: dict[str, Any] = {}
        """An upload keeps only the summary of the last part, so that must repeat this one."""
        for file in self._files:
            records, end = whole_records(file)
            if not any(record.HasField("run") for record in records):
                file.unlink()
            elif end < file.stat().st_size:
                os.truncate(file, end)
            for record in records:
                row = values_of(record.history.item)
                self._keys[row.get("step", 0)].update(row)
                for key, value in (row | values_of(record.summary.update)).items():
                    if isinstance(value, dict) or IN_SUMMARY.fullmatch(key):  # a dict names media
                        self.summary[key] = value

    def lost(self, rows: Sequence[Row]) -> list[Row]:
        """Return the last rows, which W&B had not yet written when the run was killed."""
        last = max(self._keys, default=0)
        later = (row for row in rows if self._files and row["step"] >= last)
        return [row for row in later if not row.keys() <= self._keys[row["step"]]]


def whole_records(file: Path) -> tuple[list[Any], int]:
    """Return the records, and the offset at which the last of them ends."""
    content, records, chunks = file.read_bytes(), [], []
    at = end = CHUNK.size  # the file's own header is as long
    while at + CHUNK.size <= len(content):
        size, kind = CHUNK.unpack_from(content, at)
        at += CHUNK.size + size
        if at > len(content) or kind not in (WHOLE, FIRST, MIDDLE, LAST):
            break
        chunks.append(content[at - size : at])
        if kind in (WHOLE, LAST):
            try:
                records.append(Record.FromString(b"".join(chunks)))
            except DecodeError:  # a node that loses power may leave other bytes
                break
            chunks, end = [], at
        if -at % BLOCK < CHUNK.size:  # padding
            at += -at % BLOCK
    return records, end


def values_of(items: Iterable[Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for item in items:
        *parents, name = item.nested_key or [item.key]
        table = values
        for parent in parents:
            table = table.setdefault(parent, {})
        table[name] = json.loads(item.value_json)
    return {key: value for key, value in values.items() if not key.startswith("_")}
