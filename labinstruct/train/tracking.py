"""Weights & Biases."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import wandb

from labinstruct.errors import InputError
from labinstruct.eval.samples import Sample
from labinstruct.progress import console
from labinstruct.train.metrics import Row
from labinstruct.train.run_folder import RunRecord

COLUMNS = ["round", "task", "level", "instruction", "video", "overall", "failed_questions"]
# Our own counters are the x axes: W&B drops rows whose step goes back, as it may on resuming.
AXES = {
    "train/*": "step",
    "time/*": "step",
    "dev/*": "round",
    "test/*": "round",
}


class Tracker:
    def __init__(self, record: RunRecord, folder: Path, notes: Sequence[str]) -> None:
        settings = record.recipe.wandb
        try:
            mode = _usual_mode() if settings.mode == "auto" else settings.mode
            self._run = wandb.init(
                id=record.id,
                resume="allow" if mode == "online" else None,
                project=settings.project,
                entity=settings.entity,
                name=settings.name or folder.name,
                notes=" ".join(notes),
                dir=folder,
                mode=mode,
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            raise InputError(f"W&B: {error} To go on without it: --wandb.mode offline.") from None
        self._run.config.update(record.recipe.model_dump(mode="json"), allow_val_change=True)
        for keys, axis in AXES.items():
            self._run.define_metric(keys, step_metric=axis)
        if mode == "online":
            console.print(f"W&B: {self._run.url}")
        elif mode == "offline":
            console.print(f"W&B is offline. To upload: wandb sync {Path(self._run.dir).parent}")

    def log(self, row: Row, samples: Sequence[Sample] = ()) -> None:
        extras = {}
        if samples:
            rows = [_table_row(int(row["round"]), sample) for sample in samples]
            extras["samples"] = wandb.Table(columns=list(COLUMNS), data=rows)
        self._run.log(row | extras)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _usual_mode() -> Literal["online", "offline", "disabled"]:
    if os.environ.get("WANDB_MODE") == "disabled":
        return "disabled"
    wants_offline = wandb.setup().settings.mode in ("offline", "dryrun")
    return "offline" if wants_offline or not wandb.login(prompt=False, verify=False) else "online"


def _table_row(round_: int, sample: Sample) -> list[Any]:
    task = sample.task
    failed = "\n".join(f"{a.item.qa_id} ({a.verdict}): {a.item.question}" for a in sample.missed)
    video = wandb.Video(str(sample.video), format="mp4") if sample.video.exists() else None
    said = f"Unjudged: {sample.failure}" if sample.failure else failed
    return [round_, task.id, task.level.value, task.instruction, video, sample.overall, said]
