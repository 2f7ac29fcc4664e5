from pathlib import Path

from labinstruct.progress import console
from labinstruct.train.export import export
from labinstruct.train.run_folder import RunFolder


def run(run: Path, /, out: Path | None = None) -> int:
    """Copy out the adapter that is best on dev, with a model card.

    Args:
        run: A run's folder.
        out: By default checkpoints/<run>-<round>, in the working directory.
    """
    best = export(RunFolder(run), out)
    console.print(
        f"Round {best.round} is best on dev: pooled Overall {best.dev_overall:.1f}, "
        f"from {best.dev_overall_at_start:.1f} before training."
    )
    if best.dev_overall <= best.dev_overall_at_start:
        console.print("No round has done better on dev than the model that the run began with.")
    for caveat in RunFolder(run).caveats(best.round):
        console.print(caveat)
    print(best.folder)
    return 0
