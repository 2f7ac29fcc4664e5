"""Send a run's settings, metrics and sample videos to Weights & Biases."""

import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import wandb

from labinstruct.data.folder import spread
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Sample, video_path
from labinstruct.reward.scoring import missed
from labinstruct.runs.rollouts import groups_of_step
from labinstruct.train.config import Recipe

logger = logging.getLogger(__name__)

DATA_DIR = "WANDB_DATA_DIR"
VIDEOS_SHOWN = 12
GROUPS_SHOWN = 4
COLUMNS = ["round", "task", "level", "instruction", "video", "overall", "failed_questions"]
GROUP_COLUMNS = [*COLUMNS, "step", "group", "reward", "advantage"]
# Our own counters are the x axes: W&B drops rows whose step goes back, as it may on resuming.
AXES = {
    "train/*": "step",
    "time/*": "step",
    "dev/*": "round",
    "test/*": "round",
    "final/*": "round",
}


class WandbLogger:
    def __init__(self, recipe: Recipe, run_id: str, folder: Path, notes: Sequence[str]) -> None:
        settings = recipe.wandb
        self._environment = ExitStack()
        try:
            mode = _usual_mode() if settings.mode == "auto" else settings.mode
            if mode == "offline":
                # Videos wait there for the upload. By default that is in this node's home folder.
                self._environment.enter_context(_data_dir(folder / "wandb" / "data"))
            self._run = wandb.init(
                id=run_id,
                resume="allow" if mode == "online" else None,
                project=settings.project,
                entity=settings.entity,
                name=settings.name or folder.name,
                group=settings.group,
                tags=settings.tags or None,
                notes=" ".join(notes),
                dir=folder,
                mode=mode,
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            raise InputError(
                f"W&B: {error} To run without it, pass --wandb.mode offline."
            ) from None
        self._run.config.update(recipe.model_dump(mode="json"), allow_val_change=True)
        for keys, axis in AXES.items():
            self._run.define_metric(keys, step_metric=axis)
        if mode == "online":
            logger.info(f"W&B: {self._run.url}")
        elif mode == "offline":
            # Each resume makes another folder.
            parts = f"{shlex.quote(str(folder / 'wandb'))}/offline-run-*"
            logger.info(f"W&B is offline. To upload: wandb sync {parts}")

    def log(self, row: Mapping[str, Any]) -> None:
        self._run.log(dict(row))

    def summarise(self, values: Mapping[str, Any]) -> None:
        self._run.summary.update(dict(values))

    def alert(self, title: str, text: str) -> None:
        """An alert reaches only those who are online and subscribed, so the summary has it too."""
        self._run.alert(title, text, level="WARN")
        self._run.summary[f"alert/{title}"] = text

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        self._environment.close()


@contextmanager
def _data_dir(folder: Path) -> Iterator[None]:
    """W&B has no setting for it, and reads this variable whenever it stages a file."""
    earlier = os.environ.get(DATA_DIR)
    os.environ[DATA_DIR] = str(folder)
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[DATA_DIR]
        else:
            os.environ[DATA_DIR] = earlier


def _usual_mode() -> Literal["online", "offline", "disabled"]:
    if os.environ.get("WANDB_MODE") == "disabled":
        return "disabled"
    wants_offline = wandb.setup().settings.mode in ("offline", "dryrun")
    return "offline" if wants_offline or not wandb.login(prompt=False, verify=False) else "online"


def sample_table(round_: int, result: EvalResult, videos: Path) -> wandb.Table:
    """Show the same tasks in every round, whatever their scores are."""
    shown = {task.id for task in spread(result.tasks, VIDEOS_SHOWN)}
    samples = (s for s in result.samples if s.number == 1 and s.task.id in shown)
    rows = [_row(round_, sample, video_path(videos, sample.task)) for sample in samples]
    return wandb.Table(columns=list(COLUMNS), data=rows)


def groups_table(step: Path) -> wandb.Table:
    """Show the first groups in a step's folder, whatever their rewards are."""
    rows = [
        [
            *_row(group.round, rollout.sample, rollout.video),
            *(group.step, group.slot, rollout.used.reward, rollout.used.advantage),
        ]
        for group in groups_of_step(step, GROUPS_SHOWN)
        for rollout in group.rollouts
    ]
    return wandb.Table(columns=list(GROUP_COLUMNS), data=rows)


def histogram(values: Sequence[float]) -> wandb.Histogram:
    # Values that differ only by rounding would give bins of no width.
    return wandb.Histogram([float(f"{value:.6g}") for value in values], num_bins=20)


def _row(round_: int, sample: Sample, file: Path) -> list[Any]:
    task = sample.task
    misses = (f"{a.item.qa_id} ({a.verdict}): {a.item.question}" for a in missed(sample.answers))
    video = wandb.Video(str(file), format="mp4") if file.exists() else None
    said = f"Unjudged: {sample.failure}" if sample.failure else "\n".join(misses)
    overall = (sample.metrics or {}).get("overall")
    return [round_, task.id, task.level.value, task.instruction, video, overall, said]
