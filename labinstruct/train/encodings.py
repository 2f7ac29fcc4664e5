"""Each task's encoded text and photo, kept on disk, so that memory does not grow with the tasks."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save

from labinstruct.benchmark.task import Task
from labinstruct.files import digest, write_bytes
from labinstruct.models.base import Encoding, Family
from labinstruct.models.settings import GenerationParams

FORMAT = 1


@dataclass(frozen=True)
class Encodings:
    family: Family
    folder: Path | None
    """Within a run, whose model and tasks cannot change."""

    def of(self, task: Task, params: GenerationParams) -> Encoding:
        file = None
        if self.folder:
            dtype = str(self.family.transformers["transformer"].dtype)
            file = self.folder / f"v{FORMAT}" / digest(task.id, params.model_dump_json(), dtype)
            with suppress(FileNotFoundError, SafetensorError):  # then it is made again
                return _aligned(load(file.read_bytes()))
        encoding = _aligned(self.family.encode(task, params))
        if file:
            write_bytes(file, save(encoding))
        return encoding


def _aligned(encoding: Encoding) -> Encoding:
    """Kernels round by memory layout, which must not tell a stored encoding from a new one."""
    return {name: tensor.cpu().contiguous().clone() for name, tensor in encoding.items()}
