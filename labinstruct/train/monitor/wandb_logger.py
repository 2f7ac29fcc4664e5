"""Send a run's settings, metrics, charts, videos and results to Weights & Biases."""

import json
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import wandb
from wandb.sdk.data_types.base_types.media import Media

from labinstruct.data.folder import spread
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Sample, video_path
from labinstruct.liveness import waiting
from labinstruct.reward.scoring import missed
from labinstruct.runs.rollouts import groups_of_step
from labinstruct.train.config import Recipe
from labinstruct.train.monitor.wandb_parts import IN_SUMMARY, EarlierParts

logger = logging.getLogger(__name__)

DATA_DIR = "WANDB_DATA_DIR"
VIDEOS_SHOWN = 12
GROUPS_SHOWN = 4
COLUMNS = ["round", "task", "level", "instruction", "video", "overall", "failed_questions"]
GROUP_COLUMNS = [*COLUMNS, "step", "group", "reward", "advantage"]
# W&B makes a panel for each key unless it is hidden. Users can still add one.
HIDDEN = re.compile(
    r"round|step|time/gpus|\w+/(judged|paper_protocol)|dev/(discipline|domain)/.*"
    r"|.*/(L1|L2|pooled)/(?!overall$).*"
)


class WandbLogger:
    def __init__(self, recipe: Recipe, run_id: str, folder: Path, notes: Sequence[str]) -> None:
        settings = recipe.wandb
        self._cleanup = ExitStack()
        self._defined: set[str] = set()
        self.earlier = None
        os.environ.setdefault("WANDB_DISABLE_WEAVE", "true")  # or it advertises, despite `silent`
        try:
            mode = _usual_mode() if settings.mode == "auto" else settings.mode
            self.is_on = mode != "disabled"
            if mode == "offline":
                self.earlier = EarlierParts(folder / "wandb")
                self._stage_in(folder / "wandb" / "data")
            self._run = wandb.init(
                id=run_id,
                resume="allow",  # offline too, or the upload of a later part replaces the earlier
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
        if mode == "online":
            logger.info(f"W&B: {self._run.url}")
        elif self.earlier:
            self.summarise(self.earlier.summary)
            parts = f"{shlex.quote(str(folder / 'wandb'))}/offline-run-*"
            logger.info(f"W&B is offline. To upload: wandb sync {parts}")

    def define(self, keys: Iterable[str]) -> None:
        """Keep metrics out of the summary, and plot them against our own counters.

        W&B's counter would not do, because it drops rows that go back, as they may on resuming.
        """
        for key in sorted({*keys} - self._defined):
            axis = "step" if key.startswith(("train/", "time/", "cost/")) else "round"
            self._run.define_metric(
                key,
                step_metric=axis if "/" in key else None,
                hidden=bool(HIDDEN.fullmatch(key)),
                summary=None if IN_SUMMARY.fullmatch(key) else "none",
            )
            self._defined.add(key)

    def log(self, row: Mapping[str, float], media: Mapping[str, Any]) -> None:
        self.define(row)
        self._run.log({**row, **media})

    def log_files(self, kind: str, root: Path, files: Iterable[Path], will_change: bool) -> None:
        """Log an artifact. W&B first copies the files that will change before it uploads them."""
        artifact = wandb.Artifact(f"{kind}-{self._run.id}", type=kind)
        policy: Any = "mutable" if will_change else "immutable"
        for file in filter(Path.is_file, files):
            artifact.add_file(
                str(file), str(file.relative_to(root)), skip_cache=True, policy=policy
            )
        self._run.log_artifact(artifact)

    def summarise(self, values: Mapping[str, Any]) -> None:
        self._run.summary.update(dict(values))

    def alert(self, title: str, text: str) -> None:
        """An alert reaches only those who are online and subscribed, so the summary has it too."""
        self._run.alert(title, text, level="WARN")
        self._run.summary[f"alert/{title}"] = text

    def close(self, failed: bool) -> None:
        with self._cleanup, waiting():  # the upload of an adapter may outlast train.hang_timeout
            self._run.finish(exit_code=int(failed))

    def _stage_in(self, folder: Path) -> None:
        """Videos wait there for the upload. By default that is in this node's home folder."""
        if (earlier := os.environ.get(DATA_DIR)) is not None:
            self._cleanup.callback(os.environ.update, {DATA_DIR: earlier})
        self._cleanup.callback(os.environ.pop, DATA_DIR)
        os.environ[DATA_DIR] = str(folder)


class Figure(wandb.Plotly):
    """W&B's own class takes a figure only from the package plotly, and stores just its JSON."""

    def __init__(self, figure: Mapping[str, Any]) -> None:
        Media.__init__(self)
        with tempfile.NamedTemporaryFile("w", suffix=".plotly.json", delete=False) as file:
            json.dump(figure, file)
        self._set_file(file.name, is_tmp=True, extension=".plotly.json")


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
    misses = (
        f"{a.item.qa_id} ({a.verdict}): {a.item.question}"
        + (f" The judge: {a.rationale}" if a.rationale else "")
        for a in missed(sample.answers)
    )
    video = wandb.Video(str(file), format="mp4") if file.exists() else None
    said = f"Unjudged: {sample.failure}" if sample.failure else "\n".join(misses)
    overall = (sample.metrics or {}).get("overall")
    return [round_, task.id, task.level.value, task.instruction, video, overall, said]
