import logging
from pathlib import Path

from labinstruct.runs.export import export
from labinstruct.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def run(run: Path, /, out: Path | None = None) -> int:
    """Copy out the adapter that is best on dev, with a model card.

    Args:
        run: A run's folder.
        out: By default checkpoints/<run>-<round>, in the working directory.
    """
    best = export(RunFolder(run), out)
    logger.info(
        f"Round {best.round} is best on dev: Overall {best.dev_overall:.1f}, "
        f"from {best.dev_overall_at_start:.1f} before training."
    )
    if best.dev_overall <= best.dev_overall_at_start:
        logger.info("No round has done better on dev than the model that the run began with.")
    for caveat in RunFolder(run).caveats(best.round):
        logger.warning(caveat.text)
    print(best.folder)
    return 0
