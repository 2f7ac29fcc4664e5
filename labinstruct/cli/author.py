import logging
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import Field

from labinstruct.author.inputs import read_inputs
from labinstruct.author.pipeline import Outcome, Pipeline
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
    """The vision-language model that drafts the tasks and judges their reference clips."""
    base_url: str = Field(min_length=1)
    """The URL of the OpenAI-compatible endpoint that serves the model. It is required."""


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
    """Draft training tasks from your own lab videos and photos.

    You can edit the drafts and run the command again. It then redoes only the stages that depend
    on your edits.

    Args:
        inputs: CSV files, or folders of clips and photos.
            A CSV file has the columns file, start, end, level, discipline and note.
            In a folder, each photo needs its instruction in a .txt file of the same name.
        out: The folder for drafts/, which you may edit, and for the data folders train/ and dev/.
        level: The level of inputs that do not state one: L1 or L2.
            By default, the number of actions decides.
        discipline: The discipline of inputs that do not state one. By default, the model decides.
        propose: The maximum number of further tasks to propose for each first frame, from 0 to 20.
        dev_share: The fraction of the tasks that go to dev, from 0 to 0.5.
            All tasks of one source video go to the same split.
        attempts: The maximum number of requests for one valid draft, from 1 to 10.
        json: Print the result as one JSON document.
    """
    if not inputs:
        raise InputError("No input was given. Pass a CSV file, or a folder of clips or photos.")
    require_within("--propose", propose, 0, 20)
    require_within("--dev-share", dev_share, 0, 0.5)
    require_within("--attempts", attempts, 1, 10)
    settings = validate(Endpoint, given(model), "flags")
    task_inputs = read_inputs(inputs, level, discipline)

    outcome = Pipeline(out, settings, attempts, propose, dev_share).run(task_inputs)
    print_either(json, asdict(outcome), "\n".join(map(printable, _summary(outcome, out))))
    print_usage(settings, out, "The model")
    for task, reason in sorted(outcome.failed.items()):
        logger.warning(printable(f"Failed: {task}: {reason}"))
    return int(bool(outcome.failed))


def _summary(outcome: Outcome, out: Path) -> list[str]:
    counts = Counter(outcome.placed.values())
    lines = [f"Review {task}: {note}" for task, notes in outcome.review.items() for note in notes]
    if outcome.withdrawn:
        lines.append(
            "These tasks are no longer among the inputs, so they remain only in drafts/: "
            f"{short_list(outcome.withdrawn)}."
        )
    lines.append(
        f"Tasks: {counts['train']} in {out / 'train'}, {counts['dev']} in {out / 'dev'}. "
        f"Approved: {len(outcome.approved)}; the others are model-labelled."
    )
    if counts["train"] and not counts["dev"]:
        lines.append("Dev is empty, but training needs it. Add tasks from another source video.")
    return lines
