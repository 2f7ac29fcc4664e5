import logging
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from labinstruct.cli.flags import flags_for, given
from labinstruct.cli.printing import Output
from labinstruct.errors import InputError
from labinstruct.extras import require_extra
from labinstruct.runs.folder import RunFolder
from labinstruct.schema import validate
from labinstruct.tools.distill.run import distill
from labinstruct.tools.distill.settings import DistillSettings

logger = logging.getLogger(__name__)

DistillFlags: Any = flags_for(DistillSettings)


def run(
    run: Path,
    /,
    *,
    out: Path,
    ratings: tuple[Path, ...] = (),
    audits: tuple[Path, ...] = (),
    json: bool = False,
    training: DistillFlags,
) -> int:
    """Fine-tune a local judge on a run's rollouts and verdicts, and test it on other tasks.

    Args:
        run: The folder of a training run. Its judge is the teacher.
        out: The folder for the new judge, its dataset, and its agreement with the teacher.
        ratings: The --out folders of `rate RUN/rollouts`.
            On the rated videos, the human answers replace the teacher's.
        audits: The --out folders of `audit`, with the run's judge on its training tasks.
            The student also learns from their corrupted clips.
        json: Print the result as one JSON document.
    """
    require_extra("distill", "Distilling")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("distill runs as one process. Start it without a launcher.")
    # trl refuses one process that sees several GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = validate(DistillSettings, given(training), "flags")
    with redirect_stdout(sys.stderr):  # trl's trainer prints its log to standard output
        document = distill(RunFolder(run), ratings, settings, out, audits)
    Output(json=json).show(document)
    if document.json["beats_baselines"]:
        logger.info(f"Next, test it with `labinstruct audit --model {out}`.")
    return 0
