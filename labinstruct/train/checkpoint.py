"""Save and restore training. Noise derives from the step, so no random state is needed."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from labinstruct.background import Background
from labinstruct.data.contamination import carry_mark
from labinstruct.data.trained_on import history_of_run
from labinstruct.errors import MAKE_ROOM, InputError, RunStopped
from labinstruct.files import check_format, remove_whole, staged
from labinstruct.models.adapter_files import adapter_files
from labinstruct.models.frozen_lora import FrozenLora
from labinstruct.models.lora import Lora
from labinstruct.runs.folder import RunFolder, best_round, why_no_choice

FORMAT = 1
# diffusers passes over files with "optimizer" in their name when it looks for an adapter.
STATE = "optimizer_and_weights.safetensors"


@dataclass(frozen=True)
class Checkpoints:
    folder: RunFolder
    lora: Lora
    optimizer: torch.optim.Optimizer
    extra_state: Mapping[str, torch.Tensor]
    """The other tensors that last from step to step. They are restored in place."""
    background: Background
    frozen_lora: FrozenLora | None

    def save_round(self, round_: int, step: int) -> None:
        self.background.wait()  # so that one copy of the state is in memory at a time
        with staged(self.folder.checkpoint(round_)) as stage, _writing(stage):
            self.lora.save(stage)
            history = history_of_run(self.folder.path)
            for file in adapter_files(stage):
                history.stamp(file)
            if self.frozen_lora:
                self.frozen_lora.record_in(stage)
            carry_mark(self.folder.path, stage)
            self._write_state(stage / STATE, self._copy_of_state(), step)

    def save_latest(self, step: int) -> None:
        """Copy the state now, and write it in the background. One file is replaced atomically."""

        def write(state: dict[str, torch.Tensor]) -> None:
            with staged(self.folder.latest / STATE) as stage, _writing(stage):
                self._write_state(stage, state, step)

        self.background.wait()
        self.background.submit(write, self._copy_of_state())

    def prune(self, keep: int | None) -> None:
        """Call this only after the last round is evaluated, since that may be the best."""
        if keep is not None and not why_no_choice(self.folder):
            best = best_round(self.folder)
            for round_ in set(self.folder.saved_rounds[:-keep]) - {best}:
                remove_whole(self.folder.checkpoint(round_))

    def restore(self) -> int:
        """Load the furthest saved state, and return its step: 0 if there is none."""
        step, file = furthest_state(self.folder, self._run_id())
        if file is None:
            return 0
        tensors = load_file(file)
        for name, tensor in self.extra_state.items():
            tensor.copy_(tensors.get(name, tensor))  # a run that does not use one may lack it
        moments = {}
        for index, (name, weight) in enumerate(self.lora.weights.items()):
            weight.data.copy_(tensors[f"weight/{name}"])
            kinds = [k for k in ("step", "exp_avg", "exp_avg_sq") if f"{k}/{name}" in tensors]
            moments[index] = {kind: tensors[f"{kind}/{name}"] for kind in kinds}
        state = {index: moment for index, moment in moments.items() if moment}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        return step

    @contextmanager
    def weights_of(self, round_: int, initial: Path | None, renames: bool) -> Iterator[None]:
        """Generate with an earlier round's adapter inside this context."""
        folder = self.folder.checkpoint(round_) if round_ else initial
        zeros = {name: torch.zeros_like(weight) for name, weight in self.lora.weights.items()}
        with self.lora.replaced_by(zeros):
            if folder:
                self.lora.start_from(folder, renames)
            yield

    def _run_id(self) -> str:
        record = self.folder.record()
        return record.id if record else ""

    def _copy_of_state(self) -> dict[str, torch.Tensor]:
        tensors = dict(self.extra_state) | {
            f"{kind}/{name}": tensor
            for name, weight in self.lora.weights.items()
            for kind, tensor in {"weight": weight, **self.optimizer.state.get(weight, {})}.items()
        }
        return {
            name: tensor.detach().to("cpu", copy=True).contiguous()
            for name, tensor in tensors.items()
        }

    def _write_state(self, file: Path, tensors: dict[str, torch.Tensor], step: int) -> None:
        header = {"format_version": str(FORMAT), "step": str(step), "run": self._run_id()}
        save_file(tensors, file, metadata=header)


def furthest_state(run: RunFolder, run_id: str) -> tuple[int, Path | None]:
    """Return the last step whose state is saved, and the file that holds it."""
    files = (place / STATE for place in (*map(run.checkpoint, run.saved_rounds), run.latest))
    saved = [(_step_of(file, run_id), file) for file in files if file.exists()]
    return max(saved) if saved else (0, None)


@contextmanager
def _writing(stage: Path) -> Iterator[None]:
    """Flush the files to disk before they replace anything, in case the node loses power."""
    try:
        yield
    except SafetensorError as error:  # safetensors reports a full disk so
        raise RunStopped(f"{stage.parent} cannot be written ({error}). {MAKE_ROOM}") from None
    for file in filter(Path.is_file, [stage, *stage.rglob("*")]):
        with file.open("rb") as written:
            os.fsync(written.fileno())


def _step_of(file: Path, run_id: str) -> int:
    try:
        with safe_open(file, "pt") as saved:
            header = saved.metadata()
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{file} cannot be read ({error}). Remove its folder to resume from an earlier one."
        ) from None
    check_format(file, int(header["format_version"]), FORMAT)
    if header.get("run", run_id) != run_id:
        raise InputError(f"{file} was saved by another run. Move its folder out of this one.")
    return int(header["step"])
