import logging
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import Field

from labinstruct.author.briefs import read_briefs
from labinstruct.author.workshop import Outcome, Workshop
from labinstruct.benchmark.folder import short_list
from labinstruct.cli.flags import flags_for, given
from labinstruct.cli.printing import print_either, print_usage
from labinstruct.errors import InputError, require_within
from labinstruct.progress import printable
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.schema import validate

logger = logging.getLogger(__name__)


class Endpoint(JudgeSettings):
    model: str = Field(min_length=1)
    """A vision-language model at base_url. It drafts, and judges the reference clips."""
    base_url: str = Field(min_length=1)
    """An OpenAI-compatible endpoint. Required."""


ModelFlags: Any = flags_for(Endpoint, required="model")


def run(
    inputs: tuple[Path, ...],
    /,
    *,
    out: Path,
    level: str = "",
    discipline: str = "",
    propose: int = 0,
    dev_share: float = 0.15,
    attempts: int = 3,
    json: bool = False,
    model: ModelFlags,
) -> int:
    """Draft tasks from lab videos and bench photos. Run again, it redoes what follows from edits.

    Args:
        inputs: CSV files of cuts, with the columns file, start, end, level, discipline and note;
            or folders of clips, and of photos that each have an instruction in a .txt beside them.
        out: The folder for drafts/, which you may edit, and the data folders train/ and dev/.
        level: L1 or L2, for what states none. By default the number of actions decides.
        discipline: For what states none. By default the model decides.
        propose: Up to this many other procedures for each first frame.
        dev_share: Of the tasks. Whole sources go to dev.
        attempts: How often to ask for one draft.
        json: Print one JSON document.
    """
    if not inputs:
        raise InputError("Name a CSV file of cuts, or a folder of clips or photos.")
    require_within("--propose", propose, 0, 20)
    require_within("--dev-share", dev_share, 0, 0.5)
    require_within("--attempts", attempts, 1, 10)
    settings = validate(Endpoint, given(model), "flags")
    briefs = read_briefs(inputs, level, discipline)

    outcome = Workshop(out, settings, attempts, propose, dev_share).run(briefs)
    print_either(json, asdict(outcome), "\n".join(map(printable, _summary(outcome, out))))
    print_usage(settings, out, "The model")
    for task, reason in sorted(outcome.failed.items()):
        logger.warning(printable(f"Failed: {task}: {reason}"))
    return int(bool(outcome.failed))


def _summary(outcome: Outcome, out: Path) -> list[str]:
    counts = Counter(outcome.placed.values())
    lines = [f"Review {task}: {doubt}" for task, each in outcome.review.items() for doubt in each]
    if outcome.withdrawn:
        lines.append(
            f"No longer among the inputs, so in drafts/ alone: {short_list(outcome.withdrawn)}."
        )
    lines.append(
        f"Tasks: {counts['train']} in {out / 'train'}, {counts['dev']} in {out / 'dev'}. "
        f"Approved: {len(outcome.approved)}; the others are model-labelled."
    )
    if counts["train"] and not counts["dev"]:
        lines.append("Training needs dev tasks, from another source video than its own.")
    return lines
