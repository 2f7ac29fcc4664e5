"""Read a parquet table, with each column as the `datasets` library means it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError
from labinstruct.extras import require_extra

BATCH_ROWS = 16  # a cell may hold a whole video


class ParquetTable:
    def __init__(self, path: Path) -> None:
        require_extra("author", "A parquet table")
        from pyarrow import parquet

        self._path = path
        with self._reading():
            self._file = parquet.ParquetFile(path)
            stated = (self._file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
            self._features = json.loads(stated).get("info", {}).get("features") or {}
        self.headings: list[str] = self._file.schema_arrow.names
        self.length: int = self._file.metadata.num_rows

    def rows(self) -> Iterator[list[Any]]:
        features = [self._features.get(heading) for heading in self.headings]
        with self._reading():
            for batch in self._file.iter_batches(BATCH_ROWS):
                for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    yield list(map(_decoded, cells, features))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        from pyarrow import ArrowException

        try:
            yield
        except (ArrowException, OSError, ValueError, LookupError) as error:
            raise InputError(
                f"{self._path} is not a readable parquet table ({error}). Replace it."
            ) from None


def _decoded(value: Any, feature: Any) -> Any:
    """`feature` describes the value in the table's metadata, and nests as the value does."""
    match feature, value:
        case {"_type": "ClassLabel", "names": names}, int():
            return names[value] if value >= 0 else None
        case {"_type": "Json"}, str():
            return json.loads(value)
        case [inner] | {"_type": str(), "feature": inner}, list():
            return [_decoded(each, inner) for each in value]
        # Before version 4, a Sequence of records was described so, and stored as a record of lists.
        case {"_type": "Sequence", "feature": inner}, dict():
            return {key: _decoded(each, [inner.get(key)]) for key, each in value.items()}
        case dict(), dict():
            return {key: _decoded(each, feature.get(key)) for key, each in value.items()}
    return value
