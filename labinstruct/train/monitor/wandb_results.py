"""What a run has come to: its summary in W&B's table of runs, and its artifacts."""

import logging
from typing import Any

from labinstruct.analysis.comparison import paired
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import SCORES
from labinstruct.eval.reader import Reader
from labinstruct.files import digest
from labinstruct.liveness import waiting
from labinstruct.progress import printable
from labinstruct.report.export import export
from labinstruct.runs.folder import RunFolder, best_round, reported_split
from labinstruct.runs.results import open_round, reported_round
from labinstruct.train.monitor.wandb_logger import WandbLogger
from labinstruct.train.plan import Plan

logger = logging.getLogger(__name__)


def summary_of(run: RunFolder) -> dict[str, Any]:
    """A figure that is not known is None, so that it replaces that of another round."""
    round_ = reported_round(run)
    split = reported_split(run, (0, round_))
    before, after = (open_round(run, each, Reader(), split) for each in (0, round_))
    dev = open_round(run, round_, Reader(), "dev").views["pooled"].number()
    summary = {"round": round_, "split": split, "dev": dev.value}
    for name, result in (("before", before), ("after", after)):
        summary |= {f"{name}/{v}/overall": s.number().value for v, s in result.views.items()}
    change = paired(before, after) if round_ else None
    gain = change.views["pooled"].number() if change else None
    summary["gain"] = gain and gain.value
    summary["gain_low"], summary["gain_high"] = (gain and gain.interval) or (None, None)
    return {f"result/{key}": value for key, value in summary.items()}


def log_artifacts(wandb: WandbLogger, plan: Plan) -> None:
    run = plan.folder
    scores = [run.metrics, *sorted(run.path.glob(f"eval/round-*/*/{SCORES}"))]
    # The export waits here for its upload. A rerun that adds no result makes no second copy.
    adapter = run.path / "wandb" / f"adapter-{digest(run.metrics.read_bytes())[:8]}"
    try:
        wandb.log_files("scores", run.path, scores, will_change=True)
        if plan.recipe.wandb.adapter and best_round(run):
            with waiting():
                folder = adapter if adapter.exists() else export(run, adapter).folder
                wandb.log_files("model", folder, folder.rglob("*"), will_change=False)
    except (InputError, OSError) as error:  # the run itself is complete
        logger.warning(printable(f"An artifact was not sent to W&B: {error}"))
