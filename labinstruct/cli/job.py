"""Run a command in one process for each GPU, beside the servers of its judges."""

import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from labinstruct.distributed.gpus import VISIBLE, visible_gpus
from labinstruct.distributed.launch import OWN_WORKER, has_several_nodes, is_launched, run_workers
from labinstruct.errors import InputError, require_within
from labinstruct.estimate.compute_cost import Hardware
from labinstruct.files import locked
from labinstruct.models.settings import LoadingSettings
from labinstruct.reward.judges.served import serving, to_serve
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.schema import validate

MAX_PROCESSES = 64


@dataclass(frozen=True)
class Job:
    """A command returns this, once it has checked its input, to be run again in each process."""

    asked: int | None
    """The value of --processes."""
    loading: LoadingSettings
    out: Path | None
    """The folder that the job locks."""
    judges: Mapping[str, JudgeSettings] = field(default_factory=dict)
    """By the names of their tables, such as second_judge."""
    videos: int | None = None
    """The number of videos to make, if it is known. More processes would only load the model."""
    is_hosted: bool = False
    """Whether a service makes the videos, so that no GPU is needed."""

    @property
    def needs_launching(self) -> bool:
        if is_launched():
            if self.asked is not None and OWN_WORKER not in os.environ:
                raise InputError("Under torchrun or accelerate, leave out --processes.")
            return False
        return has_several_nodes() or (self.processes > 1 and self.videos != 0)

    @property
    def processes(self) -> int:
        free = len(self._free_gpus)
        if self.asked is None:
            uses_all = self.videos is None or self.loading.shard or has_several_nodes()
            return max(1, free if uses_all else min(free, self.videos or 0))
        require_within("--processes", self.asked, 1, MAX_PROCESSES)
        if self._gpus and self.asked > max(1, free):
            raise InputError(
                f"--processes is {self.asked}, but only {free} of the {len(self._gpus)} visible "
                "GPUs are free of a judge, and each process needs one."
            )
        return self.asked

    def hardware(self, flags: Mapping[str, str]) -> Hardware:
        """Return what a dry run plans for. Its --processes need not fit this machine."""
        gpus = self.processes if self.asked is None else self.asked
        return validate(Hardware, {"gpus": gpus, **flags}, "flags")

    def run(self, arguments: Sequence[str]) -> int:
        if self.out and not has_several_nodes():
            with locked(self.out):  # a second job is refused before its judge takes the GPUs
                pass
        # Processes take the first GPUs, so a local judge's GPU goes to the end of their list.
        own = self._local_judges
        gpus = [*self._free_gpus[: self.processes], *dict.fromkeys(own.values())]
        moved = [f"--{name.replace('_', '-')}.device=cuda:{gpus.index(own[name])}" for name in own]
        # Slurm signals every process, and SIGTERM would end the judge with answers in flight.
        earlier = signal.signal(signal.SIGURG, lambda *_: signal.raise_signal(signal.SIGTERM))
        try:
            with serving(
                [*self.judges.values()], self.out or Path(), gpus_to_leave=bool(self._gpus)
            ):
                variables = {VISIBLE: ",".join(gpus)} if self._gpus else {}
                return run_workers([*arguments, *moved], self.processes, variables)
        finally:
            signal.signal(signal.SIGURG, earlier)

    @property
    def _gpus(self) -> list[str]:
        return [] if self.is_hosted or self.loading.device == "cpu" else visible_gpus()

    @property
    def _local_judges(self) -> dict[str, str]:
        """The GPU of each local judge that has its own."""
        by_device = {f"cuda:{number}": gpu for number, gpu in enumerate(self._gpus)}
        return {
            name: by_device[judge.device]
            for name, judge in self.judges.items()
            if judge.has_own_device and judge.device in by_device
        }

    @property
    def _free_gpus(self) -> list[str]:
        gpus, served = self._gpus, sum(judge.gpus for judge in to_serve([*self.judges.values()]))
        first = gpus[: max(0, len(gpus) - served)]
        return [gpu for gpu in first if gpu not in self._local_judges.values()]
