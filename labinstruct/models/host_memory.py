"""Keep the processes of a node from holding one copy of the weights each.

Weights that are stored in the requested dtype stay memory-mapped from their files, and all
processes share those pages. Weights that are converted to another dtype are private to a process.
So the processes load one at a time, and each moves its copy to its GPU before the next begins.
Converted weights that stay on the host are mapped from one shared file.
"""

import atexit
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

from labinstruct.distributed.gpus import unusable_gpu
from labinstruct.distributed.launch import is_launched
from labinstruct.errors import InputError
from labinstruct.files import digest, staged
from labinstruct.liveness import waiting
from labinstruct.models.base import Family
from labinstruct.models.hub import configuration_folder
from labinstruct.models.loading import precision
from labinstruct.models.placement import is_offloaded, is_transformer, networks, offloaded
from labinstruct.models.registry import Model
from labinstruct.models.settings import LoadingSettings
from labinstruct.models.stored_weights import stored_bytes, stored_parameters

logger = logging.getLogger(__name__)

PROCESS_BYTES = 1e9  # a lower bound for torch and the other libraries
MAX_PARAMETERS_ON_A_CPU = 1e9
MAX_LOADING_THREADS = 32


def processes_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)


@dataclass(frozen=True)
class HostMemory:
    """The bytes of weights that loading converts to another dtype, or merges a LoRA into."""

    converted: int
    staying: int
    """The part of `converted` that is offloaded, and so stays in host memory."""

    @classmethod
    def of(cls, model: Model, sizes: Mapping[str, int], loading: LoadingSettings) -> Self:
        """`sizes` has the bytes of each component, once it is loaded."""
        folder = configuration_folder(model.name, model.commit)
        # Another dtype halves or doubles a size. An unknown stored size counts as converted.
        converted = {
            name: size
            for name, size in sizes.items()
            if not 0.75 * size < stored_bytes(folder / name) < 1.5 * size
            or (loading.frozen_lora and is_transformer(name))
        }
        staying = (name for name in converted if is_offloaded(name, model.spec, loading))
        return cls(sum(converted.values()), sum(converted[name] for name in staying))

    def needed(self, processes: int) -> float:
        shared = self.staying if processes > 1 else 0
        return self.converted + shared + processes * PROCESS_BYTES


def device_for(loading: LoadingSettings) -> torch.device:
    return torch.device("cuda" if loading.device != "cpu" and torch.cuda.is_available() else "cpu")


def dtype_name(model: Model, loading: LoadingSettings) -> str:
    """Return the precision in which the model makes its videos.

    A real-size model needs a GPU. So a machine without one, which can still judge its videos or
    check its run, names the precision of a GPU.
    """
    device = device_for(loading)
    is_on_cpu_by_default = device.type == "cpu" and loading.device == loading.dtype == "auto"
    if is_on_cpu_by_default and _transformer_parameters(model) > MAX_PARAMETERS_ON_A_CPU:
        device = torch.device("cuda")
    return str(precision(loading.dtype, device)).removeprefix("torch.")


def require_room(model: Model, dtype: str, loading: LoadingSettings) -> None:
    """Refuse a model that is too large for a CPU, or for the host's memory."""
    device = device_for(loading)
    parameters = _parameters(model, {*model.spec.offloadable} - {"vae"})
    if device.type == "cpu" and loading.device != "cpu":
        _require_small(model)
    sizes = {name: n * precision(dtype, device).itemsize for name, n in parameters.items()}
    processes = processes_on_this_node()
    needed = HostMemory.of(model, sizes, loading).needed(processes)
    if needed > (limit := _memory_limit()):
        raise InputError(
            f"Loading {model.name} in {processes} process(es) needs at least {needed / 1e9:.0f} GB "
            f"of host memory, and this job may use {limit / 1e9:.0f} GB. Ask for more memory, or "
            "save the model in the precision that it runs in, so that loading copies nothing."
        )


