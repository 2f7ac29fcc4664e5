import logging
from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.report.export import caveats_on, export
from labinstruct.runs.results import RoundReference

logger = logging.getLogger(__name__)


def run(run: str, /, out: Path | None = None) -> int:
    """Copy out an adapter with a model card. An adapter of Wan is also written for ComfyUI.

    Args:
        run: A run's folder, for its best round on dev. RUN:2 exports round 2, which is marked if
            dev did not choose it.
        out: By default checkpoints/<run>-<round>, in the working directory.
    """
    if not (named := RoundReference.parse(run)):
        raise InputError(f"{run} is not a run: it has no run.json. Name train's --out.")
    result = export(named.run, out, named.round() if named.choice else None)
    now, start = result.dev_overall, result.dev_overall_at_start
    logger.info(
        f"Round {result.round} is {'best' if result.is_best else 'not the best'} on dev: "
        f"Overall {now.text}, from {start.text} before training."
    )
    if result.is_best and now.value is not None and now.value <= (start.value or 0):
        logger.info("No round has done better on dev than the model that the run began with.")
    for caveat in caveats_on(named.run, result):
        logger.info(caveat.text)
    if not result.comfyui:
        logger.info("No file for ComfyUI was written, because that needs Wan and plain LoRAs.")
    print(result.folder)
    return 0