def _parameters(model: Model, encoders: Iterable[str] = ()) -> dict[str, int]:
    """Count the transformers and these encoders, which gives a lower bound.

    A checkpoint may hold components that are never loaded, and families choose their VAE's dtype.
    """
    folder = configuration_folder(model.name, model.commit)
    experts = (part.name for part in folder.glob("transformer_[2-9]"))
    return {
        name: stored_parameters(model, folder / name)
        for name in {"transformer", *experts, *encoders}
        if (folder / name / "config.json").exists()
    }


def _transformer_parameters(model: Model) -> int:
    return sum(_parameters(model).values())


def _require_small(model: Model) -> None:
    cause, size = unusable_gpu(), _transformer_parameters(model)
    if size > MAX_PARAMETERS_ON_A_CPU:
        raise InputError(
            f"{cause or 'torch finds no GPU.'} {model.name} has {size / 1e9:.1f} billion "
            "parameters, so one video would take hours on a CPU. To do that on purpose, pass "
            "--device cpu."
        )
    if cause and not is_launched():
        logger.info(f"{cause} The model runs on the CPU.")


@contextmanager
def turn_to_load() -> Iterator[None]:
    """Hold this node's lock, and use all its cores. Load and place the model in this context."""
    with ExitStack() as stack:
        if processes_on_this_node() > 1:
            with waiting():
                stack.enter_context(FileLock(_file_of_this_job("lock")))
            # A launcher gives each process one thread, to convert and merge billions of weights.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            has_affinity = hasattr(os, "sched_getaffinity")
            cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
            torch.set_num_threads(min(cores, MAX_LOADING_THREADS))
        yield


def share_converted_weights(
    family: Family, model: Model, device: torch.device, loading: LoadingSettings
) -> None:
    """Share converted weights that stay on the host. One process writes a file that all map."""
    parts = networks(family)
    staying = parts.keys() if device.type == "cpu" else offloaded(family, model.spec, loading)
    private = {
        f"{part}.{name}": weight
        for part in staying
        for name, weight in parts[part].named_parameters()
        if _is_converted(weight) and "lora_" not in name
    }
    if processes_on_this_node() == 1 or not private:
        return
    contents = (f"{name} {weight.dtype}" for name, weight in sorted(private.items()))
    file = _file_of_this_job(f"{digest(model.name, model.revision, *contents)}.safetensors")
    atexit.register(file.unlink, missing_ok=True)
    with waiting():
        if not file.exists():
            _write(file, {name: weight.data.contiguous() for name, weight in private.items()})
    for name, mapped in load_file(file).items():
        private[name].data = mapped
    # A mapping outlives its file. So the last process removes it, and a later kill leaves nothing.
    with (tally := file.with_suffix(".mapped")).open("ab") as marks:
        marks.write(b".")
    if tally.stat().st_size >= processes_on_this_node():
        file.unlink()
        tally.unlink()


def _is_converted(weight: torch.Tensor) -> bool:
    """Memory that is mapped from a file cannot be resized. A shard cannot be shared."""
    return not isinstance(weight, DTensor) and weight.untyped_storage().resizable()


def _write(file: Path, weights: dict[str, torch.Tensor]) -> None:
    try:
        with staged(file) as stage:
            save_file(weights, stage)
    except SafetensorError as error:
        size = sum(weight.nbytes for weight in weights.values()) / 1e9
        raise InputError(
            f"The processes share {size:.0f} GB of weights through {file.parent}, which cannot "
            f"hold them ({error}). Set TMPDIR to a folder with room, on this node's own disk."
        ) from None


def _file_of_this_job(ending: str) -> Path:
    job = digest(str(os.getuid()), *(os.environ.get(f"MASTER_{k}", "") for k in ("ADDR", "PORT")))
    return Path(tempfile.gettempdir(), f"labinstruct-{os.uname().nodename}-{job}.{ending}")


def _memory_limit() -> int:
    """Slurm and containers set their limit on a control group, which psutil does not see."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().split(":")[-1].strip())
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # no limit reads "max"
                limits.append(int(Path(f"/sys/fs/cgroup{level}/memory.max").read_text()))
    return int(min(limits))
